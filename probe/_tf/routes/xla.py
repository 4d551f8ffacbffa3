"""The XLA custom call: for jit_compile=True, and wherever the op does not load."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Sequence

import tensorflow as tf

from probe._core.native import library_path
from probe._tf.private import graphs, xla_ops

_TARGET = "probe_record"
_OLDEST = (2, 19)
_NO_SITE, _PEAK_SLOTS = 0, 512  # as in csrc/ring/site.h and csrc/core/peaks.h
_ELEMENTS = {tf.float16: "f16", tf.bfloat16: "bf16", tf.float32: "f32", tf.float64: "f64"}
_TURN_ALIAS = """#stablehlo.output_operand_alias<
  output_tuple_indices = [], operand_index = 0, operand_tuple_indices = []>"""


@functools.cache
def _register() -> None:
    # An older XLA would crash on these handlers rather than refuse them.
    if tuple(map(int, tf.__version__.split(".")[:2])) < _OLDEST:
        raise RuntimeError(f"TensorFlow {tf.__version__} is too old for it")
    path = library_path("libprobe_xla.so")
    if path is None:
        raise RuntimeError("it was not built")
    register = ctypes.CDLL(str(path)).ProbeRegister
    register.restype = ctypes.c_char_p
    if refusal := register(xla_ops.ffi_api(), _TARGET.encode()):
        raise RuntimeError(refusal.decode())


def record(
    site: int,
    turn: tf.Tensor,
    tensors: Sequence[tf.Tensor],
    extras: Sequence[tf.Tensor],
    keeps_order: bool = False,
) -> tf.Tensor:
    """Gives the next turn, as csrc/xla/handlers.cc says."""
    return _call(site, turn, tensors, extras, keeps_order, measures=False)


def measure(
    site: int,
    turn: tf.Tensor,
    tensors: Sequence[tf.Tensor],
    extras: Sequence[tf.Tensor],
    keeps_order: bool = False,
) -> tf.Tensor:
    return _call(site, turn, tensors, extras, keeps_order, measures=True)


def peaks(tensors: Sequence[tf.Tensor]) -> tf.Tensor:
    return measure(_NO_SITE, tf.zeros([]), tensors, [])


def _call(
    site: int,
    turn: tf.Tensor,
    tensors: Sequence[tf.Tensor],
    extras: Sequence[tf.Tensor],
    keeps_order: bool,
    *,
    measures: bool,
) -> tf.Tensor:
    _register()
    sized = list(map(_operand_in_rows if keeps_order else _operand, tensors))
    operands = [turn, *(operand for operand, _ in sized), *map(_known_size, extras)]
    is_padded = any(padding is not None for _, padding in sized)
    if is_padded:
        paddings = [tf.zeros([], tf.int64) if padding is None else padding for _, padding in sized]
        operands.append(tf.cast(tf.stack(paddings), tf.float64))
    attributes = {"site": site, "padded": int(is_padded)}
    result = tf.TensorSpec.from_tensor(turn)
    if measures:
        attributes["measured"], result = len(tensors), tf.TensorSpec([_PEAK_SLOTS], tf.float64)
    return xla_ops.call_module(_module(attributes, operands, result, keeps_order), operands, result)


def _known_size(loss: tf.Tensor) -> tf.Tensor:
    return loss if loss.shape.is_fully_defined() else tf.reduce_mean(tf.cast(loss, tf.float64))


def _operand(tensor: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor | None]:
    """The tensor in a shape that XLA knows, and how many zeros that added.

    A custom call refuses a length that depends on data, as after boolean_mask, and tracing cannot
    tell that from an unknown batch size. The latter must cost no copy.
    """
    if tensor.shape.is_fully_defined():
        return tensor, None
    vector = tf.reshape(tensor, [-1])
    if vector.shape.is_fully_defined() or not graphs.in_xla():
        return vector, None
    size = tf.size(vector, tf.int64)
    padded = xla_ops.padded(vector)
    bound = tf.size(padded, tf.int64)
    zeroed = tf.where(tf.range(bound) < size, padded, tf.zeros([], tensor.dtype))
    # XLA does not see that the mask is all true, but it does fold this choice.
    return tf.ensure_shape(tf.where(size == bound, padded, zeroed), [None]), bound - size


def _operand_in_rows(tensor: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor | None]:
    """The same, with its last axis kept. Zeros at the end of a row change no block's scale."""
    if tensor.shape.rank is None:
        row = tf.concat([[1], tf.shape(tensor)], 0)[-1]
        tensor = tf.reshape(tensor, [-1, tf.maximum(row, 1)])
    if tensor.shape.is_fully_defined() or not graphs.in_xla():
        return tensor, None
    unknown = [axis for axis, length in enumerate(tensor.shape) if length is None]
    padded = zeroed = functools.reduce(xla_ops.padded, unknown, tensor)
    for axis in unknown:
        is_real = tf.range(tf.shape(padded)[axis]) < tf.shape(tensor)[axis]
        is_real = is_real[(..., *[None] * (tensor.shape.rank - 1 - axis))]
        zeroed = tf.where(is_real, zeroed, tf.zeros([], tensor.dtype))
    padding = tf.size(padded, tf.int64) - tf.size(tensor, tf.int64)
    return tf.ensure_shape(tf.where(padding == 0, padded, zeroed), tensor.shape), padding


def _row_major(tensors: Sequence[tf.Tensor | tf.TensorSpec]) -> str:
    orders = [list(range(tensor.shape.rank))[::-1] for tensor in tensors]
    return ", ".join(f"dense<{order or ''}> : tensor<{len(order)}xindex>" for order in orders)


def _type(tensor: tf.Tensor | tf.TensorSpec) -> str:
    sizes = "".join("?x" if size is None else f"{size}x" for size in tensor.shape)
    return f"tensor<{sizes}{_ELEMENTS[tensor.dtype]}>"


def _module(
    attributes: dict[str, int],
    operands: Sequence[tf.Tensor],
    result: tf.TensorSpec,
    keeps_order: bool,
) -> str:
    types, names = list(map(_type, operands)), [f"%a{i}" for i in range(len(operands))]
    parameters = ", ".join(f"{name}: {kind}" for name, kind in zip(names, types, strict=True))
    config = ", ".join(f"{name} = {value} : i64" for name, value in attributes.items())
    # Otherwise XLA may lay the values out as suits it.
    layouts = (
        f"operand_layouts = [{_row_major(operands)}], result_layouts = [{_row_major([result])}],"
    )
    return f"""
module @probe attributes {{jax.uses_shape_polymorphism = true}} {{
  func.func public @main({parameters}) -> {_type(result)} {{
    %result = stablehlo.custom_call @{_TARGET}({", ".join(names)}) {{
      api_version = 4 : i32,
      backend_config = {{{config}}},
      has_side_effect = true, {layouts if keeps_order else ""}
      output_operand_aliases = [{"" if "measured" in attributes else _TURN_ALIAS}]
    }} : ({", ".join(types)}) -> {_type(result)} loc("{_TARGET}")
    return %result : {_type(result)}
  }}
}}"""
