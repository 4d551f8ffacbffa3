"""The tags, and what a point of each holds."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from probe._core.roles import path_of
from probe._findings.finding import Findings
from probe._report.model.thinning import Columns, Thinned
from probe._report.tensorboard.events import EventFile
from probe._storage.run_data import RunData
from probe._storage.track import Track


class Points:
    def __init__(self, folder: Path) -> None:
        self.file = EventFile(folder)
        self._skipped = self._nonfinite = 0

    def steps(self, run: RunData, columns: Columns, gradient_norm: np.ndarray) -> None:
        at = marked_steps(run, columns, run.nonfinite_gradient)
        indices = np.searchsorted(run.steps, at)
        skipped = self._skipped + np.cumsum(columns.reduce(np.add, ~run.applied * 1))
        nonfinite = self._nonfinite + np.cumsum(columns.reduce(np.add, run.nonfinite_gradient * 1))
        norms = columns.reduce(np.fmax, gradient_norm)
        has_loss = run.has_loss.any()
        for column, index in enumerate(indices):
            scalars = {
                "run/loss_scale": run.loss_scale[index],
                "run/skipped_steps": skipped[column],
                "run/non_finite_steps": nonfinite[column],
                **({"run/loss": run.loss[index]} if has_loss else {}),
                **_if_known("run/grad_norm", norms[column]),
            }
            self.file.write(int(at[column]), scalars, {})
            self._skipped, self._nonfinite = skipped[column], nonfinite[column]

    def role(self, prefix: str, pooled: Thinned, steps: Iterable[int]) -> None:
        """Its norm is left out: a pool holds only the largest of its tensors'."""
        self.tensor(f"all_{prefix}", dataclasses.replace(pooled, norm=pooled.norm * np.nan), steps)

    def ratios(self, name: str, ratios: Iterable[float], steps: Iterable[int]) -> None:
        for ratio, step in zip(ratios, steps, strict=True):
            if scalars := _if_known(f"update_ratio/{path_of(name)}", ratio):
                self.file.write(int(step), scalars, {})

    def tensor(self, name: str, thinned: Thinned, steps: Iterable[int]) -> None:
        nonfinite = thinned.nonfinite
        for column, step in enumerate(steps):
            if size := thinned.size[column]:
                scalars = {
                    f"max_abs/{name}": thinned.max_abs[column],
                    f"non_finite/{name}": nonfinite[column],
                    f"predicted_overflow/{name}": thinned.overflow[column],
                    f"predicted_underflow_share/{name}": thinned.underflow[column] / size,
                    f"subnormal_share/{name}": thinned.subnormal[column] / size,
                    f"zero_share/{name}": thinned.zeros[column] / size,
                    **_if_known(f"norm/{name}", thinned.norm[column]),
                }
                histograms = {f"exponents/{name}": thinned.histogram[column]}
                self.file.write(int(step), scalars, histograms)

    def findings(self, run: RunData, findings: Findings) -> None:
        self.file.write_text(int(run.steps[-1]) if len(run.steps) else 0, "findings", str(findings))


def _if_known(tag: str, value: float) -> dict[str, float]:
    return {} if np.isnan(value) else {tag: value}


def marked_steps(run: RunData, columns: Columns, marks: np.ndarray) -> np.ndarray:
    """For each column, its first marked step; failing that, its last step."""
    last = columns.reduce(np.maximum, run.steps)
    first = columns.reduce(np.minimum, np.where(marks, run.steps, np.iinfo(np.int64).max))
    return np.minimum(first, last)


def trouble_in(track: Track) -> np.ndarray:
    return track.nans + track.infs + track.overflow * np.isnan(track.error) > 0


def pool(pools: dict[str, Thinned], key: str, thinned: Thinned) -> None:
    pools[key] = pools[key] + thinned if key in pools else thinned
