"""How large a step's values get, and where the large ones come from."""

from __future__ import annotations

import collections
import math
import re
from collections.abc import Container, Iterable
from typing import Any, Literal, NamedTuple

import numpy as np

from probe._explain.engine.measures import LOSS, measure, peak_of
from probe._explain.engine.replayer import Event, Replayer
from probe._explain.limits import LARGE, OUTLIER, RUNAWAY, RUNAWAY_ROUNDS
from probe._explain.program.graph import FORMATS, Node, Value, in_order, source, upstream
from probe._explain.program.step import Step
from probe._explain.program.traits import Does

_NUMBERING = re.compile(r"_?\d+")


class Sizes:
    """An observer that keeps the largest finite magnitude of each value, or of those `watched`."""

    def __init__(self, watched: Container[Value] | None = None) -> None:
        self.peaks: dict[Value, float] = {}
        self.runs: list[tuple[Node, float]] = []
        self._watched = watched

    def __call__(self, event: Event) -> None:
        for value, result in zip(event.node.outputs, event.results, strict=False):
            if value.is_floating and (self._watched is None or value in self._watched):
                peak = peak_of(event.array(result))
                self.peaks[value] = max(self.peaks.get(value, 0), peak)
                self.runs.append((event.node, peak))

    def feeding(self, values: Iterable[Value]) -> list[Value]:
        """What these are copies of, through calls, loops and lists."""

        def is_passed_on(value: Value) -> bool:
            return value not in self.peaks and not (value.is_integer or value.dtype == "bool")

        return sorted(upstream(values, is_passed_on), key=lambda value: value.node.order)


class Growth(NamedTuple):
    """Where large values come from. `size` is how large they are there."""

    kind: Literal["input", "weights", "state", "exponential", "product", "pole", "loop", "depth"]
    value: Value
    size: float
    start: float = 0
    """The size in the first round, of an exponential's argument, or of a typical sample."""
    outliers: tuple[int, ...] = ()
    """The samples of an input that are far larger."""
    ops: tuple[Node, ...] = ()
    """What lets it grow: the op that enlarges it, and any that might have bounded it."""


def find_growth(step: Step, sizes: Sizes, node: Node) -> Growth | None:
    """Follow an op's largest input back, for as long as that is large enough to be the reason."""
    seen, floor, rounds = set(), LARGE, _Rounds(step, sizes)
    while True:
        own = max((sizes.peaks.get(value, 0) for value in node.outputs), default=0)
        feeding = _sizes_of(
            step, sizes, node.inputs[:1] if node.does(Does.DIVIDES) else node.inputs
        )
        if node.does(Does.EXPONENTIATES):
            return Growth("exponential", node.outputs[0], own, max(feeding.values(), default=0))
        if growth := rounds.growth_of(node):
            return growth
        feeding = {value: size for value, size in feeding.items() if value not in seen}
        value = max(feeding, key=feeding.__getitem__, default=None)
        if value is None or feeding[value] < floor:
            if node.does(Does.COMPOUNDS):
                return Growth("product", node.outputs[0], own, max(feeding.values(), default=0))
            domain = node.forward.traits.domain
            return Growth("pole", node.forward.outputs[0], own) if domain and domain.poles else None
        if value in step.batch:
            return _in_input(step, value)
        if variable := step.by_parameter.get(value):
            if variable.trainable:
                return Growth("weights", value, feeding[value])
            writers = step.writers.get(variable, [])
            ops = [w if w.does(Does.ADDS) else source(w.inputs[-1]).node for w in writers]
            return Growth("state", value, feeding[value], ops=tuple(ops)) if ops else None
        seen.add(value)
        # A product, or a sum of many terms, is at most about the square of its larger input.
        node, floor = value.node, max(LARGE, math.sqrt(feeding[value]) / 16)


def find_reward(replayer: Replayer) -> tuple[Node, float] | None:
    """Where a loss is far below zero: the op that takes it there, and the loss."""
    step, falls = replayer.step, dict[Node, None]()

    def look(event: Event) -> None:
        is_in_loss = (
            event.results and event.node.outputs[:1] and event.node.outputs[0] in step.in_loss
        )
        if is_in_loss and event.node.outputs[0].is_floating and event.result().size:
            given = [float(x.mean()) for _, x in event.operands() if x.size]
            if event.result().mean() < -LARGE < min(given, default=0):
                falls[event.node] = None

    result = replayer.but(is_finer=True).run_wide("loss", observers=[look])
    loss = sum(float(each.sum()) for each in measure(step, result).get(LOSS, []))
    totals = (node for node in in_order(step.in_loss) if node.does(Does.REDUCES))
    node = next(reversed(falls), next(totals, None))
    return (node, loss) if node and step.objectives and loss < -LARGE else None


