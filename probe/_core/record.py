"""The kernels' result for one tensor: int64[WIDTH], laid out as in csrc/core/record.h."""

from __future__ import annotations

import numpy as np

from probe._core.formats import SOURCES

BINS = 128
EXPONENTS = np.arange(-64, 64)
EXPONENTS.flags.writeable = False

COUNTS = ("size", "zeros", "nans", "infs", "overflow", "underflow", "subnormal")
SIZE, ZEROS, NANS, INFS, OVERFLOW, UNDERFLOW, SUBNORMAL, MIN_KEY, MAX_KEY, SQUARES = range(
    BINS, BINS + 10
)
ERROR_SQUARES = SQUARES + 3
WIDTH = ERROR_SQUARES + 1
MIN_KEY_BASE = 2**63 - 1
_DOUBLE = SOURCES[-1]
SQUARES_SHIFT = 600
"""Three fields sum squares, as float64: of ordinary values, of tiny ones scaled up by this many
bits, and of huge ones scaled down."""
_SQUARABLE = 2.0**-480, 2.0**480


def norms(records: np.ndarray) -> np.ndarray:
    """Like `extremes`, it reads only the end of each record, so the histogram may be left off."""
    return norms_of(squares_in(records))


def squares_in(records: np.ndarray) -> np.ndarray:
    return records[..., SQUARES - WIDTH : ERROR_SQUARES - WIDTH].view(np.float64)


def errors(records: np.ndarray) -> np.ndarray:
    """What rounding to a scaled format changed, as a share of the norm."""
    squares = records[..., ERROR_SQUARES - WIDTH].view(np.float64)
    return shares(np.sqrt(squares), norms(records))


def shares(parts: np.ndarray, norms: np.ndarray) -> np.ndarray:
    """0 for no values, and NaN for those float64 tensors whose errors cannot be squared."""
    with np.errstate(all="ignore"):
        known = np.where((_SQUARABLE[0] < norms) & (norms < _SQUARABLE[1]), parts / norms, np.nan)
    return np.where(norms == 0, 0.0, known)


def norms_of(squares: np.ndarray) -> np.ndarray:
    if not squares[..., 1:].any():
        return np.sqrt(squares[..., 0])
    with np.errstate(over="ignore", under="ignore"):
        return np.hypot.reduce(np.ldexp(np.sqrt(squares), [0, -SQUARES_SHIFT, SQUARES_SHIFT]), -1)


def summing_factor(parts: np.ndarray, totals: np.ndarray, copies: np.ndarray) -> np.ndarray:
    """From the norms of what some replicas gave to an all-reduce, and of their `copies` of its
    result. It is 1 where none was seen."""
    with np.errstate(all="ignore"):
        return np.where(parts > 0, totals / np.sqrt(copies) / parts, 1.0)


def merge(records: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """One record for each run of records, from one of `starts` to the next."""
    counts, keys, squares = np.split(records, [MIN_KEY, SQUARES], axis=1)
    sums = np.add.reduceat(squares.view(np.float64), starts).view(np.int64)
    return np.hstack([np.add.reduceat(counts, starts), np.maximum.reduceat(keys, starts), sums])


def agree(a: np.ndarray, b: np.ndarray) -> bool:
    """Whether they are the same records, but for the rounding of their norms."""
    is_exact = np.array_equal(a[..., :SQUARES], b[..., :SQUARES])
    return is_exact and norms_agree(norms(a), norms(b)) and norms_agree(errors(a), errors(b))


def norms_agree(a: np.ndarray | float, b: np.ndarray | float) -> bool:
    """A norm's last digits depend on the order of the values."""
    return np.allclose(a, b, rtol=1e-4, atol=0, equal_nan=True)


def extremes(records: np.ndarray, dtype: int) -> tuple[np.ndarray, np.ndarray]:
    """The smallest and largest finite non-zero absolute values as float64; 0.0 where none."""
    largest = records[..., MAX_KEY - WIDTH]
    smallest = np.where(largest != 0, MIN_KEY_BASE - records[..., MIN_KEY - WIDTH], 0)
    return _values(smallest, dtype), _values(largest, dtype)


def _values(magnitudes: np.ndarray, dtype: int) -> np.ndarray:
    # Not a view and a cast: where subnormals are flushed, that would lose float32's.
    source = SOURCES[dtype]
    widened = magnitudes << (_DOUBLE.mantissa_bits - source.mantissa_bits)
    widened += (source.min_exponent - _DOUBLE.min_exponent) << _DOUBLE.mantissa_bits
    values = np.asarray(widened).view(np.float64)
    if source is not _DOUBLE:
        is_subnormal = magnitudes < 1 << source.mantissa_bits
        np.multiply(magnitudes, source.min_subnormal, out=values, where=is_subnormal)
    return values
