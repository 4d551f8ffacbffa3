"""The scaler on Keras's JAX backend, on two devices. test_jax.py calls these. No TensorFlow."""

import json
import sys
import warnings
from pathlib import Path
from unittest import mock

import pytest

sys.modules["tensorflow"] = None

import jax  # noqa: E402
import jax.numpy as jnp  # noqa: E402
import keras  # noqa: E402
import numpy as np  # noqa: E402

import probe  # noqa: E402
from probe._scaler.stall import STALL_STEPS  # noqa: E402
from tests.scaler import uses  # noqa: E402

X = np.random.default_rng(0).normal(size=(32, 4)).astype("float32")
Y = X.sum(1, keepdims=True) / 4


def scaled(optimizer, state, loss):
    with keras.StatelessScope(list(zip(optimizer.variables, state, strict=True))):
        return optimizer.scale_loss(loss)


def values_of(variables):
    return [variable.value for variable in variables]


def train(scaler, use):
    variables = list(map(keras.Variable, uses.starts()))
    optimizer = uses.make_scaler(
        scaler, getattr(keras.optimizers, use.inner)(0.05, **use.options), use
    )
    optimizer.build(variables)

    @jax.grad
    def differentiate(values, state, target, weight):
        return scaled(optimizer, state, uses.loss_of(jnp.sum, values, target, weight))

    apply = optimizer.stateless_apply
    if use.mode == "split":
        differentiate, apply = jax.jit(differentiate), jax.jit(apply)

    def step(values, state, targets, weight):
        for grads in [differentiate(values, state, t, weight) for t in targets[: use.losses]]:
            for part in use.parts:
                chosen = [g if i in part else None for i, g in enumerate(grads)]
                values, state = apply(state, chosen, values)
        return values, state

    step = jax.jit(step) if use.mode == "jit" else step
    values, state = values_of(variables), values_of(optimizer.variables)
    for targets, weight in zip(use.targets, use.weights, strict=True):
        values, state = step(values, state, targets, weight)
    return [*values, state[2], *state[4 : 4 + len(optimizer.inner_optimizer.variables)]], state[3]


def a_random_use_trains_as_with_keras_s_scaler(seed):
    use = uses.random_use(seed, ["jit", "split", "eager"])
    if use.mode == "split":  # nothing there can tell a second whole apply from the next step's
        use.losses, use.parts = 1, [[2], [0, 1]] if seed % 2 else [[0, 1, 2]]
        use.growth_steps = 2000
    ours, scale = train(probe.LossScaleOptimizer, use)
    use.mode = "jit"
    uses.assert_alike(ours, train(keras.optimizers.LossScaleOptimizer, use)[0], use)
    assert scale != use.initial_scale


def the_scales_are_tensorflow_s_and_the_step_has_no_effect_and_leaks_no_tracer(scales):
    w, optimizer = keras.Variable([0.0]), probe.LossScaleOptimizer(keras.optimizers.SGD(0.0))
    optimizer.build([w])

    def step(state, inputs):
        def loss(w):
            through = w.astype("float16").astype("float32")
            slope = jnp.sum(through * inputs[0])
            return scaled(optimizer, state, slope + inputs[1])

        state = optimizer.stateless_apply(state, [jax.grad(loss)(w.value)], [w.value])[1]
        return state, state[3]

    run = jax.jit(lambda state: jax.lax.scan(step, state, uses.uneven_run())[1])
    with jax.checking_leaks():
        traced = run.trace(values_of(optimizer.variables))
    assert not traced.jaxpr.effects and not jax.config.jax_enable_x64
    assert run(values_of(optimizer.variables)).tolist() == scales


def small_model(scaler=probe.LossScaleOptimizer, **options):
    keras.utils.set_random_seed(0)
    keras.mixed_precision.set_global_policy("mixed_float16")
    layers = [keras.layers.Dense(8, "relu"), keras.layers.Dense(1)]
    model = keras.Sequential([keras.Input((4,)), *layers])
    model.compile(scaler(keras.optimizers.Adam(0.01, epsilon=1e-20)), "mse", **options)
    keras.mixed_precision.set_global_policy("float32")
    return model


def go_on(model, x=X, **options):
    model.fit(x, Y, shuffle=False, verbose=0, **{"batch_size": 8, **options})
    return [variable.numpy().tolist() for variable in (*model.weights, *model.optimizer.variables)]


def fit_learns_from_a_tiny_loss_and_resumes_exactly_with_either_scaler(tmp_path):
    model = small_model(loss_weights=1e-10)
    before = np.mean((model(X) - Y) ** 2)
    go_on(model, epochs=5)
    assert np.mean((model(X) - Y) ** 2) < before / 2
    assert model.optimizer.dynamic_scale.numpy() > 2.0**35
    model.save(tmp_path / "model.keras")
    theirs = small_model(keras.optimizers.LossScaleOptimizer)
    theirs.optimizer.build(theirs.trainable_variables)
    theirs.load_weights(tmp_path / "model.keras")
    for ours, taken in zip(model.optimizer.variables, theirs.optimizer.variables, strict=False):
        np.testing.assert_array_equal(taken.numpy(), ours.numpy())
    assert go_on(keras.saving.load_model(tmp_path / "model.keras")) == go_on(model)


def a_model_that_was_saved_on_tensorflow_loads():
    saved = Path(__file__).with_name("saved") / "ae98245"
    optimizer = keras.saving.load_model(saved / "keras.keras").optimizer
    expected = json.loads((saved / "state.json").read_text())["keras"]
    assert optimizer.dynamic_scale.numpy() == expected["scale"]
    np.testing.assert_allclose(optimizer.scale_memory.numpy(), expected["memory"], rtol=1e-6)


def devices_take_one_decision_from_all_gradients():
    x = X.copy()
    x[12:16] = np.nan  # the second device's half of the second batch
    keras.distribution.set_distribution(keras.distribution.DataParallel())
    try:
        go_on(model := small_model(steps_per_execution=2), x)
    finally:
        keras.distribution.set_distribution(None)
    assert len(model.optimizer.dynamic_scale.value.devices()) == 2
    assert model.optimizer.inner_optimizer.iterations.numpy() == 3
    assert all(np.isfinite(weight).all() for weight in model.get_weights())


def a_long_stall_is_told_once_before_fit_ends():
    told = []
    note = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: told.append(len(caught)))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")
        warnings.filterwarnings("always", "probe")
        go_on(small_model(), X * np.nan, batch_size=1, epochs=4, callbacks=[note])
    assert told[STALL_STEPS // len(X) - 2] == 0 and told[-1] == len(caught) == 1
    assert "The loss is inf or NaN" in str(caught[0].message)


def apply_works_too_and_leaves_an_overwriting_gradient_unscaled():
    w, amax = keras.Variable([0.0]), keras.Variable([0.0])
    amax.overwrite_with_gradient = True
    optimizer = probe.LossScaleOptimizer(keras.optimizers.SGD(1.0))
    for value in (5000.0, np.inf):
        optimizer.apply([optimizer.scale_loss(jnp.ones(1)), jnp.array([value])], [w, amax])
        assert (w.numpy()[0], amax.numpy()[0]) == (-1, 5000)


def another_backend_or_an_older_keras_is_refused():
    inner = keras.optimizers.SGD()
    for change, refusal in [
        (mock.patch("keras.__version__", "3.6.0"), r"needs Keras 3\.7 or later, not 3\.6\.0"),
        (mock.patch("keras.backend.backend", lambda: "openvino"), "backend, not openvino"),
    ]:
        with change, pytest.raises(RuntimeError, match=refusal):
            probe.LossScaleOptimizer(inner)
