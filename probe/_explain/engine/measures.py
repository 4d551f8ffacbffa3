"""Measure a replay's losses, gradients and updates against another's."""

from __future__ import annotations

import collections
import math
from collections.abc import Iterable
from typing import Literal, NamedTuple

import numpy as np

from probe._explain.engine.replayer import Replayer, Result
from probe._explain.limits import FLOAT32_NOISE
from probe._explain.program.graph import FORMATS, Tensor
from probe._explain.program.step import Gradient, Step, Variable

_SMALLEST_KERNEL = 8


class Quantity(NamedTuple):
    kind: Literal["loss", "gradient", "update"]
    name: str = ""


Measures = dict[Quantity, list[np.ndarray]]
LOSS = Quantity("loss")


def is_finite(array: np.ndarray) -> bool:
    return bool(np.isfinite(array).all())


def peak_of(array: np.ndarray) -> float:
    """The largest finite magnitude."""
    sizes = np.abs(array)
    peak = float(sizes.max(initial=0))
    return peak if np.isfinite(peak) else float(sizes.max(initial=0, where=np.isfinite(sizes)))


def share(part: np.ndarray, whole: np.ndarray) -> float:
    return int(np.count_nonzero(part)) / max(int(np.count_nonzero(whole)), 1)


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


def scored(step: Step, loss: Tensor) -> np.ndarray:
    """In a model's output, -inf is how a choice is ruled out, and no harm."""
    array = step.framework.kernels.array(loss)
    return array if step.is_scored else np.where(np.isneginf(array), 0, array)


def dense(step: Step, outcome: Result, gradient: Gradient) -> np.ndarray | None:
    array = step.framework.kernels.array
    if gradient in outcome.gradients:
        return array(outcome.gradients[gradient])
    tensors = [outcome.get(value) for value in gradient.parts]
    if not tensors or any(tensor is None for tensor in tensors):
        return None
    if gradient.indices is None:
        return array(tensors[0])
    (values, rows), shape = map(array, tensors), tuple(gradient.variable.start.shape)
    in_range = (rows >= 0) & (rows < shape[0])
    total = np.zeros(shape, values.dtype)
    np.add.at(total, rows[in_range], values[in_range])
    return total


def measure(step: Step, outcome: Result) -> Measures:
    """The losses, and the gradients a layer at a time."""
    measures: Measures = collections.defaultdict(list)
    for loss in map(outcome.get, step.losses):
        if loss is not None:
            measures[LOSS].append(scored(step, loss))
    for gradient in step.gradients:
        if (array := dense(step, outcome, gradient)) is not None:
            measures[Quantity("gradient", gradient.variable.group)].append(array)
    return dict(measures)


def gradient_norms(measures: Measures) -> dict[Quantity, float]:
    return {name: norm(arrays) for name, arrays in measures.items() if name.kind == "gradient"}


def measure_updates(replayer: Replayer, outcome: Result, variables: Iterable[Variable]) -> Measures:
    array, starts = replayer.kernels.array, {v: replayer.start_of(v) for v in variables}
    return {
        Quantity("update", variable.name): [
            array(outcome.state.get(variable, start)) - array(start)
        ]
        for variable, start in starts.items()
    }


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


def without_true_zeros(harmed: dict[Quantity, float], exact: Measures) -> dict[Quantity, float]:
    """Where the true gradient is zero, any replay gives only noise."""
    sizes = gradient_norms(exact)
    floor = FLOAT32_NOISE * max(sizes.values(), default=0)
    return {name: error for name, error in harmed.items() if sizes.get(name, math.inf) > floor}


def newly_non_finite(replayer: Replayer, outcome: Result) -> list[Variable]:
    """The variables that a replay turned inf or NaN, trainable ones first."""
    array = replayer.kernels.array
    spoiled = [
        variable
        for variable, value in outcome.state.items()
        if variable.dtype in FORMATS
        and not is_finite(array(value))
        and is_finite(array(replayer.start_of(variable)))
    ]
    return sorted(spoiled, key=lambda v: (not v.trainable, v.owner == "metric", not v.is_statistic))