def _in_input(step: Step, value: Value) -> Growth:
    array = step.framework.kernels.array(step.inputs[value])
    sizes = np.nan_to_num(np.abs(np.atleast_1d(array)), posinf=0)
    peaks = sizes.reshape(len(sizes), -1).max(axis=1)
    typical = float(np.median(peaks))
    outliers = np.flatnonzero((peaks > OUTLIER * typical) & (typical > 0))
    return Growth("input", value, float(peaks.max()), typical, tuple(outliers.tolist()))


def _sizes_of(step: Step, sizes: Sizes, inputs: list[Value]) -> dict[Value, float]:
    found, array = {}, step.framework.kernels.array
    for value in sizes.feeding(inputs):
        if value in sizes.peaks:
            found[value] = sizes.peaks[value]
        elif value in step.by_parameter and step.by_parameter[value].dtype in FORMATS:
            found[value] = peak_of(array(step.by_parameter[value].start))
        elif value in step.batch and value.is_floating:
            found[value] = peak_of(array(step.inputs[value]))
    if len(inputs) == 1 and (whole := source(inputs[0])) in step.batch and whole.is_integer:
        found[whole] = peak_of(array(step.inputs[whole]))  # counts or readings, not ids to look up
    return found


def role_of(step: Step, node: Node) -> tuple[Any, ...]:
    """The same for an op in each round of an unrolled loop, and in each repeated block."""
    return *_place_of(node), node.name, step.framework.line_of(node.forward)


def _place_of(node: Node) -> tuple[Any, ...]:
    return _NUMBERING.sub("", "/".join(node.origin.layers)), node.origin.backward


class _Rounds:
    """The sizes of each op's result, each time that its line runs."""

    def __init__(self, step: Step, sizes: Sizes) -> None:
        self._step = step
        self._runs = collections.defaultdict(list)
        for node, peak in sizes.runs:
            self._runs[_place_of(node)].append((node, peak))

    def growth_of(self, node: Node) -> Growth | None:
        if not (rise := self._rise(node)):
            return None
        # A gradient grows along a loop whose state does, and the state is then the cause.
        place, is_backward = _place_of(node)
        inside = (
            runs for key, runs in self._runs.items() if key[0].startswith(place) and not key[1]
        )
        forward = [run for runs in inside for run in runs] if is_backward else []
        for other, _ in sorted(forward, key=lambda run: run[1])[-1:]:
            if growth := self.growth_of(other):
                return growth
        beside = dict.fromkeys(other for other, _ in self._runs[_place_of(node)])
        ops: list[Node] = []
        for kinds in (Does.CONTRACTS | Does.CONVOLVES, Does.MULTIPLIES | Does.SQUARES, Does.ADDS):
            ops = ops or [other for other in beside if other.does(kinds) and self._rise(other)][:1]
        gates = [other for other in beside if other.does(Does.RECTIFIES) and self._rise(other)]
        is_deep = len({other.origin.layers for other in beside}) >= RUNAWAY_ROUNDS
        ops = [*(ops or [node]), *gates[:1]]
        return Growth("depth" if is_deep else "loop", ops[-1].outputs[0], *rise, ops=tuple(ops))

    def _rise(self, node: Node) -> tuple[float, float] | None:
        """The last and the first size, if it grows steadily."""
        runs = [run for run in self._runs[_place_of(node)] if run[0].name == node.name and run[1]]
        if len(runs) < RUNAWAY_ROUNDS:
            return None
        roles = {other: role_of(self._step, other) for other in {node, *dict(runs)}}
        peaks = [peak for other, peak in runs if roles[other] == roles[node]]
        records = np.unique(np.maximum.accumulate(peaks))
        rises = np.diff(np.log(records))
        is_steady = len(records) >= RUNAWAY_ROUNDS and rises.sum() - rises.max() >= math.log(
            RUNAWAY
        )
        return (float(records[-1]), float(records[0])) if is_steady else None
