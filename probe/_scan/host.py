"""Scanning arrays in host memory."""

from __future__ import annotations

import os
import sys
from typing import Any

import numpy as np

from probe._core.formats import DTYPES, dtype_code, has_blocks
from probe._core.native import load_module
from probe._scan.host_dlpack import from_dlpack
from probe._scan.tensors import dense_values, is_tensorflow_value
from probe._scan.torch_values import is_torch_tensor, whole

_CODES = {dtype: code for code, dtype in enumerate(DTYPES)}


def stored_values(x: Any, label: str) -> Any:
    """The dense tensor inside a framework's container; anything else as it is."""
    if isinstance(x, np.ndarray):
        return x
    if is_torch_tensor(
        value := x.value if hasattr(x, "__torch_function__") and hasattr(x, "assign") else x
    ):
        dtype_code(str(value.dtype).removeprefix("torch."), label)
        return whole(value, label)
    if not is_tensorflow_value(x):
        return x
    tensor = dense_values(x, label)
    if not hasattr(tensor, "numpy"):
        raise TypeError(f"{label} is symbolic; inside a tf.function use Probe.record, not scan")
    return tensor


def scan_on_host(
    arrays: list[Any],
    labels: list[str],
    limits: tuple[int, ...],
    *,
    instruction_set: str | None = None,
    threads: int | None = None,
) -> tuple[np.ndarray, list[int]]:
    """The arrays' records and dtype codes."""
    core = load_module("_core")
    keeps_order = has_blocks(limits)
    flat = [
        _contiguous(_as_numpy(x, label, keeps_order), keeps_order)
        for x, label in zip(arrays, labels, strict=True)
    ]
    dtypes = [
        _CODES[x.dtype] if x.dtype in _CODES else dtype_code(x.dtype.name, label)
        for x, label in zip(flat, labels, strict=True)
    ]
    kernel = instruction_set or core.active_instruction_set()
    return core.scan(flat, dtypes, limits, threads or _cores(), kernel), dtypes


def _cores() -> int:
    if sys.platform == "linux":
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _as_numpy(x: Any, label: str, keeps_order: bool = False) -> np.ndarray:
    if isinstance(x, np.ma.MaskedArray):
        if keeps_order and np.ma.is_masked(x):
            raise TypeError(f"{label} has a mask, which blocks cannot skip; scan its filled(0)")
        if keeps_order:
            return x.data
        return x.compressed()
    if isinstance(x, np.ndarray | np.generic | float | int | complex):
        return np.asarray(x)
    tf = sys.modules.get("tensorflow")
    if tf is not None and isinstance(x, tf.Tensor):
        # NumPy's own conversion copies a bfloat16 tensor; its bits come through a buffer.
        dtype = DTYPES[dtype_code(x.dtype.name, label)]
        bits = tf.bitcast(x, tf.uint16) if dtype.itemsize == 2 else x
        return np.asarray(memoryview(bits)).view(dtype)
    if hasattr(x, "__dlpack__"):
        return from_dlpack(x, label)
    if hasattr(x, "__array__"):
        return np.asarray(x)
    raise TypeError(f"{label} is a {type(x).__name__}; probe scans floating-point arrays")


def _contiguous(x: np.ndarray, keeps_order: bool) -> np.ndarray:
    """Unless it `keeps_order`, transposed and reversed arrays need no copy."""
    if not x.dtype.isnative:
        x = x.astype(x.dtype.newbyteorder("="))
    if x.flags.c_contiguous:
        return x
    if keeps_order:
        return np.ascontiguousarray(x)
    forwards = x[tuple(slice(None, None, -1 if stride < 0 else 1) for stride in x.strides)]
    return np.ascontiguousarray(forwards.ravel(order="K"))
