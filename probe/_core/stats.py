"""The statistics of one tensor: once, and over a run's steps."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Sequence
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
        # Not the norm, whose last digits depend on the order of the values.
        exact = vars(self).keys() - {"norm"}
        return all(np.array_equal(getattr(self, key), getattr(other, key)) for key in exact)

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
class History:
    """The fields of `Stats`, each with a leading step axis. They are zero where not `present`."""

    size: np.ndarray
    zeros: np.ndarray
    nans: np.ndarray
    infs: np.ndarray
    overflow: np.ndarray
    underflow: np.ndarray
    subnormal: np.ndarray
    histogram: np.ndarray
    min_abs: np.ndarray
    max_abs: np.ndarray
    norm: np.ndarray
    present: np.ndarray

    def __repr__(self) -> str:
        return f"<History: data at {self.present.sum():,} of {len(self.present):,} steps>"


def history_from_records(
    steps: int, positions: np.ndarray, records: np.ndarray, dtype: int
) -> History:
    """`positions` are increasing indices into `steps` steps, one for each record."""
    present = np.zeros(steps, bool)
    present[positions] = True
    if len(positions) < steps:
        records, sparse = np.zeros((steps, record.WIDTH), np.int64), records
        records[positions] = sparse
    # Copied, so that keeping one count does not keep the histogram.
    tail = records[:, record.BINS :].T.copy()
    counts = dict(zip(record.COUNTS, tail, strict=False))
    smallest, largest = record.extremes(records, dtype)
    histogram = records[:, : record.BINS]
    return History(
        **counts,
        histogram=histogram,
        min_abs=smallest,
        max_abs=largest,
        norm=record.norms(records),
        present=present,
    )


def merge_histories(histories: Iterable[History], steps: int) -> History:
    """What scanning the tensors as one would have given."""
    merged = None
    for history in histories:
        merged = history if merged is None else _merge(merged, history)
    if merged is None:
        return history_from_records(steps, np.zeros(0, int), np.zeros((0, record.WIDTH), int), 0)
    return merged


def _merge(a: History, b: History) -> History:
    sums = {name: getattr(a, name) + getattr(b, name) for name in (*record.COUNTS, "histogram")}
    both = (a.min_abs > 0) & (b.min_abs > 0)
    return dataclasses.replace(
        a,
        **sums,
        min_abs=np.where(both, np.minimum(a.min_abs, b.min_abs), a.min_abs + b.min_abs),
        max_abs=np.maximum(a.max_abs, b.max_abs),
        norm=np.hypot(a.norm, b.norm),
        present=a.present | b.present,
    )
