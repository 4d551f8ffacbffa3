"""A tensor's unscaled magnitudes over a whole run."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from probe._analysis import names
from probe._analysis.failure import bad_losses, find_failure, sound_steps
from probe._analysis.reading import scale_exponents, usable_scale
from probe._analysis.thresholds import BIAS_NOISE
from probe._core.roles import Role, is_scaled, role_of
from probe._storage.run_data import RunData
from probe._storage.track import Track


@dataclass(frozen=True)
class Spectrum:
    name: str
    histogram: np.ndarray
    late: np.ndarray
    """Of the last tenth of the steps, whose small gradients the early ones would hide."""
    peak: float
    has_zeros: bool


class Spectra:
    """Leaves out the steps that overflowed, and all from a failure on."""

    def __init__(self, run: RunData) -> None:
        self.run = run
        self.failure = find_failure(run)
        self.sound = sound_steps(run, self.failure)
        self.spoilt_forward = bad_losses(run)
        """At each step, whether the loss is not finite, or an activation is, but for a mask."""
        self.scale = usable_scale(run)
        self.tensors: list[Spectrum] = []
        self._unscaling = -scale_exponents(run)
        is_late = np.cumsum(self.sound) > 0.9 * self.sound.sum()
        self._rows = np.where(self.sound, is_late, -1)

    def add(self, name: str, track: Track) -> None:
        scaled = is_scaled(name)
        early, late = track.histograms(self._rows, 2, self._unscaling if scaled else None)
        peaks = track.max_abs / self.scale if scaled else track.max_abs
        peak = float(peaks.max(initial=0, where=self.sound))
        self.tensors.append(Spectrum(name, early + late, late, peak, bool(track.zeros.any())))
        if role_of(name) is Role.ACTIVATION:
            self.spoilt_forward |= (track.nans > 0) | self._overflows(track)

    def _overflows(self, activation: Track) -> np.ndarray:
        infs = activation.infs > 0
        if not infs.any() or (self.sound.any() and not infs[self.sound].any()):
            return infs
        # These are not seen to spoil gradients, so explain no skip.
        # A mask's are there from the start.
        return infs & self.sound & ~infs[np.argmax(activation.present)]


def noise_in(tensors: list[Spectrum]) -> set[str]:
    """The biases whose true gradient is zero, and which hold only rounding noise."""
    largest = max((t.peak for t in tensors if role_of(t.name) is Role.GRADIENT), default=0)
    return {t.name for t in tensors if names.is_bias(t.name) and t.peak < BIAS_NOISE * largest}
