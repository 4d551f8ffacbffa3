"""The few figures of a run that a user's own logger wants, kept up as its steps come in."""

from __future__ import annotations

import math

import numpy as np

from probe._core.record import summing_factor
from probe._storage.chunks import NONFINITE_GRADIENT, OPTIMIZER_SKIPS

_STEP = np.dtype([("step", "i8"), ("loss_scale", "f8"), ("flags", "u1"), ("norms", "f8", 3)])
_SKIPPED = NONFINITE_GRADIENT | OPTIMIZER_SKIPS
_MOST_WAITING = 64  # batches of steps, since most runs never ask


class Figures:
    """A step counts once every replica has given its part. A norm is NaN if a gradient was."""

    def __init__(self) -> None:
        self._waiting: dict[int, list[np.ndarray]] = {}
        self._step, self._norm, self._scale = -1, math.nan, math.nan
        self._skipped = self._skipped_before = 0
        self._norm_sum, self._norms = 0.0, 0
        self._is_in_doubt = False
        self.sees_every_shard = True
        """If other processes hold some, only `probe.load` can know the norm."""

    def expect(self, replica: int) -> None:
        self._waiting.setdefault(replica, [np.zeros(0, _STEP)])

    def add(self, replica: int, table: np.ndarray, norms: np.ndarray) -> None:
        new = np.empty(len(table), _STEP)
        for field in _STEP.names or ():
            new[field] = norms if field == "norms" else table[field]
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
            own, given, totals = (
                np.sqrt(np.bincount(at, np.square(each / every["loss_scale"])))
                for each in every["norms"].T
            )
            norms = own * summing_factor(given, totals, np.bincount(at))
        norms[at[every["flags"] & NONFINITE_GRADIENT != 0]] = np.nan
        self._count_skips(steps, every["loss_scale"][first], at, every["flags"])
        self._norm_sum += float(norms[np.isfinite(norms)].sum())
        self._norms += int(np.isfinite(norms).sum())
        self._step, self._norm = int(steps[-1]), float(norms[-1])
        self._scale = float(every["loss_scale"][first[-1]])

    def _count_skips(
        self, steps: np.ndarray, scales: np.ndarray, at: np.ndarray, flags: np.ndarray
    ) -> None:
        """A scaler of the user's own shows a skip only by lowering the next step's scale."""
        merged = np.zeros(len(steps), np.uint8)
        np.bitwise_or.at(merged, at, flags & _SKIPPED)
        is_in_doubt = np.append(self._is_in_doubt, merged == NONFINITE_GRADIENT)
        backs_off = (np.diff(steps, prepend=self._step) == 1) & (
            scales < np.append(self._scale, scales[:-1])
        )
        self._skipped += int((merged == _SKIPPED).sum() + (is_in_doubt[:-1] & backs_off).sum())
        self._is_in_doubt = is_in_doubt[-1]

    def _with_norm(self, norm: float, **figures: float) -> dict[str, float]:
        return {"grad_norm": norm, **figures} if self.sees_every_shard else figures

    def latest(self) -> dict[str, float]:
        """Of the latest step, with the skips of the whole run. Empty before the first step."""
        self._catch_up()
        figures = self._with_norm(self._norm, loss_scale=self._scale, skipped_steps=self._skipped)
        return {"step": self._step, **figures} if self._step >= 0 else {}

    def take_epoch(self) -> dict[str, float]:
        """The mean norm and the skips since the last call, and the latest scale."""
        self._catch_up()
        mean = self._norm_sum / self._norms if self._norms else math.nan
        skipped = self._skipped - self._skipped_before
        self._norm_sum, self._norms, self._skipped_before = 0.0, 0, self._skipped
        return self._with_norm(mean, loss_scale=self._scale, skipped_steps=skipped)
