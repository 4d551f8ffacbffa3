"""Variables that are already inf or NaN hide the cause, so a replay gets stand-ins for them."""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow as tf

from probe._explain.trace.step import Step, Variable
from probe._tf.replay.kernels import to_numpy

_STAND_IN_STDDEV = 0.05


def stand_ins(step: Step) -> dict[Variable, Any]:
    rng = np.random.default_rng(0)
    starts = {}
    for variable in step.variables:
        is_known = variable.trainable or variable.owner or variable.is_statistic
        if not is_known or not variable.start.dtype.is_floating:
            continue
        array, is_variance = to_numpy(variable.start), variable.name.endswith("variance")
        may_be_mask = variable.is_statistic and "moving_" not in variable.name
        spoiled = np.isnan(array) if may_be_mask else ~np.isfinite(array)
        if spoiled.any():
            stand_in = (
                rng.normal(0, _STAND_IN_STDDEV, array.shape) if variable.trainable else is_variance
            )
            repaired = np.where(spoiled, stand_in, array).astype(array.dtype)
            starts[variable] = tf.cast(repaired, variable.start.dtype)
    return starts
