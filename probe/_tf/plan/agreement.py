"""Whether a run agrees with float32, to within what rounding has to cost."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from probe._core.formats import Format
from probe._explain.engine import measures
from probe._explain.engine.measures import LOSS, Measures, Quantity
from probe._explain.limits import (
    ABOVE_NOISE,
    HARMFUL,
    NOTICEABLE,
    PLAN_LAYER_ERROR,
    PLAN_LOSS_ERROR,
)
from probe._explain.program.step import Variable
from probe._explain.wording.writer import name_of, percent
from probe._tf.plan.trial import Trial

_ALL_GRADIENTS = Quantity("gradient")
_NOISE_DRAWS = 2


class Errors(NamedTuple):
    """Relative to float32. `fault` says what is too far off, and is empty if nothing is."""

    loss: float
    gradients: float | None
    fault: str


class Reference:
    """The float32 results, and how far each moves when only the weights are jittered.

    A jitter the size of the format's rounding shows how sensitive this model is on this batch. It
    does no other harm, such as to inputs, sums or constants, so it cannot excuse any.
    """

    def __init__(self, trial: Trial, form: Format, has_loss: bool) -> None:
        self._has_loss = has_loss
        self.exact = trial.replay("running it in float32")
        self.is_finite = not measures.non_finite(self.exact)
        self._noise: dict[Quantity, float] = {}
        rng = np.random.default_rng(0)
        for _ in range(_NOISE_DRAWS * self.is_finite):
            starts = _jittered(trial.step.variables, 2.0**-form.mantissa_bits, rng)
            errors = self._errors(trial.replay("measuring ordinary rounding", starts=starts))
            self._noise = {name: max(e, self._noise.get(name, 0)) for name, e in errors.items()}

    def judge(self, found: Measures) -> Errors:
        errors = self._errors(found)
        faults = (self._fault(name, error) for name, error in errors.items())
        return Errors(errors[LOSS], errors.get(_ALL_GRADIENTS), next(filter(None, faults), ""))

    def _errors(self, found: Measures) -> dict[Quantity, float]:
        """Of the loss, of all gradients together, and of each layer's."""
        pairs = zip(found[LOSS], self.exact[LOSS], strict=True)
        errors = {LOSS: max(measures.relative_error([a], [b]) for a, b in pairs)}
        sizes, differences = {}, {}
        for name, exact in self.exact.items():
            if name != LOSS:
                got = found.get(name) or [np.zeros_like(array) for array in exact]
                sizes[name] = measures.norm(exact)
                differences[name] = measures.norm(a - b for a, b in zip(got, exact, strict=True))
        if sizes:
            total = math.hypot(*sizes.values())
            errors[_ALL_GRADIENTS] = _ratio(math.hypot(*differences.values()), total)
        return errors | {name: _ratio(differences[name], sizes[name]) for name in sizes}

    def _fault(self, name: Quantity, error: float) -> str:
        subject = {
            LOSS: "the loss is" if self._has_loss else "the outputs are",
            _ALL_GRADIENTS: "the gradients are",
        }.get(name, f"{name_of(name)} is")
        if error == math.inf:
            return f"{subject} not finite"
        noise = self._noise[name]
        # However sensitive the model is, a result that is far from float32's is not verified.
        excused = min(ABOVE_NOISE * noise, HARMFUL)
        if name == LOSS:
            allowed = max(PLAN_LOSS_ERROR, 0 if self._has_loss else excused)
        elif name == _ALL_GRADIENTS:
            allowed = max(NOTICEABLE, excused)
        else:
            # A gradient that any jitter replaces is float32's own rounding of zero.
            allowed = max(PLAN_LAYER_ERROR, excused) if noise < 0.5 else math.inf
        return f"{subject} {percent(error)} off" if error > allowed else ""


def _ratio(difference: float, size: float) -> float:
    if not math.isfinite(difference):
        return math.inf
    return difference / size if size else 0.0


def _jittered(
    variables: list[Variable], step: float, rng: np.random.Generator
) -> dict[Variable, Any]:
    # Rounding itself would do nothing to weights that were once saved in 16 bits.
    def jitter(start: Any) -> Any:
        factors = 1 + step * (2 * rng.random(start.shape, np.float32) - 1)
        return start * tf.constant(factors, tf.float32)

    return {v: jitter(v.start) for v in variables if v.start.dtype == tf.float32}
