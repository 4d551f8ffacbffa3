"""A record from array operations, as one would write it without probe. `xp` is CuPy or NumPy."""

from __future__ import annotations

from typing import Any

import numpy as np

from probe._core import formats, record


def fill_record(xp: Any, bits: Any, dtype: np.dtype, limits: tuple[int, ...], out: Any) -> None:
    """For float16, bfloat16 or float32, given as unsigned bits."""
    code = formats.DTYPES.index(dtype)
    source = formats.SOURCES[code]
    first_nonzero, first_normal, first_overflow = limits[3 * code : 3 * code + 3]
    infinity = formats.infinity_magnitude(source)

    magnitudes = bits & (2 ** (8 * dtype.itemsize - 1) - 1)
    live = (magnitudes != 0) & (magnitudes < infinity)
    if dtype == np.float16:  # widened, so that subnormals show their true exponent
        exponents = (magnitudes.view(np.float16).astype(np.float32).view(np.int32) >> 23) - 127
    else:
        exponents = (magnitudes >> source.mantissa_bits).astype(np.int32) - 127
    bins = xp.where(live, xp.clip(exponents + 64, 0, record.BINS - 1), record.BINS)
    out[: record.BINS] = xp.bincount(bins, minlength=record.BINS + 1)[: record.BINS]

    out[record.SIZE] = bits.size
    counted = {
        record.ZEROS: magnitudes == 0,
        record.NANS: magnitudes > infinity,
        record.INFS: magnitudes == infinity,
        record.OVERFLOW: live & (magnitudes >= first_overflow),
        record.UNDERFLOW: live & (magnitudes < first_nonzero),
        record.SUBNORMAL: (magnitudes >= first_nonzero) & (magnitudes < first_normal),
    }
    for field, mask in counted.items():
        out[field] = xp.count_nonzero(mask)
    smallest = xp.where(live, magnitudes, infinity).min().astype(np.int64)
    out[record.MIN_KEY] = (record.MIN_KEY_BASE - smallest) * (smallest < infinity)
    out[record.MAX_KEY] = (magnitudes * live).max()
    finite = magnitudes * live
    widened = (
        finite.view(np.float16)
        if dtype == np.float16
        else (finite.astype(np.uint32) << 32 - 8 * dtype.itemsize).view(np.float32)
    )
    out[record.SQUARES :] = 0
    out.view(np.float64)[record.SQUARES] = xp.square(widened.astype(np.float64)).sum()
