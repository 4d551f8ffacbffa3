"""A long history in a few columns. Columns are sums and maxima, so no step's trouble is lost."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from probe._analysis.reading import scale_exponents, sums, usable_scale
from probe._core.record import BINS, COUNTS
from probe._core.roles import is_scaled
from probe._core.stats import History
from probe._storage.run_data import RunData


@dataclass(frozen=True)
class Thinned:
    """`History`'s counts, summed over each column's steps."""

    histogram: np.ndarray
    size: np.ndarray
    zeros: np.ndarray
    nans: np.ndarray
    infs: np.ndarray
    overflow: np.ndarray
    underflow: np.ndarray
    subnormal: np.ndarray
    max_abs: np.ndarray

    @property
    def nonfinite(self) -> np.ndarray:
        return self.nans + self.infs

    def __add__(self, other: Thinned) -> Thinned:
        totals = {field: value + getattr(other, field) for field, value in vars(self).items()}
        return Thinned(**{**totals, "max_abs": np.maximum(self.max_abs, other.max_abs)})


class Columns:
    """A run's steps from index `first` to `stop`, in at most `limit` nearly equal stretches."""

    def __init__(self, run: RunData, limit: int, first: int = 0, stop: int | None = None) -> None:
        self.run, self._span = run, slice(first, stop)
        count = len(run.steps[self._span])
        columns = min(limit, count)
        self.starts = np.arange(columns) * count // max(columns, 1)
        self._scale = usable_scale(run)[self._span]
        self._exponents = scale_exponents(run)[self._span]

    def __len__(self) -> int:
        return len(self.starts)

    @property
    def edges(self) -> np.ndarray:
        """The step at which each column begins, and the one after the last."""
        steps = self.run.steps[self._span]
        stride = np.diff(steps).min() if len(steps) > 1 else 1
        return np.append(steps[self.starts], steps[-1:] + stride)

    def reduce(self, ufunc: np.ufunc, values: np.ndarray) -> np.ndarray:
        """`values` has one for each of the run's steps."""
        return ufunc.reduceat(values[self._span], self.starts)

    def empty(self) -> Thinned:
        counts = {field: np.zeros(len(self), np.int64) for field in COUNTS}
        return Thinned(np.zeros((len(self), BINS), np.int64), **counts, max_abs=np.zeros(len(self)))

    def thin(self, name: str, history: History, *, scaled: bool = True) -> Thinned:
        divides = not scaled and is_scaled(name)
        peaks = history.max_abs[self._span] / (self._scale if divides else 1)
        return Thinned(
            sums(history.histogram[self._span], self.starts, self._exponents * divides),
            **{field: self.reduce(np.add, getattr(history, field)) for field in COUNTS},
            max_abs=np.maximum.reduceat(peaks, self.starts),
        )
