"""Try a remedy on the step, and widen it until the harm is gone."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping, Set
from functools import cached_property
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from probe._analysis.thresholds import HARMFUL, NOTICEABLE, PLAN_LOSS_ERROR
from probe._core.formats import TARGETS
from probe._explain.examination import Examination
from probe._explain.replay import measures
from probe._explain.replay.measures import Quantity
from probe._explain.replay.replayer import Replayer, Until
from probe._explain.search.nearness import shortfall
from probe._explain.search.sizes import Sizes
from probe._explain.search.suspects import Damage, inspect, is_constant
from probe._explain.search.widening import ops_in_float32
from probe._explain.trace.location import forward_of, locate
from probe._explain.trace.program import Node, constant_of, is_seed, source
from probe._explain.trace.step import Step
from probe._findings.parts import Remedy
from probe._tf.replay.layer_paths import LayerPaths
from probe._tf.replay.recorded import with_kept

Harmed = Mapping[Quantity, float]
"""Each quantity that is off, and by how much. It is empty where the harm is inf or NaN."""

# Each round traces the step again, which takes a millisecond an op.
_MOST_ROUNDS, _MOST_ROUNDS_IF_LARGE, _LARGE_STEP = 8, 2, 3000
_KERAS_SCALE, _GOOD_GRADIENT = 2.0**15, 2.0**8
_FLOAT16_MAX = TARGETS["float16"].max
# In the backward pass, these come of the loss scale and of a CPU's sums, whatever the remedy.
_OTHER_CAUSES = ("underflow", "accumulation")


class Tried(NamedTuple):
    """A remedy that takes the harm away. It is verified only if there is no `shortfall`."""

    remedy: Remedy
    shortfall: str


class _Trial(Examination):
    """The step with a remedy. A large step whose loss was spoiled goes only as far as the loss."""

    def __init__(self, exam: Examination, replayer: Replayer) -> None:
        is_forward = measures.LOSS in exam.spoiled and is_large(exam.step)
        self.until: Until = "loss" if is_forward else "gradients"
        super().__init__(replayer, until="loss" if is_forward else "nan or end")
        self._given = replayer

    def shortfall(self) -> str:
        """Of the whole step, however far the search went."""
        whole = Examination(self._given) if self.until == "loss" else self
        if whole.settled.safe and all(scale.is_fixed for scale in whole.scales):
            return "the gradients then overflow at the step's fixed loss scale"
        if whole.spoiled and not whole.is_broken:
            return "the loss is then not finite"
        return shortfall(whole.replayer, whole.native, whole.reference)

    @cached_property
    def damage(self) -> dict[Node, Damage]:
        return inspect(self.replayer, until="loss" if measures.LOSS in self.spoiled else self.until)


def try_float32(exam: Examination, culprits: list[Node], harmed: Harmed) -> Tried | None:
    """The layers to run in float32. Ops outside any layer count as one more, with no name."""
    layers = LayerPaths(exam.step)
    paths = dict.fromkeys(layers.with_twins(locate(exam.step, node).layer for node in culprits))
    for attempt in range(_MOST_ROUNDS_IF_LARGE if is_large(exam.step) else _MOST_ROUNDS):
        trial = _with_float32(exam, layers, set(paths))
        if trial is None:
            break
        if _is_mended(trial, harmed):
            bare = (n for n in trial.restarted.widened if not n.origin.layers and "" in paths)
            ops = sorted(node.op.name for node in bare)
            return Tried(
                Remedy(layers=tuple(filter(None, paths)), ops=tuple(ops)), trial.shortfall()
            )
        places = _next_places(trial, [] if attempt else _out_of_range(exam), paths)
        choices = ([p for p in layers.with_twins(each) if p not in paths] for each in places)
        more = next(filter(None, choices), None)
        if more is None:
            break
        paths |= dict.fromkeys(more)
    return None


def _out_of_range(exam: Examination) -> list[str]:
    """Every layer that holds a value too large for float16. As written, one hides the rest."""
    step, sizes = exam.step, Sizes()
    exam.replayer.run("measuring every op's range", observer=sizes, until="loss")
    large = {v for v, size in sizes.peaks.items() if v.dtype == tf.float16 and size > _FLOAT16_MAX}
    nodes = (n for n in step.program.nodes if large.intersection([*n.inputs, *n.outputs]))
    return [locate(step, node).layer for node in nodes if not node.origin.backward]


def _next_places(trial: _Trial, first: list[str], paths: Iterable[str]) -> Iterator[list[str]]:
    yield first
    damage = trial.damage
    if worst := next((node for node in damage if damage[node].is_severe), next(iter(damage), None)):
        yield [locate(trial.step, worst).layer]
        yield [_path(trial.step, worst)]
    yield from ([parent] for path in paths if (parent := path.rpartition("/")[0]))


def _path(step: Step, node: Node) -> str:
    return "/".join(forward_of(step, node).origin.layers)


def _with_float32(exam: Examination, layers: LayerPaths, paths: set[str]) -> _Trial | None:
    """The step is traced again with the layers' dtype changed, as the user would change it. Where
    its Python may not run, the change is followed through its graph.

    None if it then fails, as an add of float32 to float16 does.
    """
    step, progress = exam.step, exam.restarted.progress
    rest = {path for path in paths if path not in layers}
    inside: Set[Node] | None = frozenset()
    if paths - rest and step.trace.again is None:
        inside = ops_in_float32(step, paths - rest)
    elif paths - rest:
        progress.stage("tracing the step with the fix")
        with layers.in_float32(paths - rest):
            trace = step.trace.again()
        if trace.error and not step.trace.error:
            return None
        step = Step(with_kept(trace, step.trace.kept) if step.trace.kept else trace)
    if inside is None:
        return None
    outside = (n for n in step.halves if _path(step, n) in rest and not n.origin.optimizer)
    widened = frozenset([*inside, *outside])
    return _Trial(exam, Replayer(step, progress, widened=widened))


def try_float32_variables(exam: Examination, remedy: Remedy) -> Tried | None:
    """Whatever comes after the gradients then runs in float32, and is stored in it."""
    step = exam.step
    later = step.halves - {value.node for value in step.behind_gradients}
    trial = _Trial(exam, dataclasses.replace(exam.restarted, widened=later))
    return Tried(remedy, trial.shortfall()) if _is_mended(trial, {}) else None


def try_constant(exam: Examination, node: Node, constant: float, harmed: Harmed) -> Tried | None:
    """The same constant elsewhere is most often the same line, in a repeated block."""
    forced = {
        twin.outputs[0]: tf.constant(_replaced(twin, constant))
        for twin in exam.step.program.nodes
        if twin is node or (is_constant(twin) and _is_twin(twin, node))
    }
    trial = _Trial(exam, exam.restarted.changed(forced=forced))
    if not _is_mended(trial, harmed):
        return None
    # A mask or an epsilon may change its size. A gain may not: that makes another model.
    after, before = (
        measures.measure(
            exam.step, each.restarted.run("replaying it in float32", until=trial.until)
        )
        for each in (trial, exam)
    )
    changes = measures.errors(after, before)
    is_same = not any(
        (NOTICEABLE if name == measures.LOSS else HARMFUL) < change < math.inf
        for name, change in changes.items()
    )
    remedy = Remedy(ops=(node.op.name,), constant=constant)
    return Tried(remedy, trial.shortfall()) if is_same else None


def _written(node: Node) -> np.ndarray:
    return constant_of(source(node.outputs[0]).node)


def _is_twin(one: Node, other: Node) -> bool:
    is_alike = (
        one.outputs[0].dtype == other.outputs[0].dtype
        and one.outputs[0].shape == other.outputs[0].shape
    )
    return is_alike and np.array_equal(_written(one), _written(other))


def _replaced(node: Node, constant: float) -> np.ndarray:
    """Only the entries that lie beyond `constant` change: a mask's zeros stay."""
    written = _written(node)
    size, limit = np.abs(written), abs(constant)
    is_lost = size > limit if limit > 1 else (size < limit) & (size > 0)
    return np.where(is_lost, np.copysign(limit, written), written).astype(np.float32)


