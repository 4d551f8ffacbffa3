"""A tensor's unscaled magnitudes over a whole run."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from probe._data.stats import History
from probe._diagnosis import names
from probe._diagnosis.failure import find_failure
from probe._diagnosis.reading import scale_exponents, unscaled_sum, usable_scale

if TYPE_CHECKING:
    from probe._run import Run


@dataclass(frozen=True)
class Spectrum:
    name: str
    histogram: np.ndarray
    late: np.ndarray
    """Of the last tenth of the steps, whose small gradients the early ones would hide."""
    peak: float


class Spectra:
    """Leaves out the steps that overflowed, and all from a failure on."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.failure = find_failure(run)
        self.sound = ~run._nonfinite_gradient
        if self.failure:
            self.sound[self.failure.onset :] = False
        self.scale = usable_scale(run)
        self.tensors: list[Spectrum] = []
        self._exponents = scale_exponents(run)
        self._is_late = np.cumsum(self.sound) > 0.9 * self.sound.sum()

    def add(self, name: str, history: History) -> None:
        scaled = names.is_scaled(name)
        exponents = self._exponents * scaled
        early, late = (
            unscaled_sum(history.histogram, exponents, self.sound & (self._is_late == is_late))
            for is_late in (False, True)
        )
        peaks = history.max_abs / self.scale if scaled else history.max_abs
        peak = float(peaks[self.sound].max(initial=0))
        self.tensors.append(Spectrum(name, early + late, late, peak))
