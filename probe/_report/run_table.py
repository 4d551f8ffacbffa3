"""What print(run) shows."""

from __future__ import annotations

import textwrap

import numpy as np

from probe._analysis.completeness import shortcomings
from probe._core.formats import TARGETS
from probe._core.tables import PREDICTION_NOTE, share, sparkline
from probe._core.text import counted, printable, table
from probe._report.risk import SHARES, total
from probe._storage.run_data import RunData


def describe_run(run: RunData) -> str:
    parts = [headline(run)]
    if len(run.steps):
        header = [
            "tensor",
            "values",
            *SHARES,
            "infs",
            "nans",
            "max |x|",
            f"under|{run.target}|over",
        ]
        rows = [header, *(_row(run, name) for name in run.names)]
        note = "Counts are over all steps. " + PREDICTION_NOTE.format(target=run.target)
        parts += [table(rows, "<>>>>>>>><"), textwrap.fill(note, 100)]
    return "\n\n".join([*map(str, shortcomings(run)), *parts])


def extent(run: RunData) -> str:
    return f"{counted(len(run.steps), 'step')} of {counted(len(run.names), 'tensor')}"


def headline(run: RunData) -> str:
    parts = [extent(run), f"target {run.target}"]
    if len(run.replicas) > 1:
        parts.append(f"{len(run.replicas)} replicas")
    if run.has_loss.any():
        parts.append(f"loss {run.loss[0]:.4g} to {run.loss[-1]:.4g}")
    if len(run.steps):
        parts.append(f"loss scale {run.loss_scale[-1]:g}")
    if skipped := np.count_nonzero(~run.applied):
        parts.append(f"{skipped:,} skipped")
    if run.dropped:
        parts.append(f"{run.dropped:,} dropped")
    return (f"{printable(run.label)}: " if run.label else "") + ", ".join(parts)


def _row(run: RunData, name: str) -> list[str]:
    history = run[name]
    if not history.present.any():
        return [name, *["-"] * 8, "no gradient"]
    row = total(run, name, history)
    return [
        name,
        f"{row.values:,}",
        *(share(row.counts[field], row.counts["size"]) for field in SHARES),
        f"{row.counts['infs']:,}",
        f"{row.counts['nans']:,}",
        f"{row.max_abs:.3g}",
        sparkline(row.histogram, TARGETS[run.target]),
    ]
