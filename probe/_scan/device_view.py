"""Where another library's GPU array lies, by the CUDA array interface or by DLPack."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from typing import Any

import numpy as np

from probe._core.formats import DTYPES, dtype_code
from probe._scan.capsule import CUDA_DEVICE_TYPES, is_capsule, tensor_in

# Both protocols' number for CUDA's legacy default stream, on which probe.scan runs.
_LEGACY_STREAM = 1
_REFUSALS = (AttributeError, BufferError, RuntimeError, TypeError, ValueError)


@dataclass(frozen=True)
class View:
    """Read by csrc/python/cuda_module.cc."""

    label: str
    address: int
    dtype: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """In bytes."""
    stream: int | None
    """The stream to wait for; None for all of them."""
    owner: object
    """Keeps the memory alive."""


def is_on_device(x: Any) -> bool:
    if isinstance(x, np.ndarray):
        return False
    if tf := _tensorflow_of(x):
        # Other makers' GPUs go by the same name.
        return "device:GPU:" in x.backing_device and tf.test.is_built_with_cuda()
    if is_capsule(x):
        return tensor_in(x, "the capsule").device_type in CUDA_DEVICE_TYPES
    try:
        return x.__dlpack_device__()[0] in CUDA_DEVICE_TYPES
    except _REFUSALS:
        return _array_interface(x) is not None


def views_of(arrays: list[Any], labels: list[str]) -> list[View]:
    # TensorFlow names no stream, and to wait for all would void a graph that is being captured.
    for device, tf in {x.backing_device: tf for x in arrays if (tf := _tensorflow_of(x))}.items():
        with tf.init_scope(), tf.device(device):
            tf.raw_ops.SyncDevice()
    return [_view_of(x, label) for x, label in zip(arrays, labels, strict=True)]


def _view_of(x: Any, label: str) -> View:
    if tf := _tensorflow_of(x):
        return _from_capsule(tf.experimental.dlpack.to_dlpack(x), label, _LEGACY_STREAM)
    if is_capsule(x):
        return _from_capsule(x, label, None)
    interface = _array_interface(x)
    # Before version 3 the interface names no stream, and DLPack is the better choice.
    if interface is not None and (interface.get("stream") or not hasattr(x, "__dlpack__")):
        return _from_interface(x, interface, label)
    try:
        capsule, stream = _export(x)
    except _REFUSALS as error:
        if interface is None:
            raise TypeError(f"{label} will not share its memory: {error}") from error
        return _from_interface(x, interface, label)
    return _from_capsule(capsule, label, stream)


def _tensorflow_of(x: Any) -> Any:
    tf = sys.modules.get("tensorflow")
    return tf if tf is not None and isinstance(x, tf.Tensor) else None


def _array_interface(x: Any) -> dict[str, Any] | None:
    try:
        return x.__cuda_array_interface__
    except _REFUSALS:
        return None


def _export(x: Any) -> tuple[object, int | None]:
    try:
        return x.__dlpack__(stream=_LEGACY_STREAM), _LEGACY_STREAM
    except _REFUSALS:
        return x.__dlpack__(), None


def _from_interface(x: Any, interface: dict[str, Any], label: str) -> View:
    if missing := [key for key in ("data", "shape", "typestr") if key not in interface]:
        raise TypeError(f"{label}'s __cuda_array_interface__ has no {missing[0]!r}")
    if interface.get("mask") is not None:
        raise TypeError(f"{label} has a mask; scan its unmasked values instead")
    described = np.dtype(interface["typestr"])
    if not described.isnative:
        raise TypeError(f"{label} has its bytes swapped ({described.str})")
    # The interface has no name for bfloat16, and calls it two opaque bytes.
    name = described.name
    if described.kind == "V":
        name = str(getattr(x, "dtype", name)).rpartition(".")[2]
    dtype = dtype_code(name, label)
    shape = tuple(interface["shape"])
    strides = tuple(interface.get("strides") or _row_major(shape, DTYPES[dtype].itemsize))
    return View(label, interface["data"][0] or 0, dtype, shape, strides, interface.get("stream"), x)


def _from_capsule(capsule: object, label: str, stream: int | None) -> View:
    tensor = tensor_in(capsule, label)
    dtype = dtype_code(tensor.dtype_name(), label)
    width = DTYPES[dtype].itemsize
    shape = tuple(tensor.shape[i] for i in range(tensor.ndim))
    if tensor.strides:
        strides = tuple(tensor.strides[i] * width for i in range(tensor.ndim))
    else:
        strides = _row_major(shape, width)
    address = (tensor.data or 0) + tensor.byte_offset
    return View(label, address, dtype, shape, strides, stream, capsule)


def _row_major(shape: tuple[int, ...], width: int) -> tuple[int, ...]:
    strides = []
    for length in reversed(shape):
        strides.append(width)
        width *= length
    return tuple(reversed(strides))
