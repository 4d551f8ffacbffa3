"""Which tensors keep the safe range of loss scales from being wider."""

from __future__ import annotations

import math

import numpy as np

from probe._analysis.cast import highest_bits, range_error
from probe._analysis.spectrum import Spectrum, noise_in
from probe._analysis.thresholds import TOLERATED_ERROR
from probe._core.formats import TARGETS, Format
from probe._core.record import EXPONENTS
from probe._core.roles import is_scaled
from probe._core.zones import Zones
from probe._report.model.report import Report

_BITS = np.arange(-128, 256)


def scale_limits(report: Report) -> dict[str, tuple[int, int]]:
    """For each gradient that is judged, the lowest and highest n for which 2**n suits it.

    A scale suits them all exactly when the advice calls it safe.
    """
    target, advice, noise = (
        TARGETS[report.run.target],
        report.advice,
        noise_in(report.spectra.tensors),
    )
    judged = [
        t for t in report.spectra.tensors if is_scaled(t.name) and t.peak and t.name not in noise
    ]
    if not judged or not advice.scales:
        return {}
    overflowed_at = {row.name: row.overflowed_at for row in report.tensors}
    lows = np.array([_lowest(tensor, target) for tensor in judged])
    highs = np.array([_highest(t, target, overflowed_at[t.name]) for t in judged])
    if advice.lowest and advice.highest:
        lowest, highest = round(math.log2(advice.lowest)), round(math.log2(advice.highest))
        # The advice also weighs all tensors together. Those nearest each end answer for it.
        lows = np.where(lows >= min(lows.max(), lowest), lowest, lows)
        highs = np.where(highs <= max(highs.min(), highest), highest, highs)
    return {t.name: (int(low), int(high)) for t, low, high in zip(judged, lows, highs, strict=True)}


def _lowest(tensor: Spectrum, target: Format) -> int:
    errors = range_error(np.array([tensor.histogram, tensor.late]), target, _BITS).max(axis=0)
    below = np.append(0, tensor.histogram.cumsum()) / tensor.histogram.sum()
    flushed = below[np.searchsorted(EXPONENTS, Zones.of(target).subnormal - _BITS)]
    return int(_BITS[np.maximum(errors, flushed) > TOLERATED_ERROR].max(initial=_BITS[0])) + 1


def _highest(tensor: Spectrum, target: Format, overflowed_at: float) -> int:
    seen = math.ceil(math.log2(overflowed_at)) - 1 if overflowed_at < math.inf else _BITS[-1]
    return min(highest_bits(tensor.peak, target), seen)
