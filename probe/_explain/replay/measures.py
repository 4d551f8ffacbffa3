"""Measure a replay's losses, gradients and updates against another's."""

from __future__ import annotations

import collections
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from probe._analysis.thresholds import FLOAT32_NOISE, HARMFUL
from probe._core.text import counted
from probe._explain.replay.replayer import Replayer, Result
from probe._explain.trace.step import Gradient, Step
from probe._findings.parts import Harm, Symptom
from probe._tf.replay.kernels import is_finite, to_numpy

_SMALLEST_KERNEL = 8


class Quantity(NamedTuple):
    kind: str  # "loss", "gradient" or "update"
    name: str = ""

    def __str__(self) -> str:
        return f"the {self.kind} of {self.name}" if self.name else f"the {self.kind}"


Measures = dict[Quantity, list[np.ndarray]]
LOSS = Quantity("loss")


def norm(arrays: Iterable[np.ndarray]) -> float:
    flat = (array.ravel() for array in arrays)
    return math.sqrt(sum(float(np.einsum("i,i", x, x, dtype=np.float64)) for x in flat))


def relative_error(arrays: list[np.ndarray], exact: list[np.ndarray]) -> float:
    """Infinite where either side is not finite; zero where the two cannot be compared."""
    if [array.shape for array in arrays] != [array.shape for array in exact]:
        return 0.0
    difference = norm(a - b for a, b in zip(arrays, exact, strict=True))
    if not math.isfinite(difference):
        return math.inf
    size = norm(exact)
    return difference / size if size else float(difference > 0)


def scored(step: Step, loss: Any) -> np.ndarray:
    """In a model's output, -inf is how a choice is ruled out, and no harm."""
    array = to_numpy(loss)
    return array if step.is_scored else np.where(np.isneginf(array), 0, array)


def dense(outcome: Result, gradient: Gradient) -> np.ndarray | None:
    values = outcome.get(gradient.values)
    if values is None:
        return None
    if gradient.indices is None:
        return to_numpy(values)
    indices, shape = outcome.get(gradient.indices), gradient.variable.start.shape
    if indices is None:
        return None
    rows = to_numpy(indices)
    in_range = (rows >= 0) & (rows < shape[0])
    total = np.zeros(shape, np.float32)
    np.add.at(total, rows[in_range], to_numpy(values)[in_range])
    return total


def measure(step: Step, outcome: Result) -> Measures:
    """The losses, and the gradients a layer at a time."""
    measures: Measures = collections.defaultdict(list)
    for loss in map(outcome.get, step.losses):
        if loss is not None:
            measures[LOSS].append(scored(step, loss))
    for gradient in step.gradients:
        if (array := dense(outcome, gradient)) is not None:
            measures[Quantity("gradient", gradient.variable.group)].append(array)
    return dict(measures)


def measure_updates(replayer: Replayer, outcome: Result, variables: Iterable[Any]) -> Measures:
    measures = {}
    for variable in variables:
        start = replayer.start_of(variable)
        change = to_numpy(outcome.state.get(variable, start)) - to_numpy(start)
        measures[Quantity("update", variable.name)] = [change]
    return measures


def non_finite(measures: Measures) -> list[Quantity]:
    return [name for name, arrays in measures.items() if not all(map(is_finite, arrays))]


def is_spoiled(step: Step, outcome: Result) -> bool:
    return bool(non_finite(measure(step, outcome)))


def errors(measures: Measures, reference: Measures) -> dict[Quantity, float]:
    shared = (name for name in reference if len(measures.get(name, ())) == len(reference[name]))
    return {
        name: (_layer_error if name.kind == "gradient" else relative_error)(
            measures[name], reference[name]
        )
        for name in shared
    }


def _layer_error(arrays: list[np.ndarray], exact: list[np.ndarray]) -> float:
    """That of a layer's gradients together, or of one of its kernels if that is worse.

    A bias is not judged alone: its true gradient may be near zero by chance, or exactly zero, as
    before a normalisation.
    """
    sizes = [norm([array]) for array in exact]
    kept = [i for i, size in enumerate(sizes) if not size < FLOAT32_NOISE * max(sizes)]
    kernels = [[i] for i in kept if exact[i].ndim > 1 and exact[i].size >= _SMALLEST_KERNEL]
    return max(
        relative_error([arrays[i] for i in part], [exact[i] for i in part])
        for part in [kept, *(kernel for kernel in kernels if kernel != kept)]
    )


def newly_non_finite(replayer: Replayer, outcome: Result) -> list[Any]:
    """The variables that a replay turned inf or NaN, trainable ones first."""
    spoiled = [
        variable
        for variable, value in outcome.state.items()
        if value.dtype.is_floating
        and not is_finite(to_numpy(value))
        and is_finite(to_numpy(replayer.start_of(variable)))
    ]
    return sorted(
        spoiled,
        key=lambda variable: (
            not variable.trainable,
            variable.owner == "metric",
            not variable.is_statistic,
        ),
    )


def describe_non_finite(step: Step, measures: Measures) -> Symptom:
    spoiled = non_finite(measures)
    if LOSS in spoiled:
        is_nan = any(np.isnan(array).any() for array in measures[LOSS])
        subject = "loss" if step.is_scored else "output"
        return Symptom(Harm.NON_FINITE, f"The {subject} is {'NaN' if is_nan else 'infinite'}.")
    more = f" (nor in {counted(len(spoiled) - 1, 'more layer')})" * (len(spoiled) > 1)
    return Symptom(Harm.NON_FINITE, f"The loss is finite, but {spoiled[0]} is not{more}.")


def describe_error(
    step: Step, measures: Measures, exact: Measures, harmed: dict[Quantity, float]
) -> tuple[Symptom, str]:
    """The harm, and what was measured of it that a history could not tell."""
    gradients = [name for name in measures if name.kind == "gradient"]
    if gradients and not any(norm(measures[name]) for name in gradients):
        return Symptom(Harm.SMALL_GRADIENTS, "Every gradient is exactly zero."), ""
    worst = max(harmed, key=lambda name: (name.kind != "loss", harmed[name]))
    size = norm(measures[worst])
    state = f"{percent(harmed[worst])} off" if size else "exactly zero, unlike in"
    others = sum(name.kind == worst.kind for name in harmed) - 1
    noun = "more layer" if worst.kind == "gradient" else "more variable"
    more = f", and it is off in {counted(others, noun)}" if others else ""
    harm = (
        Harm.SMALL_GRADIENTS if size < (1 - HARMFUL) * norm(exact[worst]) else Harm.WRONG_GRADIENTS
    )
    symptom = Symptom(Harm.LOST_UPDATES if worst.kind == "update" else harm)
    subject = "the output" if worst == LOSS and not step.is_scored else str(worst)
    return symptom, f"T{subject[1:]} is {state} a float32 replay (measured){more}."


def percent(fraction: float) -> str:
    return f"{100 * fraction:,.0f}%" if fraction >= 0.1 else f"{100 * fraction:.2g}%"
