"""Find an op that magnifies ordinary rounding, as subtracting two near-equal values does."""

from __future__ import annotations

import collections
import math
from collections.abc import Collection
from typing import Any

import numpy as np

from probe._analysis.thresholds import HARMFUL, MAGNIFIED
from probe._explain.examination import Examination
from probe._explain.replay import measures
from probe._explain.replay.measures import Measures, Quantity
from probe._explain.replay.replayer import Event, Replayer
from probe._explain.rules.remedies import UNTRIED, Fix, in_float32
from probe._explain.search.blame import find_culprits
from probe._explain.trace.location import locate, op_name
from probe._explain.trace.program import Node, Value, upstream
from probe._findings.finding import Finding, Severity, diagnosis, sentences
from probe._tf.replay.kernels import cast, to_numpy

_DIFFERENCES = {"Sub", "Add", "AddV2", "AddN", "BiasAdd", "SquaredDifference"}
_MAGNIFIERS = {"Sin", "Cos", "Tan", "Log", "Log1p", "Acos", "FloorMod", "Exp", "Pow", "Softmax"}
_MAGNIFIERS |= {"FusedBatchNormV3", "MatMul", "BatchMatMulV2", "Einsum", "Sum", *_DIFFERENCES}
_SAMPLE_SIZE = 2048
_MAX_TRIED = 4


class _Sampler:
    """An observer that keeps a sample of what each magnifying op last read and wrote."""

    def __init__(self, forward: set[Value]) -> None:
        self.samples: dict[Node, list[np.ndarray]] = {}
        self._forward = forward

    def __call__(self, event: Event) -> None:
        node = event.node
        if node.type in _MAGNIFIERS and node.outputs[0] in self._forward:
            tensors = [t for t in (event.results[0], *event.inputs) if t.dtype.is_floating]
            self.samples[node] = [_sample(to_numpy(tensor)) for tensor in tensors]


def _sample(array: np.ndarray) -> np.ndarray:
    if array.size > _SAMPLE_SIZE:
        array = array.ravel()[np.random.default_rng(0).integers(array.size, size=_SAMPLE_SIZE)]
    return np.nan_to_num(array, posinf=0, neginf=0)


def explain_cancellation(
    exam: Examination, measured: Measures, exact: Measures, harmed: dict[Quantity, float]
) -> list[Finding]:
    step, replayer = exam.step, exam.replayer
    symptom, opening = measures.describe_error(step, measured, exact, harmed)
    native, reference = _Sampler(step.behind_loss), _Sampler(step.behind_loss)
    replayer.run("looking for cancellation", step.halves, observer=native, until="gradients")
    replayer.run("looking for cancellation", observer=reference, until="gradients")
    jumps = []
    for node, samples in native.samples.items():
        pairs = zip(samples, reference.samples.get(node, []), strict=False)
        after, *inputs = [measures.relative_error([a], [b]) for a, b in pairs] or [0.0]
        if HARMFUL < after < math.inf and inputs and after > MAGNIFIED * max(inputs):
            jumps.append((node, max(inputs), after))

    for node, before, after in jumps[:_MAX_TRIED]:
        if not _harms_alone(replayer, node, exact, harmed):
            continue
        severity: Severity = "error"
        if _is_converged(replayer, node, native.samples[node], reference.samples[node]):
            severity = "note"
            opening = "The model fits its targets about as well as its format allows. " + opening
        origin = _first_rounding(replayer, node, reference.samples[node][0])
        message = sentences(
            opening,
            f"{op_name(step, node)} magnifies rounding: its inputs are "
            f"{measures.percent(before)} off, and its result {measures.percent(after)}.",
        )
        place = locate(step, node)
        if origin and origin is not node:
            message += f" The bits are first lost when {origin.type} rounds to {origin.half.name}."
            place = locate(step, origin)._replace(then=f"then {place}")
        fix = Fix("keep the values in float32 between those ops, or centre them near zero first.")
        if severity == "error":
            fix = in_float32(exam, [origin or node, node], harmed, "the first of them", "float32")
            fix = fix._replace(text=f"{fix.text} Or centre the values near zero first {UNTRIED}.")
        return [
            diagnosis(
                severity,
                "cancellation",
                place,
                message,
                fix.text,
                remedy=fix.remedy,
                verified=fix.verified,
                symptom=symptom if severity == "error" else None,
            )
        ]
    return []


def _harms_alone(replayer: Replayer, node: Node, exact: Measures, harmed: Collection[Any]) -> bool:
    """Put this op's 16-bit result into a float32 replay, and see whether the harm follows."""
    step = replayer.step
    results: collections.deque[Any] = collections.deque()

    def keep(event: Event) -> None:
        if event.node is node:
            results.append(event.results[0])

    def substitute(event: Event) -> None:
        if event.node is node and results and results[0].shape == event.results[0].shape:
            event.results[0] = cast(results.popleft(), event.results[0].dtype)

    replayer.run("testing a cancellation", step.halves, observer=keep, until="gradients")
    outcome = replayer.run("testing a cancellation", observer=substitute, until="gradients")
    errors = measures.errors(measures.measure(step, outcome), exact)
    return any(errors.get(name, 0) > HARMFUL for name in harmed)


def _is_converged(
    replayer: Replayer, node: Node, got: list[np.ndarray], exact: list[np.ndarray]
) -> bool:
    """Whether this is the loss's own residual, small because the model has learnt its targets."""
    step = replayer.step
    feeds_weights = node.outputs[0] in upstream(step.model_outputs)
    if feeds_weights:
        return False
    if node.type not in _DIFFERENCES:
        return True
    varying = [operand for operand in exact[1:] if operand.size > 1]
    if len(varying) < 2:
        return True
    rounding = max(np.sqrt(np.mean((a - b) ** 2)) for a, b in zip(got[1:], exact[1:], strict=True))
    spread = max(operand.std() for operand in varying)
    is_learned = [value in step.learned for value in node.inputs]
    return not all(is_learned) and (rounding < 0.1 * spread or min(map(np.ptp, varying)) == 0)


def _first_rounding(replayer: Replayer, node: Node, exact: np.ndarray) -> Node | None:
    step = replayer.step

    def spoils_result(nodes: Collection[Node]) -> bool:
        sampler = _Sampler({node.outputs[0]})
        replayer.run("narrowing down the cause", nodes, observer=sampler, until="gradients")
        return measures.relative_error(sampler.samples.get(node, [])[:1], [exact]) > HARMFUL

    candidates = {value.node for value in upstream(node.outputs)} & step.halves
    return next(iter(find_culprits(candidates, spoils_result)), None)