def try_larger_scale(exam: Examination, harmed: Harmed) -> Tried | None:
    """Scale the gradient that the backward pass starts from. The reference is scaled with it."""
    step, exact = exam.step, measures.measure(exam.step, exam.reference)
    seed = next((n for n in step.program.nodes if is_seed(n)), None)
    largest = max(
        (float(np.abs(a).max(initial=0)) for name in harmed for a in exact[name]), default=0
    )
    if (
        seed is None
        or not seed.outputs[0].shape.is_fully_defined()
        or len(step.objectives) != 1
        or not largest
    ):
        return None
    now = exam.settled.safe or max((scale.value for scale in exam.scales), default=1.0)
    best = 2.0 ** math.floor(math.log2(_GOOD_GRADIENT / largest))
    tried = None
    for factor in [*[_KERAS_SCALE / now] * (now < _KERAS_SCALE < now * best), best]:
        forced = {seed.outputs[0]: tf.fill(seed.outputs[0].shape, factor)}
        trial = _Trial(exam, exam.replayer.changed(forced=forced))
        if not trial.settled.safe and _is_mended(trial, harmed):
            tried = Tried(Remedy(loss_scale=now * factor), trial.shortfall())
            if not tried.shortfall:
                break
    return tried


def is_large(step: Step) -> bool:
    return len(step.program.nodes) > _LARGE_STEP


def _is_mended(trial: _Trial, harmed: Harmed) -> bool:
    is_ruined = any(variable.owner != "metric" for variable in trial.ruined)
    if trial.is_broken or is_ruined or trial.as_written.raised:
        return False
    step = trial.step
    exact = trial.replayer.run("replaying it in float32", until=trial.until)
    errors = measures.errors(measures.measure(step, trial.native), measures.measure(step, exact))
    if any(errors.get(name, 0) > min(HARMFUL, error / 2) for name, error in harmed.items()):
        return False
    # Finite is not enough: past a mended mask, a norm that overflows gives zeros.
    is_off = (
        errors.get(measures.LOSS, 0) > PLAN_LOSS_ERROR or max(errors.values(), default=0) > HARMFUL
    )
    return not is_off or not any(
        damage.is_severe and not (node.origin.backward and damage.kind in _OTHER_CAUSES)
        for node, damage in trial.damage.items()
    )
