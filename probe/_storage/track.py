"""One tensor's history as analysis reads it: the histograms stay compact until they are summed."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from probe._core import record
from probe._core.native import load_module
from probe._core.stats import History, Measures


class Columns(NamedTuple):
    """A series' records at each step of its stream, as `Columns` in csrc/storage/packing.h."""

    present: np.ndarray
    fields: np.ndarray
    first_bin: np.ndarray
    bins: np.ndarray
    counts: np.ndarray

    def only(self, kept: np.ndarray) -> Columns:
        present, fields, first_bin, bins, counts = self
        counts = counts[np.repeat(kept, bins)]
        return Columns(present[kept], fields[:, kept], first_bin[kept], bins[kept], counts)


class _Histograms(NamedTuple):
    positions: np.ndarray
    """Of the stream's steps, among the run's."""
    first_bin: np.ndarray
    bins: np.ndarray
    counts: np.ndarray


@dataclass(frozen=True, eq=False, repr=False)
class Track(Measures):
    _histograms: tuple[_Histograms, ...]

    def histograms(
        self, rows: np.ndarray, count: int, shifts: np.ndarray | None = None
    ) -> np.ndarray:
        """`count` sums. Step i's histogram goes to `rows[i]`, or to none if that is negative, as
        if its values had been multiplied by 2**shifts[i].
        """
        sums = np.zeros((count, record.BINS), np.int64)
        shifts = np.zeros_like(rows) if shifts is None else shifts
        for positions, *compact in self._histograms:
            own = slice(None) if len(positions) == len(rows) else positions
            load_module("_core").add_histograms(*compact, rows[own], shifts[own], sums)
        return sums

    def count_below(self, exponent: int) -> np.ndarray:
        """At each step, how many non-zero values are under 2**exponent."""
        below = np.zeros_like(self.size)
        for positions, first_bin, bins, counts in self._histograms:
            running, starts = np.append(0, counts.cumsum()), bins.cumsum(dtype=np.int64) - bins
            taken = np.clip(exponent - record.EXPONENTS[0] - first_bin.astype(np.int64), 0, bins)
            below[positions] += running[starts + taken] - running[starts]
        return below

    def history(self) -> History:
        steps = len(self.present)
        measures = {field: getattr(self, field) for field in Measures.__annotations__}
        return History(**measures, histogram=self.histograms(np.arange(steps), steps))


def track_of(steps: int, positions: np.ndarray, columns: Columns, dtype: int) -> Track:
    """`positions` are ascending indices into `steps` steps, one for each entry of `columns`."""
    if not (stands := np.diff(positions, append=steps) > 0).all():  # a step was restated
        positions, columns = positions[stands], columns.only(stands)
    present, fields = columns.present, columns.fields
    if len(positions) < steps:
        present, fields = np.zeros(steps, bool), np.zeros((len(fields), steps), np.int64)
        present[positions], fields[:, positions] = columns.present, columns.fields
    smallest, largest = record.extremes(fields.T, dtype)
    return Track(
        **dict(zip(record.COUNTS, fields, strict=False)),
        min_abs=smallest,
        max_abs=largest,
        norm=record.norms(fields.T),
        error=record.errors(fields.T),
        present=present,
        _histograms=(_Histograms(positions, columns.first_bin, columns.bins, columns.counts),),
    )


def merge_tracks(tracks: Sequence[Track], steps: int) -> Track:
    """What scanning the tensors as one would have given."""
    if tracks:
        return functools.reduce(_merge, tracks)
    counts = {field: np.zeros(steps, np.int64) for field in record.COUNTS}
    sizes = {field: np.zeros(steps) for field in ("min_abs", "max_abs", "norm", "error")}
    return Track(**counts, **sizes, present=np.zeros(steps, bool), _histograms=())


def _merge(a: Track, b: Track) -> Track:
    both = (a.min_abs > 0) & (b.min_abs > 0)
    return Track(
        **{field: getattr(a, field) + getattr(b, field) for field in record.COUNTS},
        min_abs=np.where(both, np.minimum(a.min_abs, b.min_abs), a.min_abs + b.min_abs),
        max_abs=np.maximum(a.max_abs, b.max_abs),
        norm=(norm := np.hypot(a.norm, b.norm)),
        error=record.shares(np.hypot(a.error * a.norm, b.error * b.norm), norm),
        present=a.present | b.present,
        _histograms=a._histograms + b._histograms,
    )
