"""A long history in a few columns. Columns are sums and maxima, so no step's trouble is lost."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from probe._analysis.reading import scale_exponents, usable_scale
from probe._core.record import BINS, COUNTS
from probe._core.roles import is_scaled
from probe._storage.run_data import RunData
from probe._storage.track import Track

_MAXIMA = ("max_abs", "norm")


@dataclass(frozen=True)
class Thinned:
    """`History`'s counts, summed over each column's steps, and the largest of its sizes."""

    histogram: np.ndarray
    size: np.ndarray
    zeros: np.ndarray
    nans: np.ndarray
    infs: np.ndarray
    overflow: np.ndarray
    underflow: np.ndarray
    subnormal: np.ndarray
    max_abs: np.ndarray
    norm: np.ndarray
    """Always unscaled."""

    @property
    def nonfinite(self) -> np.ndarray:
        return self.nans + self.infs

    def __add__(self, other: Thinned) -> Thinned:
        return Thinned(**{f: _joiner(f)(own, getattr(other, f)) for f, own in vars(self).items()})

    def __getitem__(self, columns: np.ndarray) -> Thinned:
        return Thinned(**{field: values[columns] for field, values in vars(self).items()})

    def joined(self, starts: np.ndarray) -> Thinned:
        """One column for those from each of `starts` to the next."""
        return Thinned(**{f: _joiner(f).reduceat(own, starts) for f, own in vars(self).items()})


def _joiner(field: str) -> np.ufunc:
    return np.maximum if field in _MAXIMA else np.add


def concatenate(parts: Sequence[Thinned]) -> Thinned:
    return Thinned(**{f: np.concatenate([getattr(p, f) for p in parts]) for f in vars(parts[0])})


class Columns:
    """Stretches of a run's steps: from each index in `starts` to the next, and then to `stop`."""

    def __init__(self, run: RunData, starts: np.ndarray, stop: int | None = None) -> None:
        self.run, self.starts, self._span = run, starts, slice(stop)
        self._scale, self._unscaling = usable_scale(run), -scale_exponents(run)
        self._column_of = np.searchsorted(starts, np.arange(len(run.steps)), "right") - 1
        self._column_of[len(run.steps[self._span]) :] = -1

    @classmethod
    def even(cls, run: RunData, limit: int, first: int = 0, stop: int | None = None) -> Columns:
        """At most `limit` nearly equal ones, from index `first`."""
        count = len(run.steps[first:stop])
        columns = min(limit, count)
        return cls(run, first + np.arange(columns) * count // max(columns, 1), stop)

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
        maxima = {field: np.zeros(len(self)) for field in _MAXIMA}
        return Thinned(np.zeros((len(self), BINS), np.int64), **counts, **maxima)

    def thin(self, name: str, track: Track, *, scaled: bool = True) -> Thinned:
        scale = self._scale if is_scaled(name) else 1
        divides = is_scaled(name) and not scaled
        counts = {field: self.reduce(np.add, getattr(track, field)) for field in COUNTS}
        if self.run.scaled:  # its routine clipping is no trouble, and pictures show a range
            counts["overflow"][:] = 0
        return Thinned(
            track.histograms(self._column_of, len(self), self._unscaling if divides else None),
            **counts,
            max_abs=self.reduce(np.maximum, track.max_abs / scale if divides else track.max_abs),
            norm=self.reduce(np.maximum, track.norm / scale),
        )
