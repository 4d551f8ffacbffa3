"""The scaler's arguments."""

from __future__ import annotations

import math
from typing import Any

from probe._core.formats import checked_scale
from probe._scaler import rule

INITIAL_SCALE = 16.0
"""Only the first step uses it, and is skipped if a gradient is 4,096 or more."""
GROWTH_STEPS = 2000
"""As Keras's."""


def checked_options(initial_scale: Any, growth_steps: Any) -> tuple[float, int]:
    scale = (
        INITIAL_SCALE if initial_scale is None else checked_scale(initial_scale, "initial_scale")
    )
    lowest, highest = rule.bounds(is_narrow=False)
    if not lowest <= math.log2(scale) <= highest:
        raise ValueError(f"initial_scale must be from 2**{lowest} to 2**{highest}, not {scale:g}")
    return scale, GROWTH_STEPS if growth_steps is None else int(growth_steps)
