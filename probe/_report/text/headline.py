"""A run in one line."""

from __future__ import annotations

import numpy as np

from probe._core.tables import PREDICTION_NOTE, ROUNDING_NOTE
from probe._core.text import counted, printable
from probe._report.model.report import Report
from probe._storage.run_data import RunData


def extent(run: RunData) -> str:
    return f"{counted(len(run.steps), 'step')} of {counted(len(run.names), 'tensor')}"


def headline(run: RunData) -> str:
    parts = [extent(run), f"target {run.target_title}"]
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


def counts_note(run: RunData) -> str:
    """What the tables' overflow and underflow mean."""
    note = ROUNDING_NOTE if run.scaled else PREDICTION_NOTE
    return " ".join(note.split()).format(target=run.target_title)


def latest(report: Report) -> str:
    run = report.run
    if not len(run.steps):
        return ""
    parts = [f"loss {run.loss[-1]:.4g}"] * bool(run.has_loss[-1])
    if not np.isnan(report.gradient_norm[-1]):
        parts.append(f"gradient norm {report.gradient_norm[-1]:.4g}")
    parts.append(f"loss scale {run.loss_scale[-1]:g}")
    return f"At step {run.steps[-1]:,}: {', '.join(parts)}."
