"""Each tensor's history, and the layer map, in as many columns as the page has room for."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from probe._analysis.norms import update_ratios
from probe._core.record import COUNTS, EXPONENTS
from probe._core.roles import Role, role_of
from probe._report.html.landmarks import landmarks, near
from probe._report.html.packing import pack_bytes, pack_numbers, rounded_norms
from probe._report.json import to_json
from probe._report.model.layer_map import LayerMap
from probe._report.model.report import Report
from probe._report.model.thinning import Columns, Thinned, concatenate
from probe._storage.run_data import RunData
from probe._storage.track import Track

# A cell is a column of one tensor. It takes 1 kB of memory, and about 25 bytes of the page.
_CELLS, _FEWEST_COLUMNS, _MOST_COLUMNS = 80_000, 16, 1000
_RADIUS, _LEAST_RADIUS = 50, 2
SHADES, FAINTEST_DECADE = 12, -4


class Histories:
    """Reads along with `make_report`. Only the steps around the findings are read again."""

    def __init__(self, run: RunData) -> None:
        self._run = run
        limit = int(np.clip(_CELLS // max(len(run.names), 1), _FEWEST_COLUMNS, _MOST_COLUMNS))
        self._columns = Columns.even(run, limit)
        self._thinned: dict[str, Thinned] = {}
        self._ratios: dict[str, np.ndarray] = {}

    def add(self, name: str, track: Track) -> None:
        self._thinned[name], self._ratios[name] = _thin(self._columns, name, track)

    def packed(self, report: Report, room: int) -> dict[str, Any]:
        """Within `room` bytes, if the fewest columns are."""
        marks, even = landmarks(report), self._columns.starts
        self._refine(_starts(even, marks, _RADIUS, len(self._run.steps)))
        for stride, radius in _coarsenings(len(even)):
            packed = self._pack(
                report, _starts(even[::stride], marks, radius, len(self._run.steps))
            )
            if len(to_json(packed, compact=True)) <= room:
                break
        return packed

    def _refine(self, starts: np.ndarray) -> None:
        """Cut the columns at `starts`, which include their own."""
        run, old = self._run, self._columns
        is_cut = old.reduce(np.add, np.isin(np.arange(len(run.steps)), starts) * 1) > 1
        if not is_cut.any():
            return
        is_read = np.repeat(is_cut, np.diff(old.starts, append=len(run.steps)))
        part, is_new = run.part(is_read), is_read[starts]
        # The part has other steps too. They go to columns of their own, which are then dropped.
        cuts = np.searchsorted(part.steps, run.steps[starts])
        fine = Columns(part, np.unique(cuts[cuts < len(part.steps)]))
        source = np.where(
            is_new,
            len(old) + np.searchsorted(fine.starts, cuts),
            np.searchsorted(old.starts, starts),
        )
        for name in run.names:
            thinned, ratios = _thin(fine, name, part.track(name))
            self._thinned[name] = concatenate([self._thinned[name], thinned])[source]
            self._ratios[name] = np.append(self._ratios[name], ratios)[source]
        self._columns = Columns(run, starts)

    def _pack(self, report: Report, starts: np.ndarray) -> dict[str, Any]:
        columns, joins = Columns(self._run, starts), np.searchsorted(self._columns.starts, starts)
        layer_map, tensors = LayerMap(columns, report.layers), []
        for row in report.tensors:
            thinned = self._thinned[row.name]
            thinned = thinned.joined(joins) if len(joins) < len(self._columns) else thinned
            layer_map.add(row.name, thinned)
            tensors.append(_history(thinned, np.fmax.reduceat(self._ratios[row.name], joins)))
        steps = self._run.steps
        spans = {"first": steps[starts], "last": columns.reduce(np.maximum, steps)}
        return {
            "columns": pack_numbers(spans),
            "layerMap": pack_numbers({"largest": layer_map.largest, "state": layer_map.states}),
            "histories": tensors,
        }


def _thin(columns: Columns, name: str, track: Track) -> tuple[Thinned, np.ndarray]:
    ratios = np.full(len(columns), np.nan)
    if role_of(name) is Role.UPDATE:
        ratios = columns.reduce(np.fmax, update_ratios(columns.run, name, track))
    return columns.thin(name, track), ratios


def _starts(even: np.ndarray, marks: np.ndarray, radius: int, steps: int) -> np.ndarray:
    alone = np.flatnonzero(near(marks, radius, steps))
    return np.union1d(even, [*alone, *alone[alone + 1 < steps] + 1]).astype(np.int64)


def _coarsenings(columns: int) -> Iterator[tuple[int, int]]:
    """How many columns to join, and the radius around a landmark. The overview gives way first."""
    stride, radius = 1, _RADIUS
    yield stride, radius
    while columns // stride > _FEWEST_COLUMNS // 2 or radius > _LEAST_RADIUS:
        if columns // stride > max(2 * radius, _FEWEST_COLUMNS // 2) or radius <= _LEAST_RADIUS:
            stride *= 2
        else:
            radius = max(radius // 2, _LEAST_RADIUS)
        yield stride, radius


def used_bins(histogram: np.ndarray) -> slice:
    used = np.flatnonzero(histogram)
    return slice(used[0], used[-1] + 1) if len(used) else slice(0, 0)


def _history(thinned: Thinned, ratios: np.ndarray) -> dict[str, Any]:
    """`shades` has a row for the zeros, and then one for each exponent from `low`."""
    used = used_bins(thinned.histogram.sum(axis=0))
    counts = np.vstack([thinned.zeros, thinned.histogram[:, used].T])
    decades = np.log10(np.maximum(counts, 1) / np.maximum(thinned.size, 1))
    shades = np.clip(np.ceil(SHADES * (1 - decades / FAINTEST_DECADE)), 1, SHADES) * (counts > 0)
    figures = {field: getattr(thinned, field) for field in (*COUNTS, "max_abs")}
    norms = {"norm": rounded_norms(thinned.norm), "ratio": rounded_norms(ratios)}
    return {
        "low": int(EXPONENTS[used.start]),
        "shades": pack_bytes(shades),
        "figures": pack_numbers(figures | norms),
    }
