"""The XLA custom call: for jit_compile=True, and wherever the op does not load."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Sequence
from pathlib import Path

import tensorflow as tf

from probe._core import record
from probe._core.native import library_path
from probe._tf.private import graphs

_TARGET = "probe_scan"
_OLDEST = (2, 19)
_ELEMENTS = {tf.float16: "f16", tf.bfloat16: "bf16", tf.float32: "f32", tf.float64: "f64"}
_API_GETTERS = [
    ("libtensorflow_framework.so.2", "XLA_FFI_GetApi"),
    ("libtensorflow_cc.so.2", "_ZN3xla3ffi12GetXlaFfiApiEv"),
]


def _ffi_api() -> ctypes.c_void_p:
    for library, symbol in _API_GETTERS:
        getter = getattr(ctypes.CDLL(str(Path(tf.sysconfig.get_lib(), library))), symbol, None)
        if getter is not None:
            getter.restype = ctypes.c_void_p
            return ctypes.c_void_p(getter())
    raise RuntimeError(f"TensorFlow {tf.__version__} does not export XLA's FFI")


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
    if refusal := register(_ffi_api(), _TARGET.encode()):
        raise RuntimeError(refusal.decode())


def scan(tensors: Sequence[tf.Tensor], limits: tuple[int, ...], enabled: tf.Tensor) -> tf.Tensor:
    _register()
    operands, paddings = zip(*map(_operand, tensors), strict=True)
    shape = [len(operands), record.WIDTH]
    records = graphs.xla_call_module(_module(operands, limits), [enabled, *operands], shape)
    if all(padding is None for padding in paddings):
        return records
    counted = [field in (record.SIZE, record.ZEROS) for field in range(record.WIDTH)]
    extra = tf.stack([tf.zeros([], tf.int64) if p is None else p for p in paddings])
    return records - extra[:, None] * tf.constant(list(map(int, counted)), tf.int64)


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
    padded = graphs.xla_padded(vector)
    bound = tf.size(padded, tf.int64)
    zeroed = tf.where(tf.range(bound) < size, padded, tf.zeros([], tensor.dtype))
    # XLA does not see that the mask is all true, but it does fold this choice.
    return tf.ensure_shape(tf.where(size == bound, padded, zeroed), [None]), bound - size


def _module(operands: Sequence[tf.Tensor], limits: tuple[int, ...]) -> str:
    types = ["tensor<i64>"]
    for operand in operands:
        sizes = "".join("?x" if size is None else f"{size}x" for size in operand.shape)
        types.append(f"tensor<{sizes}{_ELEMENTS[operand.dtype]}>")
    names = [f"%a{i}" for i in range(len(types))]
    parameters = ", ".join(f"{name}: {kind}" for name, kind in zip(names, types, strict=True))
    result = f"tensor<{len(operands)}x{record.WIDTH}xi64>"
    return f"""
module @probe attributes {{jax.uses_shape_polymorphism = true}} {{
  func.func public @main({parameters}) -> {result} {{
    %records = stablehlo.custom_call @{_TARGET}({", ".join(names)}) {{
      api_version = 4 : i32,
      backend_config = {{limits = array<i64: {", ".join(map(str, limits))}>}}
    }} : ({", ".join(types)}) -> {result} loc("{_TARGET}")
    return %records : {result}
  }}
}}"""
