"""The few figures of a run that a user's own logger wants, kept up as its steps come in."""

from __future__ import annotations

import math

import numpy as np

from probe._storage.chunks import NONFINITE_GRADIENT, OPTIMIZER_SKIPS

_STEP = np.dtype([("step", "i8"), ("loss_scale", "f8"), ("flags", "u1"), ("norm", "f8")])
_SKIPPED = NONFINITE_GRADIENT | OPTIMIZER_SKIPS
_MOST_WAITING = 64  # batches of steps, since most runs never ask


class Figures:
    """A step counts once every replica has given its part. A norm is NaN if a gradient was."""

    def __init__(self) -> None:
        self._waiting: dict[int, list[np.ndarray]] = {}
        self._step, self._norm, self._scale = -1, math.nan, math.nan
        self._skipped = self._skipped_before = 0
        self._norm_sum, self._norms = 0.0, 0

    def expect(self, replica: int) -> None:
        self._waiting.setdefault(replica, [np.zeros(0, _STEP)])

    def add(self, replica: int, table: np.ndarray, norms: np.ndarray) -> None:
        new = np.empty(len(table), _STEP)
        for field in _STEP.names or ():
            new[field] = norms if field == "norm" else table[field]
        self._waiting[replica].append(new)
        if len(self._waiting[replica]) > _MOST_WAITING:
            self._catch_up()

    def _catch_up(self) -> None:
        waiting = {replica: np.concatenate(parts) for replica, parts in self._waiting.items()}
        last = min((s["step"][-1] if len(s) else -1 for s in waiting.values()), default=-1)
        if last >= 0:
            self._count([steps[steps["step"] <= last] for steps in waiting.values()])
        self._waiting = {replica: [s[s["step"] > last]] for replica, s in waiting.items()}

    def _count(self, parts: list[np.ndarray]) -> None:
        every = np.concatenate(parts)
        steps, first, at = np.unique(every["step"], return_index=True, return_inverse=True)
        with np.errstate(all="ignore"):
            norms = np.sqrt(np.bincount(at, np.square(every["norm"] / every["loss_scale"])))
        norms[at[every["flags"] & NONFINITE_GRADIENT != 0]] = np.nan
        self._skipped += len(set(at[every["flags"] & _SKIPPED == _SKIPPED]))
        self._norm_sum += float(norms[np.isfinite(norms)].sum())
        self._norms += int(np.isfinite(norms).sum())
        self._step, self._norm = int(steps[-1]), float(norms[-1])
        self._scale = float(every["loss_scale"][first[-1]])

    def latest(self) -> dict[str, float]:
        """Of the latest step, with the skips of the whole run. Empty before the first step."""
        self._catch_up()
        figures = {"grad_norm": self._norm, "loss_scale": self._scale}
        return (
            {"step": self._step, **figures, "skipped_steps": self._skipped}
            if self._step >= 0
            else {}
        )

    def take_epoch(self) -> dict[str, float]:
        """The mean norm and the skips since the last call, and the latest scale."""
        self._catch_up()
        mean = self._norm_sum / self._norms if self._norms else math.nan
        skipped = self._skipped - self._skipped_before
        self._norm_sum, self._norms, self._skipped_before = 0.0, 0, self._skipped
        return {"grad_norm": mean, "loss_scale": self._scale, "skipped_steps": skipped}
