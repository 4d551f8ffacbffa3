"""The kernels' result for one tensor: int64[WIDTH], laid out as in csrc/core/record.h."""

from __future__ import annotations

import numpy as np

from probe._core.formats import SOURCES

BINS = 128
EXPONENTS = np.arange(-64, 64)
EXPONENTS.flags.writeable = False

COUNTS = ("size", "zeros", "nans", "infs", "overflow", "underflow", "subnormal")
SIZE, ZEROS, NANS, INFS, OVERFLOW, UNDERFLOW, SUBNORMAL, MIN_KEY, MAX_KEY, WIDTH = range(
    BINS, BINS + 10
)
MIN_KEY_BASE = 2**63 - 1


def extremes(records: np.ndarray, dtype: int) -> tuple[np.ndarray, np.ndarray]:
    """The smallest and largest finite non-zero absolute values as float64; 0.0 where none."""
    largest = records[..., MAX_KEY]
    smallest = np.where(largest != 0, MIN_KEY_BASE - records[..., MIN_KEY], 0)
    return _values(smallest, dtype), _values(largest, dtype)


def _values(magnitudes: np.ndarray, dtype: int) -> np.ndarray:
    # Not a view and a cast: where subnormals are flushed, that would lose float32's.
    source = SOURCES[dtype]
    above_subnormal = np.maximum((magnitudes >> source.mantissa_bits) - 1, 0)
    mantissa = magnitudes - (above_subnormal << source.mantissa_bits)
    exponent = above_subnormal + source.min_exponent - source.mantissa_bits
    return np.ldexp(mantissa.astype(np.float64), exponent.astype(np.int32))
