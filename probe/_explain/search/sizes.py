"""How large a step's values get, and where the large ones come from."""

from __future__ import annotations

import collections
import math
from collections.abc import Container
from typing import Any, Literal, NamedTuple

import numpy as np

from probe._analysis.thresholds import CLIMB_STEPS, LARGE, OUTLIER, RUNAWAY
from probe._explain.replay.replayer import Event
from probe._explain.trace.location import forward_of, source_line
from probe._explain.trace.program import Node, Value, source, upstream
from probe._explain.trace.step import Step
from probe._tf.replay.kernels import to_numpy

_EXPONENTIALS = {"Exp", "Expm1", "Sinh", "Cosh"}
_QUOTIENTS = {"RealDiv", "Div", "DivNoNan"}


def peak_of(tensor: Any) -> float:
    """The largest finite magnitude."""
    sizes = np.abs(to_numpy(tensor))
    peak = float(sizes.max(initial=0))
    return peak if np.isfinite(peak) else float(sizes.max(initial=0, where=np.isfinite(sizes)))


class Sizes:
    """An observer that keeps the largest finite magnitude of each value, or of those `watched`."""

    def __init__(self, watched: Container[Value] | None = None) -> None:
        self.peaks: dict[Value, float] = {}
        self.log: dict[tuple[Any, ...], list[tuple[Node, float]]] = collections.defaultdict(list)
        """For each type of op in each layer and direction, its runs in order."""
        self._watched = watched

    def __call__(self, event: Event) -> None:
        for value, result in zip(event.node.outputs, event.results, strict=False):
            if value.dtype.is_floating and (self._watched is None or value in self._watched):
                peak = peak_of(result)
                self.peaks[value] = max(self.peaks.get(value, 0), peak)
                self.log[_role(event.node)].append((event.node, peak))


def _role(node: Node) -> tuple[Any, ...]:
    return node.type, node.origin.layers, node.origin.backward


class Spring(NamedTuple):
    """Where large values come from. `size` is how large they are there."""

    kind: Literal["input", "weights", "exponential", "loop"]
    value: Value
    size: float
    start: float = 0
    """The size in a loop's first round, of an exponential's argument, or of a typical sample."""
    outliers: tuple[int, ...] = ()
    """The samples of an input that are far larger."""


def find_spring(step: Step, sizes: Sizes, node: Node) -> Spring | None:
    """Follow an op's largest input back, for as long as that is large enough to be the reason."""
    seen, floor = set(), LARGE
    while True:
        own = max((sizes.peaks.get(value, 0) for value in node.outputs), default=0)
        feeding = _feeding(step, sizes, node.inputs[:1] if node.type in _QUOTIENTS else node.inputs)
        if node.type in _EXPONENTIALS:
            return Spring("exponential", node.outputs[0], own, max(feeding.values(), default=0))
        if growth := _growth_in_rounds(step, sizes, node):
            return Spring("loop", node.outputs[0], growth[1], growth[0])
        feeding = {value: size for value, size in feeding.items() if value not in seen}
        value = max(feeding, key=feeding.__getitem__, default=None)
        if value is None or feeding[value] < floor:
            return None
        if value in step.batch:
            return _in_input(step, value)
        if variable := step.by_parameter.get(value):
            return Spring("weights", value, feeding[value]) if variable.trainable else None
        seen.add(value)
        # A product, or a sum of many terms, is at most about the square of its larger input.
        node, floor = value.node, max(LARGE, math.sqrt(feeding[value]) / 16)


def _in_input(step: Step, value: Value) -> Spring:
    sizes = np.nan_to_num(np.abs(np.atleast_1d(to_numpy(step.inputs[value]))), posinf=0)
    peaks = sizes.reshape(len(sizes), -1).max(axis=1)
    typical = float(np.median(peaks))
    is_far = (peaks > OUTLIER * typical) & (typical > 0)
    return Spring(
        "input", value, float(peaks.max()), typical, tuple(np.flatnonzero(is_far).tolist())
    )


def _feeding(step: Step, sizes: Sizes, inputs: list[Value]) -> dict[Value, float]:
    """The measured values that these are copies of, through calls, loops and lists."""

    def is_passed_on(value: Value) -> bool:
        return value not in sizes.peaks and not (value.dtype.is_integer or value.dtype.is_bool)

    found = {}
    for value in sorted(upstream(inputs, is_passed_on), key=lambda value: value.node.order):
        if value in sizes.peaks:
            found[value] = sizes.peaks[value]
        elif value in step.by_parameter and step.by_parameter[value].start.dtype.is_floating:
            found[value] = peak_of(step.by_parameter[value].start)
        elif value in step.batch and value.dtype.is_floating:
            found[value] = peak_of(step.inputs[value])
    if len(inputs) == 1 and (whole := source(inputs[0])) in step.batch and whole.dtype.is_integer:
        found[whole] = peak_of(step.inputs[whole])  # counts or readings, not ids to look up
    return found


def _growth_in_rounds(step: Step, sizes: Sizes, node: Node) -> tuple[float, float] | None:
    """The first and last size, if the op's result grows each time that its line runs."""
    runs = sizes.log.get(_role(node), [])
    if len(runs) < CLIMB_STEPS:
        return None
    lines = {other: source_line(forward_of(step, other).op) for other in {node, *dict(runs)}}
    peaks = [peak for other, peak in runs if lines[other] == lines[node] and peak > 0]
    records = np.unique(np.maximum.accumulate(peaks))
    if len(records) < CLIMB_STEPS // 2:
        return None
    rises = np.diff(np.log(records))
    is_steady = rises.sum() - rises.max() >= math.log(RUNAWAY)
    return (float(records[0]), float(records[-1])) if is_steady else None
