"""A tensor's whole history in one row, and which rows matter most."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from probe._core.record import COUNTS
from probe._core.stats import History
from probe._storage.run_data import RunData

SHARES = ("zeros", "subnormal", "underflow", "overflow")
"""The counts that tables show as shares."""


@dataclass(frozen=True)
class Totals:
    """`counts` are over all steps, and `histogram` is as recorded."""

    name: str
    dtype: str | None
    values: int
    counts: dict[str, int]
    max_abs: float
    nonfinite_steps: int
    first_nonfinite_step: int | None
    histogram: np.ndarray

    def share(self, *fields: str) -> float:
        return sum(self.counts[field] for field in fields) / max(self.counts["size"], 1)


def total(run: RunData, name: str, history: History) -> Totals:
    spoilt = run.steps[history.nans + history.infs > 0]
    return Totals(
        name,
        run.dtype(name),
        int(history.size.max(initial=0)),
        {field: int(getattr(history, field).sum()) for field in COUNTS},
        float(history.max_abs.max(initial=0)),
        len(spoilt),
        int(spoilt[0]) if len(spoilt) else None,
        history.histogram.sum(axis=0),
    )


def most_at_risk(rows: list[Totals]) -> list[Totals]:
    """Non-finite ones, earliest first; then those that overflow, are all zero, or are smallest."""

    def rank(row: Totals) -> tuple[float, ...]:
        first = np.inf if row.first_nonfinite_step is None else row.first_nonfinite_step
        small = row.share("underflow", "subnormal")
        return first, -row.share("overflow"), row.max_abs > 0, -small, -row.max_abs

    # Among equals, the recorded order follows a fault forward through the layers.
    return sorted(rows, key=lambda row: rank(row)[:1] if row.nonfinite_steps else rank(row))
