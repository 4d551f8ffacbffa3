"""Importing a DLPack tensor in host memory, bfloat16 included."""

from __future__ import annotations

import ctypes
from typing import Any

import ml_dtypes
import numpy as np

# From dlpack.h: where a DLTensor keeps its type code and width, and two of the codes.
_CODE_OFFSET, _UINT, _BFLOAT = 20, 1, 4
_TENSOR_OFFSETS = {b"dltensor": 0, b"dltensor_versioned": 32}

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _BFloatAsInteger:
    """Passes an export on, with bfloat16 relabelled as uint16, which NumPy accepts."""

    def __init__(self, exporter: Any) -> None:
        self._exporter = exporter
        self.relabelled = False

    def __dlpack_device__(self) -> Any:
        return self._exporter.__dlpack_device__()

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self._exporter.__dlpack__(**options)
        name = _capsule_name(capsule)
        tensor = _capsule_pointer(capsule, name) + _TENSOR_OFFSETS[name]
        code = ctypes.c_uint8.from_address(tensor + _CODE_OFFSET)
        if code.value == _BFLOAT:
            code.value, self.relabelled = _UINT, True
        return capsule


def from_dlpack(x: Any, label: str) -> np.ndarray:
    exporter = _BFloatAsInteger(x)
    try:
        array = np.from_dlpack(exporter)  # type: ignore[arg-type, unused-ignore]
    except (BufferError, RuntimeError) as error:
        raise TypeError(f"{label} cannot be read through DLPack: {error}") from error
    return array.view(ml_dtypes.bfloat16) if exporter.relabelled else array
