"""Arrays as compressed text, which assets/data.js reads back."""

from __future__ import annotations

import base64
import zlib
from collections.abc import Mapping

import numpy as np

_NORM_BITS = 22  # a log keeps six digits of a norm


def pack_bytes(values: np.ndarray) -> str:
    return base64.b64encode(zlib.compress(values.astype(np.uint8).tobytes())).decode()


def pack_numbers(arrays: Mapping[str, np.ndarray]) -> dict[str, object]:
    """Exactly, as float64. Like bytes are put together, so that unused ones cost little."""
    table = np.array([np.ravel(values) for values in arrays.values()], "<f8")
    planes = table.view(np.uint8).reshape(*table.shape, 8).transpose(0, 2, 1)
    return {"fields": list(arrays), "bytes": pack_bytes(planes)}


def rounded_norms(norms: np.ndarray) -> np.ndarray:
    mantissas, exponents = np.frexp(norms)
    return np.ldexp(np.rint(np.ldexp(mantissas, _NORM_BITS)), exponents - _NORM_BITS)
