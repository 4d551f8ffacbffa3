"""A tensor's unscaled magnitudes over a whole run."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from probe._analysis.failure import find_failure, sound_steps
from probe._analysis.reading import scale_exponents, sums, usable_scale
from probe._core.roles import is_scaled
from probe._core.stats import History
from probe._storage.run_data import RunData


@dataclass(frozen=True)
class Spectrum:
    name: str
    histogram: np.ndarray
    late: np.ndarray
    """Of the last tenth of the steps, whose small gradients the early ones would hide."""
    peak: float


class Spectra:
    """Leaves out the steps that overflowed, and all from a failure on."""

    def __init__(self, run: RunData) -> None:
        self.run = run
        self.failure = find_failure(run)
        self.sound = sound_steps(run, self.failure)
        self.scale = usable_scale(run)
        self.tensors: list[Spectrum] = []
        self._exponents = scale_exponents(run)
        is_late = np.cumsum(self.sound) > 0.9 * self.sound.sum()
        self._starts = np.flatnonzero(np.diff(self.sound + 2 * is_late, prepend=-1))
        self._kept, self._late = self.sound[self._starts], (self.sound & is_late)[self._starts]

    def add(self, name: str, history: History) -> None:
        scaled = is_scaled(name)
        parts = sums(history.histogram, self._starts, self._exponents * scaled)
        whole, late = parts[self._kept].sum(axis=0), parts[self._late].sum(axis=0)
        peaks = history.max_abs / self.scale if scaled else history.max_abs
        peak = float(peaks[self.sound].max(initial=0))
        self.tensors.append(Spectrum(name, whole, late, peak))
