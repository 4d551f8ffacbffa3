"""All that probe uses of JAX beyond its public interface."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.extend.core import Literal

from probe._core.private import Feature, imported

RECORDING = Feature(
    "record JAX",
    {
        "jax._src.core": "Effect Tracer jaxprs_in_params trace_ctx trace_state_clean",
        "jax._src.core.Tracer": "_trace",
        "jax._src.dispatch": "apply_primitive",
        "jax._src.distributed.global_state": "coordinator_address num_processes",
        "jax._src.effects": "control_flow_allowed_effects custom_derivatives_allowed_effects "
        "remat_allowed_effects lowerable_effects partial_eval_kept_effects ordered_effects "
        "shardable_ordered_effects",
        "jax._src.interpreters.ad": "JVPTrace JVPTracer LinearizeTrace LinearizeTracer",
        "jax._src.interpreters.mlir": "TokenSet create_token custom_call jaxpr_subcomp",
        "jax._src.interpreters.pxla": "lower_sharding_computation _cached_lowering_to_hlo",
        "jax._src.interpreters.pxla.MeshComputation()": "_device_list",
        "jax._src.lib.xla_client": "HloSharding register_custom_call_partitioner",
        "jax._src.shard_map": "_shard_map_lowering shard_map_p",
        "jax._src.xla_bridge": "register_plugin_callbacks",
    },
)
STOPPING = Feature(
    "stop a JAX step of your own", {"jax._src.interpreters.pxla.ExecuteReplicated": "keepalive"}
)
ORIGINS = Feature(
    "tell a variable with no gradient from one whose gradient is zero, on JAX",
    {"jax._src.interpreters.partial_eval.DynamicJaxprTracer": "parent"},
)
MASKS = Feature(
    "tap Keras's layers on JAX",
    {"keras.src.backend.common.masking": "get_keras_mask set_keras_mask"},
)

ad = imported("jax._src.interpreters.ad")
core = imported("jax._src.core")
dispatch = imported("jax._src.dispatch")
distributed = imported("jax._src.distributed")
effects = imported("jax._src.effects")
mlir = imported("jax._src.interpreters.mlir")
partial_eval = imported("jax._src.interpreters.partial_eval")
pxla = imported("jax._src.interpreters.pxla")
shard_map = imported("jax._src.shard_map")
xla_bridge = imported("jax._src.xla_bridge")
xla_client = imported("jax._src.lib.xla_client")

LOWER = (pxla, "lower_sharding_computation")
"""Takes a jitted function's jaxpr, and gives what `devices_of` reads."""
LOWER_PRUNED = (pxla, "_cached_lowering_to_hlo")
"""Within that, it takes the jaxpr once what is unused has gone."""
LOWER_BODY = (mlir, "jaxpr_subcomp")
"""Within that, it takes each jaxpr with its tokens, then its constants and its arguments."""
LAUNCH = (imported("jax._src.interpreters.pxla.ExecuteReplicated"), "__call__")
"""Only a program with an effect comes this way. Its `keepalive` holds what lowering added."""


lower_shard_map = imported("jax._src.shard_map._shard_map_lowering")


def takes_tokens(params: dict[str, Any]) -> bool:
    """Of a `shard_map`. Before JAX 0.11.2, one that leaves some axes automatic takes none."""
    axes = params.get("newly_manual_axes", params.get("manual_axes", ()))
    return jax.__version_info__ >= (0, 11, 2) or set(axes) == set(params["mesh"].axis_names)


def devices_of(lowered: Any) -> list[Any]:
    """In the order of the program's parts. None are known to a program that is being exported."""
    return list(lowered._device_list or ())


@RECORDING.otherwise(None)
def allow_anywhere(effect: type, *, is_ordered: bool) -> None:
    kinds = ["control_flow_allowed", "custom_derivatives_allowed", "remat_allowed"]
    kinds += ["lowerable", "partial_eval_kept"]
    for kind in kinds + ["ordered", "shardable_ordered"] * is_ordered:
        getattr(effects, f"{kind}_effects").add_type(effect)


@RECORDING.otherwise(None)
def register_partitioner(name: str, partition: Callable[..., Any]) -> None:
    """Not `custom_partitioning`: XLA removes that if its result is unused, and its calls hold an
    address, which defeats the persistent cache."""
    register = functools.partial(
        xla_client.register_custom_call_partitioner,
        name=name,
        prop_user_sharding=lambda sharding, shape, config: sharding,
        partition=partition,
        infer_sharding_from_operands=lambda *_: xla_client.HloSharding.replicate(),
        can_side_effecting_have_replicated_sharding=True,
    )
    register()
    xla_bridge.register_plugin_callbacks(register)


def _traces() -> Iterator[Any]:
    trace = core.trace_ctx.trace
    while trace is not None:
        yield trace
        trace = getattr(trace, "parent_trace", None)


@RECORDING.otherwise(False)
def is_tracing() -> bool:
    return not core.trace_state_clean()


@RECORDING.otherwise(False)
def is_deriving() -> bool:
    return any(isinstance(trace, ad.JVPTrace | ad.LinearizeTrace) for trace in _traces())


@RECORDING.otherwise(None)
def primal(value: Any) -> Any:
    """The value that is being differentiated, in a form that may be used after `grad` returns."""
    while isinstance(value, ad.JVPTracer | ad.LinearizeTracer):
        value = value.primal
    return value


@RECORDING.otherwise(False)
def is_in_reach(value: Any) -> bool:
    """Whether it belongs to the pass that is being traced or run."""
    if not isinstance(value, core.Tracer):
        return not is_tracing()
    return any(value._trace is trace for trace in _traces())


@ORIGINS.otherwise(False)
def is_made_of_zeros(gradient: Any) -> bool:
    """As JAX makes the gradient of what the loss does not depend on. It shows only under jit."""
    made = gradient.parent if isinstance(gradient, partial_eval.DynamicJaxprTracer) else None
    if made is None or made.primitive.name != "broadcast_in_dim":
        return False
    source = made.in_tracers[0].val
    return isinstance(source, Literal) and source.val == 0


def varying_axes(aval: Any) -> frozenset[Any]:
    """Those of `shard_map` along which its devices hold different values, by its type."""
    if (kind := getattr(aval, "mat", None)) is not None:
        return kind.varying | kind.unreduced
    return aval.vma


def cluster() -> str | None:
    """Describes the processes of the job, if it has several."""
    state = distributed.global_state
    return f"{state.coordinator_address} {state.num_processes}" if state.num_processes > 1 else None


def carry_keras_mask(source: Any, copy: Any) -> Any:
    MASKS.require()
    masking = imported("keras.src.backend.common.masking")
    if (mask := masking.get_keras_mask(source)) is not None:
        masking.set_keras_mask(copy, mask)
    return copy
