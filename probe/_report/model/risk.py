"""A tensor's whole history in one row, and which rows matter most."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import numpy as np

from probe._analysis.norms import update_ratios
from probe._analysis.survey import Survey
from probe._core.record import COUNTS
from probe._core.roles import Role, is_scaled, role_of
from probe._report.model.skips import Skips
from probe._storage.track import Track

SHARES = ("zeros", "subnormal", "underflow", "overflow")
"""The counts that tables show as shares."""


@dataclass(frozen=True)
class Totals:
    """`counts` are over all steps, and `histogram` is as recorded."""

    name: str
    dtype: str | None
    values: int
    counts: dict[str, int]
    histogram: np.ndarray
    max_abs: float
    norm: float
    """Unscaled, at the last step that was sound."""
    error: float
    """The median, in a scaled format."""
    update_ratio: float
    """The median. NaN but for an update."""
    nonfinite_steps: int
    first_nonfinite_step: int | None
    first_harm_step: int | None
    """The first non-finite step that is neither a routine skip nor a mask's inf."""
    overflowed_at: float
    """The lowest loss scale that made it non-finite in a skipped step; inf if none did."""

    def share(self, *fields: str) -> float:
        return sum(self.counts[field] for field in fields) / max(self.counts["size"], 1)


class Totaller:
    """Reads each tensor after the survey has."""

    def __init__(self, survey: Survey) -> None:
        self._survey = survey
        self._rows: list[tuple[Totals, np.ndarray]] = []
        """Each with whether it was spoilt, at each of the steps that were skipped."""

    def add(self, name: str, track: Track) -> None:
        survey, run = self._survey, self._survey.run
        spoilt = track.nans + track.infs > 0
        skipped = spoilt & ~run.applied & is_scaled(name)
        harmed = track.nans > 0 if survey.tensors[-1].has_harmless_infs else spoilt & ~skipped
        last = np.flatnonzero(survey.sound & track.present)[-1:]
        norm = track.norm[last] / (survey.scale[last] if is_scaled(name) else 1)
        row = Totals(
            name,
            run.dtype(name),
            int(track.size.max(initial=0)),
            {field: int(getattr(track, field).sum()) for field in COUNTS},
            track.histograms(np.zeros_like(run.steps), 1)[0],
            float(track.max_abs.max(initial=0)),
            _median(norm),
            _median(track.error[track.norm > 0]),
            _median(update_ratios(run, name, track)[run.applied & survey.sound])
            if role_of(name) is Role.UPDATE
            else math.nan,
            int(np.count_nonzero(spoilt)),
            _first(run.steps[spoilt]),
            _first(run.steps[harmed]),
            math.inf,
        )
        self._rows.append((row, skipped[~run.applied]))

    def rows(self, skips: Skips) -> Iterator[Totals]:
        """What a skip means is known only once every tensor has been read."""
        run = self._survey.run
        for row, is_spoilt in self._rows:
            at = np.flatnonzero(~run.applied)[is_spoilt]
            firsts = (row.first_harm_step, _first(run.steps[at[~skips.is_routine[at]]]))
            scales = self._survey.scale[at[skips.is_by_scale[at]]]
            yield dataclasses.replace(
                row,
                first_harm_step=min((step for step in firsts if step is not None), default=None),
                overflowed_at=float(scales.min(initial=math.inf)),
            )


def _first(steps: np.ndarray) -> int | None:
    return int(steps[0]) if len(steps) else None


def _median(values: np.ndarray) -> float:
    known = values[~np.isnan(values)]
    return float(np.median(known)) if len(known) else math.nan


def most_at_risk(rows: list[Totals], noise: Collection[str]) -> list[Totals]:
    """Those harmed, earliest first; then those that overflow, are all zero, or are smallest."""

    def rank(row: Totals) -> tuple[float, ...]:
        if row.first_harm_step is not None:
            # Among equals, the recorded order follows a fault forward through the layers.
            return (row.first_harm_step,)
        # An inf that a mask or a routine skip brings along says nothing of the other steps.
        overflow = 0 if row.nonfinite_steps else row.share("overflow")
        small = row.share("underflow", "subnormal")
        is_aside = row.name in noise or _is_never_cast(row)
        if not math.isnan(row.error):  # a block format clips and flushes some of every tensor
            return math.inf, is_aside, 0, True, -row.error
        return math.inf, is_aside, -overflow, not _is_dead(row), -small, -row.max_abs

    return sorted(rows, key=rank)


def _is_never_cast(row: Totals) -> bool:
    is_state = role_of(row.name) in (Role.UPDATE, Role.OPTIMIZER)
    return is_state and row.dtype in ("float32", "float64")


def _is_dead(row: Totals) -> bool:
    """A weight may be zero on purpose."""
    return not row.max_abs and role_of(row.name) is not Role.WEIGHT
