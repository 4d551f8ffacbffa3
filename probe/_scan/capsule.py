"""Reading a DLPack capsule. It is only borrowed, so it stays usable and frees itself."""

from __future__ import annotations

import ctypes
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_uint8, c_uint16, c_uint64, c_void_p

CUDA_DEVICE_TYPES = (2, 13)  # device memory, managed memory
UINT, BFLOAT = 1, 4
_KINDS = {0: "int", UINT: "uint", 2: "float", BFLOAT: "bfloat", 5: "complex", 6: "bool"}
# In a versioned capsule the tensor follows a version, an owner, a deleter and flags.
_VERSIONED_HEADER_BYTES = 32

_get_name = ctypes.PYFUNCTYPE(c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_get_pointer = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("kind", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),  # in values; null for row-major
        ("byte_offset", c_uint64),
    )

    def dtype_name(self) -> str:
        if self.kind not in _KINDS:
            return f"of DLPack type {self.kind}, {self.bits} bits wide"
        return f"{_KINDS[self.kind]}{self.bits}" + (f"x{self.lanes}" if self.lanes != 1 else "")


def is_capsule(x: object) -> bool:
    return type(x).__name__ == "PyCapsule"


def tensor_in(capsule: object, label: str) -> DLTensor:
    """Valid for as long as the capsule lives."""
    name = _get_name(capsule)
    if name == b"dltensor":
        return DLTensor.from_address(_get_pointer(capsule, name))
    if name == b"dltensor_versioned":
        address = _get_pointer(capsule, name)
        major = ctypes.c_uint32.from_address(address).value
        if major != 1:
            raise TypeError(f"{label} uses DLPack {major}; probe reads versions 0 and 1")
        return DLTensor.from_address(address + _VERSIONED_HEADER_BYTES)
    raise TypeError(f"{label} is not an unused DLPack capsule (its name is {name!r})")
