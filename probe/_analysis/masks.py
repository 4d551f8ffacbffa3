"""Telling an attention mask's large constant from values that have grown large."""

from __future__ import annotations

import dataclasses
import math

import numpy as np

from probe._analysis.spectrum import Spectrum
from probe._analysis.thresholds import LARGEST_READING, MASK_GAP_BITS, MASK_SIZE
from probe._core.formats import TARGETS
from probe._core.record import EXPONENTS
from probe._core.roles import Role, role_of

# Two masks may be added, and a score may tip either over the edge of its bin.
_MASK_BINS = 3


def without_mask(tensor: Spectrum) -> Spectrum:
    """A mask is a round number, far above all else in an activation."""
    if role_of(tensor.name) is not Role.ACTIVATION or not _is_mask_constant(tensor.peak):
        return tensor
    filled = EXPONENTS[tensor.histogram > 0]
    rest = filled[filled <= filled[-1] - _MASK_BINS]
    stands_apart = rest[-1] <= filled[-1] - MASK_GAP_BITS if len(rest) else tensor.has_zeros
    if not stands_apart:
        return tensor
    is_kept = np.isin(EXPONENTS, rest)
    return dataclasses.replace(
        tensor,
        histogram=tensor.histogram * is_kept,
        late=tensor.late * is_kept,
        peak=2.0 ** (rest[-1] + 1) if len(rest) else 0.0,
    )


def _is_mask_constant(size: float) -> bool:
    """Such as 1e9, or as much as a format holds. One such as 1e6 may as well be data."""
    if size < 0.99 * MASK_SIZE or 1.01 * TARGETS["float16"].max < size < LARGEST_READING:
        return False
    usual = (float(f"{size:.0e}"), 2.0 ** round(math.log2(size)))
    is_extreme = size > TARGETS["bfloat16"].max / 4
    return is_extreme or any(math.isclose(size, each, rel_tol=0.005) for each in usual)
