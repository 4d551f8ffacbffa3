"""The statistics of one tensor: once, and over a run's steps."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from probe._core import record
from probe._core.formats import SOURCES
from probe._core.tables import describe_stats


@dataclass(frozen=True, eq=False, repr=False)
class Stats:
    """Exact counts for one array.

    `overflow`, `underflow` and `subnormal` predict a cast of `x * scale` to `target`. What an
    earlier cast already lost shows in `infs` and `zeros` instead.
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

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Stats):
            return NotImplemented
        exact = vars(self).keys() - {"norm"}
        is_same = all(np.array_equal(getattr(self, key), getattr(other, key)) for key in exact)
        return is_same and record.norms_agree(self.norm, other.norm)

    def __repr__(self) -> str:
        return describe_stats(self)


def stats_from_records(
    records: np.ndarray, dtypes: Sequence[int], target: str, scale: float
) -> list[Stats]:
    codes = np.asarray(dtypes)
    ranges = np.empty((2, len(records)))
    for code in set(dtypes):
        ranges[:, codes == code] = record.extremes(records[codes == code], code)
    counts = records[:, record.SIZE : record.MIN_KEY].tolist()
    parts = zip(
        counts, records, ranges.T.tolist(), dtypes, record.norms(records).tolist(), strict=True
    )
    return [
        Stats(*count, row[: record.BINS], *extent, SOURCES[code].name, target, scale, norm)  # type: ignore[call-arg]
        for count, row, extent, code, norm in parts
    ]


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
    present: np.ndarray


@dataclass(frozen=True, eq=False, repr=False)
class History(Measures):
    """The fields of `Stats`, each with a leading step axis. They are zero where not `present`."""

    histogram: np.ndarray

    def __repr__(self) -> str:
        return f"<History: data at {self.present.sum():,} of {len(self.present):,} steps>"
