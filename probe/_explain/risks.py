"""What does no harm in this step, but may in another."""

from __future__ import annotations

import numpy as np
import tensorflow as tf

from probe._core.formats import TARGETS
from probe._explain import harm
from probe._explain.blame import accuse
from probe._explain.kernels import to_numpy
from probe._explain.location import where
from probe._explain.program import HALVES, Node, constant_of, source, upstream
from probe._explain.replay import Event, Outcome
from probe._explain.step import Step
from probe._explain.suspects import is_constant, lost_constant
from probe._findings.finding import Finding

_MAX_CONSTANTS = 3
_FLOAT16_MAX = TARGETS["float16"].max


class Headroom:
    """An observer that finds the first layer whose output is within a factor of 2 of overflow."""

    def __init__(self, step: Step) -> None:
        self._step = step
        outputs = step.layer_outputs.keys() & step.learned
        self._watched = upstream(
            outputs, through=lambda v: v.node.type in ("Identity", "IdentityN")
        )
        self._first: tuple[Node, float] | None = None

    def __call__(self, event: Event) -> None:
        for value, result in zip(event.node.outputs, event.results, strict=False):
            if value.dtype == tf.float16 and value in self._watched and not self._first:
                largest = float(np.abs(to_numpy(result)).max(initial=0))
                if _FLOAT16_MAX / 2 < largest <= _FLOAT16_MAX:
                    self._first = (event.node, largest)

    def findings(self) -> list[Finding]:
        if not self._first:
            return []
        node, largest = self._first
        message = f"A layer's output reaches {largest:,.0f}; float16 ends at {_FLOAT16_MAX:,.0f}."
        fix = 'normalise its input, give the layer dtype="float32", or use mixed_bfloat16.'
        return [Finding("warning", "near-overflow", where(self._step, node), message, fix)]


def lost_constants(step: Step) -> list[Finding]:
    findings: dict[str, Finding] = {}
    for node in step.program.nodes:
        if node not in step.halves or not is_constant(node) or node.outputs[0].dtype not in HALVES:
            continue
        if node.outputs[0] not in step.behind_gradients and not node.origin.optimizer:
            continue
        exact = constant_of(source(node.outputs[0]).node)
        rounded = exact.astype(node.half.as_numpy_dtype).astype(np.float32)
        if damage := lost_constant(node, rounded, exact, TARGETS[node.half.name]):
            opening = "This does no harm in this step, but may in another."
            finding = accuse(step, [node], {node: damage}, opening, severity="warning")
            findings.setdefault(damage.account, finding)
    return list(findings.values())[:_MAX_CONSTANTS]


def zero_gradients(step: Step, reference: Outcome) -> list[Finding]:
    measures = harm.measure(step, reference)
    gradients = [arrays for name, arrays in measures.items() if name.kind == "gradient"]
    if not gradients or any(map(harm.norm, gradients)):
        return []
    message = "Every gradient is exactly zero. Precision is not the cause: it is so in float32 too."
    fix = "look for dead ReLUs, a clip or a mask that covers every value, or a loss already at 0."
    place = where(step, step.losses[0].node) if step.losses else ""
    return [Finding("warning", "zero-gradients", place, message, fix)]
