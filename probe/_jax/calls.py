"""The custom call of csrc/xla/handlers.cc, in a program that may be split over devices.

Each device scans the shards that it holds. Of several that hold the same values, the first counts.
"""

from __future__ import annotations

import ctypes
import functools
import json
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func
from jax.interpreters import mlir

from probe._core.native import REBUILD, library_path
from probe._jax import private

_TARGET, _TO_PARTITION = "probe_write", "probe_write_shards"
_HANDLERS = {"cpu": ("ProbeWriteHost", "cpu"), "cuda": ("ProbeWriteCuda", "CUDA")}


@functools.cache
def _register(platform: str) -> None:
    if platform not in _HANDLERS:
        raise RuntimeError(f"probe has kernels for CPUs and NVIDIA's GPUs, not for {platform}")
    symbol, xla_platform = _HANDLERS[platform]
    path = library_path("libprobe_xla.so")
    if (handler := path and getattr(ctypes.CDLL(str(path)), symbol, None)) is None:
        raise RuntimeError(f"probe was built with no XLA handler for {platform}. Run: {REBUILD}")
    jax.ffi.register_ffi_target(_TARGET, jax.ffi.pycapsule(handler), xla_platform)


def call(
    module: Any,
    site: int,
    operands: Sequence[Any],
    varying: Sequence[Any],
    result: Any,
    keeps_order: bool = False,
) -> Any:
    """`operands` begin with a turn, and `result` is the type of the next one. `varying` is as a
    `Survey` has it, for each tensor."""
    _register(*module.platforms)
    context = module.axis_context
    manual = getattr(context, "manual_axes", ())
    sizes = context.mesh.shape if manual else {None: context.num_devices}
    # For each part of the program: whether it scans each tensor, as far as shard_map says, and its
    # place among the parts that XLA divides the work between.
    counted, places = np.ones((math.prod(sizes.values()), len(varying)), bool), 0
    for axis, at in zip(
        sizes, np.indices(tuple(sizes.values())).reshape(len(sizes), -1), strict=True
    ):
        if axis in manual:
            counted[at > 0] &= np.array([axis in axes for axes in varying], bool)
        else:
            places = places * sizes[axis] + at
    if not np.any(places):
        return _local_call(site, operands, counted, result, keeps_order)
    config = json.dumps([site, counted.tolist(), np.asarray(places).tolist(), keeps_order])
    return _custom_call(_TO_PARTITION, operands, config, result)


def pass_turn(module: Any, turn: Any) -> Any:
    """Gives a scalar for a token, or a token for a scalar, by a call that records nothing."""
    other = "!stablehlo.token" if isinstance(turn.type, ir.RankedTensorType) else "tensor<f32>"
    return call(module, 0, [turn], [], ir.Type.parse(other))


def _local_call(
    site: int, operands: Sequence[Any], counted: np.ndarray, result: Any, keeps_order: bool
) -> Any:
    flags = np.ones((len(counted), len(operands) - 1), int)  # every part takes the loss
    flags[:, : counted.shape[1]] = counted
    attributes = {
        "site": ir.IntegerAttr.get(ir.IntegerType.get_signless(64), site),
        "counted": ir.StringAttr.get("" if flags.all() else "".join(map(str, flags.flat))),
    }
    if not keeps_order:  # XLA may then lay the values out as suits it
        return _custom_call(_TARGET, operands, attributes, result)
    rows = [_row_major(operand.type) for operand in operands]
    layouts = {"operand_layouts": rows, "result_layouts": [_row_major(result)]}
    return _custom_call(_TARGET, operands, attributes, result, **layouts)


def _row_major(kind: Any) -> list[int]:
    return list(range(getattr(kind, "rank", 0)))[::-1]  # a token has no rank


def _custom_call(
    target: str, operands: Sequence[Any], config: Any, result: Any, **options: Any
) -> Any:
    options |= {"backend_config": config, "has_side_effect": True}
    return private.mlir.custom_call(
        target, result_types=[result], operands=operands, **options
    ).result


def _partition(
    shapes: Sequence[Any], shardings: Sequence[Any], shape: Any, sharding: Any, config: bytes
) -> tuple[bytes, list[Any], Any]:
    """XLA has chosen the operands' shardings, and asks for the call that each device makes."""
    site, counted, places, keeps_order = json.loads(config)
    counted, shardings = np.array(counted, bool), list(map(_even, shardings, shapes))
    for index in range(counted.shape[1]):
        counted[:, index] &= np.isin(places, _first_holders(shardings[index + 1]))
    with mlir.make_ir_context(), ir.Location.unknown():
        module, types = ir.Module.create(), list(map(_local_type, shardings, shapes))
        result = _local_type(sharding, shape)
        with ir.InsertionPoint(module.body):
            body = func.FuncOp("main", (types, [result])).add_entry_block()
        with ir.InsertionPoint(body):
            func.ReturnOp([_local_call(site, list(body.arguments), counted, result, keeps_order)])
        return mlir.module_to_bytecode(module), shardings, sharding


def _even(sharding: Any, shape: Any) -> Any:
    """Uneven shards are padded with junk, so those few arrays are gathered."""
    if shape.is_token() or not sharding.is_tiled():
        return sharding
    axes = zip(shape.dimensions(), sharding.tile_assignment_dimensions(), strict=False)
    return sharding.replicate() if any(length % tiles for length, tiles in axes) else sharding


def _local_type(sharding: Any, shape: Any) -> Any:
    if shape.is_token():
        return ir.Type.parse("!stablehlo.token")
    element = mlir.dtype_to_ir_type(shape.numpy_dtype())
    return ir.RankedTensorType.get(sharding.tile(shape).dimensions(), element)


def _first_holders(sharding: Any) -> Any:
    if not sharding.is_tiled():
        return 0
    holders = np.reshape(sharding.tile_assignment_devices(), sharding.tile_assignment_dimensions())
    return holders[..., 0] if sharding.replicate_on_last_tile_dim() else holders


private.register_partitioner(_TO_PARTITION, _partition)
