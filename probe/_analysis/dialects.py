"""The parts of a fix that depend on what the user trains with."""

from __future__ import annotations

from typing import NamedTuple

from probe._storage.run_data import RunData

MEASURE_THE_SCALE = (
    "probe.LossScaleOptimizer sets the scale from the gradients, and skipped steps do not wear "
    "it down."
)
_EXPLAIN = "probe.explain(step, *batch) names the op and the source line."


class Dialect(NamedTuple):
    """By default, that of TensorFlow."""

    find_nan: str = _EXPLAIN
    find_zero: str = _EXPLAIN
    plan: str = "probe.plan chooses layers to keep in float32."
    check_inside: str = "probe.plan(model, x, y) says whether the model is safe."
    no_gradient: str = "compute and scale the loss inside the tape, with TensorFlow ops only."
    add_taps: str = "with activations=True"
    widen_layer: str = 'give it dtype="float32"'
    wide_weights: str = "use mixed_float16"
    use_bfloat16: str = "use mixed_bfloat16"
    clip: str = "give the optimizer global_clipnorm={:g}"
    add_scaling: str = (
        "wrap the optimizer in LossScaleOptimizer, and call scale_loss in a custom step."
    )
    apply_scale: str = (
        "differentiate optimizer.scale_loss(loss), and leave unscaling to the optimizer."
    )
    scaler: str = "probe.LossScaleOptimizer"
    growth_option: str = "dynamic_growth_steps"
    better_scaler: str = MEASURE_THE_SCALE
    epsilon: str = "epsilon={:g}"
    beta_2: str = "beta_2={:g}"
    check_replicas: str = (
        "use probe.LossScaleOptimizer, which checks every replica, or all-reduce the gradients "
        "before the optimizer checks them. Keras 3's scaler may check only replica 0."
    )


_KERAS_ON_JAX = Dialect(
    find_nan="Run that step under jax.debug_nans and jax.debug_infs to find the op.",
    find_zero="",
    check_replicas="all-reduce the gradients before the loss scaler checks them.",
    plan="Compute the layer that overflows in float32, or the whole model in bfloat16.",
    check_inside="Try a short run in that format.",
    no_gradient="compute the loss from the variables that you differentiate it by.",
)
_JAX = _KERAS_ON_JAX._replace(
    add_taps="taps (Probe.tap)",
    widen_layer="compute it in float32",
    wide_weights="cast them to float16 only inside the model",
    use_bfloat16="compute in bfloat16",
    clip="put optax.clip_by_global_norm({:g}) before the optimizer, if nothing clips yet",
    add_scaling=(
        "multiply the loss by a scale, give record the scaled gradients and loss_scale=, and then "
        "divide them by it. Try 2**15, and skip overflows with optax.apply_if_finite."
    ),
    apply_scale=(
        "differentiate the loss times its scale, and record the gradients before dividing by it."
    ),
    scaler="Flax's DynamicScale",
    growth_option="its growth interval",
    better_scaler="",
)
_KERAS_ON_TORCH = _KERAS_ON_JAX._replace(
    find_nan="Run that step under torch.autograd.detect_anomaly() to find the op.",
    no_gradient="look for a detach(), a no_grad() or a layer that the loss does not use.",
)
_TORCH = _KERAS_ON_TORCH._replace(
    plan="Run the module that overflows in float32, outside autocast, or autocast to bfloat16.",
    widen_layer="run it in float32, under torch.autocast(..., enabled=False)",
    wide_weights="use torch.autocast in place of half()",
    use_bfloat16="autocast to torch.bfloat16",
    clip="call clip_grad_norm_(parameters, {:g}) before the optimizer's step, if nothing clips yet",
    add_scaling=(
        "use a torch.amp.GradScaler: scaler.scale(loss).backward(), scaler.step(optimizer), then "
        "scaler.update()."
    ),
    apply_scale="call backward on scaler.scale(loss), and leave unscaling to the scaler.",
    scaler="torch.amp.GradScaler",
    growth_option="growth_interval",
    epsilon="eps={:g}",
    beta_2="betas=(0.9, {:g})",
    better_scaler="",
)
_DIALECTS = {
    "jax": _JAX,
    "keras-jax": _KERAS_ON_JAX,
    "torch": _TORCH,
    "keras-torch": _KERAS_ON_TORCH,
}


def dialect(run: RunData) -> Dialect:
    return _DIALECTS.get(run.framework, Dialect())
