"""What a cast is predicted to do to values of which only the exponents are known."""

from __future__ import annotations

import math

import numpy as np

from probe._core.formats import Format
from probe._core.record import EXPONENTS
from probe._core.zones import Zones

# Of values spread evenly in log over [1, 2).
_MEAN_SQUARE = 1.5 / math.log(2)
ENERGY = _MEAN_SQUARE * 4.0**EXPONENTS
"""The mean square of a value in each bin."""


def range_error(histograms: np.ndarray, target: Format, bits: np.ndarray) -> np.ndarray:
    """The relative error in the norm that the bottom of the range adds, at each scale 2**bits.

    A flushed value is lost whole, and a subnormal is rounded to a multiple of the smallest. The
    result has a row for each histogram and a column for each scale.
    """
    zones, exponents = Zones.of(target), EXPONENTS[:, None] + bits
    rounding = np.minimum((target.min_subnormal / 2.0**bits) ** 2 / 12, ENERGY[:, None])
    lost = np.where(exponents < zones.subnormal, ENERGY[:, None], rounding)
    energy = histograms @ ENERGY
    lost = histograms @ np.where(exponents < zones.normal, lost, 0)
    return np.sqrt(lost / np.where(energy > 0, energy, 1)[..., None])


def highest_bits(peak: float, target: Format) -> int:
    """The largest n for which peak * 2**n is finite in the target."""
    return math.floor(math.log2(target.max) - math.log2(peak))
