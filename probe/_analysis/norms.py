"""Figures made of norms. Each has an entry for every step, and is NaN where it is not known."""

from __future__ import annotations

import numpy as np

from probe._analysis.reading import usable_scale
from probe._core.roles import Role, path_of, role_of
from probe._core.stats import Measures
from probe._storage.run_data import RunData


class GradientNorm:
    """The L2 norm of all of a step's gradients, summed over the replicas and unscaled.

    It is gathered one tensor at a time.
    """

    def __init__(self, run: RunData) -> None:
        self._run, self._summing_factor = run, run.summing_factor()
        self._scaled = np.zeros(len(run.steps))
        self._is_known = np.zeros(len(run.steps), bool)
        self._names: list[str] = []
        self._largest, self._leader = np.zeros(len(run.steps)), np.zeros(len(run.steps), int)

    def add(self, name: str, history: Measures) -> None:
        if role_of(name) is Role.GRADIENT:
            self._scaled = np.hypot(self._scaled, history.norm)
            self._is_known |= history.present
            self._leader[history.norm > self._largest] = len(self._names)
            np.fmax(self._largest, history.norm, out=self._largest)
            self._names.append(name)

    def largest_at(self, index: int) -> str:
        """The gradient that adds most to it."""
        return self._names[self._leader[index]]

    @property
    def values(self) -> np.ndarray:
        """NaN where a gradient held inf or NaN: the rest of it has no meaningful norm."""
        is_sound = self._is_known & ~self._run.nonfinite_gradient
        scaled = self._scaled * self._summing_factor
        return np.where(is_sound, scaled / usable_scale(self._run), np.nan)


def update_ratio(update: Measures, weight: Measures) -> np.ndarray:
    """The norm of a variable's change, over that of the variable."""
    is_known = update.present & weight.present & (weight.norm > 0)
    return np.divide(update.norm, weight.norm, out=np.full(len(is_known), np.nan), where=is_known)


def update_ratios(run: RunData, name: str, history: Measures) -> np.ndarray:
    """`update_ratio` of the tensor `name`, whose weight it reads; NaN if it is no update."""
    weight = Role.WEIGHT.named(path_of(name))
    if role_of(name) is Role.UPDATE and weight in run:
        return update_ratio(history, run.track(weight))
    return np.full(len(run.steps), np.nan)
