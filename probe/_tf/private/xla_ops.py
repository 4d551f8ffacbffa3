"""XLA's custom calls."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from pathlib import Path

import tensorflow as tf

from probe._core.private import imported
from probe._tf.private import names

gen_xla_ops = imported("tensorflow.compiler.tf2xla.ops.gen_xla_ops")

_API_GETTERS = [
    ("libtensorflow_framework.so.2", "XLA_FFI_GetApi"),
    ("libtensorflow_cc.so.2", "_ZN3xla3ffi12GetXlaFfiApiEv"),
]


def ffi_api() -> ctypes.c_void_p:
    for library, symbol in _API_GETTERS:
        getter = getattr(ctypes.CDLL(str(Path(tf.sysconfig.get_lib(), library))), symbol, None)
        if getter is not None:
            getter.restype = ctypes.c_void_p
            return ctypes.c_void_p(getter())
    raise RuntimeError(f"TensorFlow {tf.__version__} does not export XLA's FFI")


def call_module(module: str, inputs: Sequence[tf.Tensor], spec: tf.TensorSpec) -> tf.Tensor:
    """Run StableHLO text that gives one tensor."""
    names.XLA_ROUTE.require()
    (result,) = gen_xla_ops.xla_call_module(
        inputs,
        version=9,
        module=module,
        Sout=[spec.shape],
        Tout=[spec.dtype],
        platforms=["CPU"],
        disabled_checks=["platform"],
    )
    return result


def padded(tensor: tf.Tensor, axis: int = 0) -> tf.Tensor:
    """The whole buffer of a tensor whose length along this axis depends on data."""
    return gen_xla_ops.xla_remove_dynamic_dimension_size(tensor, axis)
