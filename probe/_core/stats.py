"""The statistics of one tensor: once, and over a run's steps."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from probe._core import record
from probe._core.formats import SOURCES, Scaled, scaled_format
from probe._core.tables import describe_stats


@dataclass(frozen=True, eq=False, repr=False)
class Stats:
    """Exact counts for one array.

    `overflow`, `underflow` and `subnormal` predict a cast of `x * scale` to `target`. What an
    earlier cast already lost shows in `infs` and `zeros` instead.

    For a block format or `scale="max"`, `overflow` counts the values that are clipped, and `error`
    is |x - rounded x| / |x| in L2, over the finite values. For a plain cast it is NaN.
    """

    size: int
    zeros: int
    nans: int
    infs: int
    overflow: int
    underflow: int
    subnormal: int
    histogram: np.ndarray
    min_abs: float
    max_abs: float
    dtype: str
    target: str
    scale: float
    norm: float = math.nan
    error: float = math.nan

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Stats):
            return NotImplemented
        exact = vars(self).keys() - {"norm", "error"}
        is_same = all(np.array_equal(getattr(self, key), getattr(other, key)) for key in exact)
        sums = [np.array([each.norm, each.error]) for each in (self, other)]
        return is_same and record.norms_agree(*sums)

    def __repr__(self) -> str:
        return describe_stats(self)


def stats_from_records(
    records: np.ndarray, dtypes: Sequence[int], target: str, scale: float | str
) -> list[Stats]:
    codes = np.asarray(dtypes)
    ranges = np.empty((2, len(records)))
    for code in set(dtypes):
        ranges[:, codes == code] = record.extremes(records[codes == code], code)
    counts = records[:, record.SIZE : record.MIN_KEY].tolist()
    scaled = scaled_format(target, scale)
    errors = record.errors(records) if scaled else np.full(len(records), math.nan)
    sums = np.stack([record.norms(records), errors], 1).tolist()
    scales = _own_scales(scaled, ranges[1]) if scaled else [float(scale)] * len(records)
    parts = zip(counts, records, ranges.T.tolist(), dtypes, scales, sums, strict=True)
    return [
        Stats(*count, row[: record.BINS], *extent, SOURCES[code].name, target, by, *sum)  # type: ignore[call-arg]
        for count, row, extent, code, by, sum in parts
    ]


def _own_scales(scaled: Scaled, largest: np.ndarray) -> list[float]:
    with np.errstate(all="ignore"):
        return np.where(
            (largest > 0) & (not scaled.block), scaled.element.max / largest, 1
        ).tolist()


@dataclass(frozen=True, eq=False, repr=False)
class Measures:
    """All of a `History` but its histogram."""

    size: np.ndarray
    zeros: np.ndarray
    nans: np.ndarray
    infs: np.ndarray
    overflow: np.ndarray
    underflow: np.ndarray
    subnormal: np.ndarray
    min_abs: np.ndarray
    max_abs: np.ndarray
    norm: np.ndarray
    error: np.ndarray
    present: np.ndarray


@dataclass(frozen=True, eq=False, repr=False)
class History(Measures):
    """The fields of `Stats`, each with a leading step axis. They are zero where not `present`.

    `error` is NaN throughout, unless the run's target is a block format or has `scale="max"`.
    """

    histogram: np.ndarray

    def __repr__(self) -> str:
        return f"<History: data at {self.present.sum():,} of {len(self.present):,} steps>"
