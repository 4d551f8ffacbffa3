"""Try a remedy on the step, and widen it until the harm is gone."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np
import tensorflow as tf

from probe._analysis.thresholds import HARMFUL
from probe._explain.examination import Examination
from probe._explain.replay import measures
from probe._explain.replay.measures import Quantity
from probe._explain.replay.replayer import Replayer
from probe._explain.search.suspects import inspect, is_constant
from probe._explain.trace.location import forward_of, locate
from probe._explain.trace.program import Node, constant_of, is_seed, source
from probe._explain.trace.step import Step
from probe._findings.parts import Remedy
from probe._tf.private.keras_parts import in_float32

Harmed = Mapping[Quantity, float]
"""Each quantity that is off, and by how much. It is empty where the harm is inf or NaN."""

# Each round traces the step again, which takes a millisecond an op.
_MOST_ROUNDS, _MOST_ROUNDS_IF_LARGE, _LARGE_STEP = 8, 2, 3000
_KERAS_SCALE, _GOOD_GRADIENT = 2.0**15, 2.0**8


def try_float32(exam: Examination, culprits: list[Node], harmed: Harmed) -> Remedy | None:
    """The layers to run in float32. Ops outside any layer count as one more, with no name."""
    paths = dict.fromkeys(locate(exam.step, node).layer for node in culprits)
    for _ in range(_MOST_ROUNDS_IF_LARGE if _is_large(exam.step) else _MOST_ROUNDS):
        trial = _with_float32(exam, set(paths))
        if trial is None:
            break
        if _is_mended(trial, harmed):
            ops = sorted(node.op.name for node in trial.restarted.widened if not node.origin.layers)
            return Remedy(layers=tuple(filter(None, paths)), ops=tuple(ops))
        damage = inspect(
            trial.replayer, until="loss" if measures.LOSS in trial.spoiled else "gradients"
        )
        worst = next((node for node in damage if damage[node].is_severe), next(iter(damage), None))
        # An RNN casts the state of its cell, so the layer around may be the one to change.
        places = [locate(trial.step, worst).layer, _path(trial.step, worst)] if worst else []
        places += [parent for path in paths if (parent := path.rpartition("/")[0])]
        more = next((path for path in places if path not in paths), None)
        if more is None:
            break
        paths[more] = None
    return None


def _path(step: Step, node: Node) -> str:
    return "/".join(forward_of(step, node).origin.layers)


def _with_float32(exam: Examination, paths: set[str]) -> Examination | None:
    """The step is traced again with the layers' dtype changed, as the user would change it.

    None if it then fails, as an add of float32 to float16 does.
    """
    step, progress = exam.step, exam.restarted.progress
    calls = {"/".join(call.path): call.layer for call in step.trace.notes.layer_calls}
    if layers := [calls[path] for path in paths if path in calls]:
        progress.stage("tracing the step with the fix")
        with in_float32(layers):
            trace = step.trace.again()
        if trace.error and not step.trace.error:
            return None
        step = Step(trace)
    rest = paths - calls.keys()
    widened = frozenset(n for n in step.halves if _path(step, n) in rest and not n.origin.optimizer)
    return _trial(exam, Replayer(step, progress, widened=widened))


def try_constant(exam: Examination, node: Node, constant: float, harmed: Harmed) -> Remedy | None:
    """The same constant elsewhere is most often the same line, in a repeated block."""
    forced = {
        twin.outputs[0]: tf.constant(_replaced(twin, constant))
        for twin in exam.step.program.nodes
        if twin is node or (is_constant(twin) and _is_twin(twin, node))
    }
    is_mended = _is_mended(_trial(exam, exam.restarted.changed(forced=forced)), harmed)
    return Remedy(ops=(node.op.name,), constant=constant) if is_mended else None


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


def try_larger_scale(exam: Examination, harmed: Harmed) -> Remedy | None:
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
    for factor in [*[_KERAS_SCALE / now] * (now < _KERAS_SCALE < now * best), best]:
        forced = {seed.outputs[0]: tf.fill(seed.outputs[0].shape, factor)}
        trial = Examination(exam.replayer.changed(forced=forced))
        if not trial.settled.safe and _is_mended(trial, harmed):
            return Remedy(loss_scale=now * factor)
    return None


def _is_large(step: Step) -> bool:
    return len(step.program.nodes) > _LARGE_STEP


def _trial(exam: Examination, replayer: Replayer) -> Examination:
    """In a large step, a fix for the loss is tried only as far as the loss."""
    is_forward = measures.LOSS in exam.spoiled and _is_large(exam.step)
    return Examination(replayer, until="loss" if is_forward else "nan or end")


def _is_mended(trial: Examination, harmed: Harmed) -> bool:
    is_ruined = any(variable.owner != "metric" for variable in trial.ruined)
    if trial.is_broken or is_ruined or trial.as_written.raised:
        return False
    if not harmed:
        return True
    step = trial.step
    errors = measures.errors(
        measures.measure(step, trial.native), measures.measure(step, trial.reference)
    )
    return all(errors.get(name, 0) <= min(HARMFUL, error / 2) for name, error in harmed.items())
