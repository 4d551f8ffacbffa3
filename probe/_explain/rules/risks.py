"""What does no harm in this step, but may in another."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import tensorflow as tf

from probe._core.formats import TARGETS
from probe._explain.examination import Examination
from probe._explain.rules.accusation import accuse
from probe._explain.search.suspects import is_constant, lost_constant
from probe._explain.trace.location import locate
from probe._explain.trace.program import HALVES, RESHAPES, Value, constant_of, downstream, source
from probe._findings.finding import Finding, diagnosis
from probe._findings.parts import Harm, Symptom

_MAX_CONSTANTS = 3
_KEEPS_A_FLOOR = {
    "AddV2",
    "Add",
    "Maximum",
    "Minimum",
    "ClipByValue",
    "Cast",
    "Identity",
    "Sum",
    "Mean",
    *RESHAPES,
}
_POLES = {"RealDiv", "Div", "Reciprocal", "Log", "Sqrt", "Rsqrt", "Pow"}
_FLOAT16_MAX = TARGETS["float16"].max


def near_overflow(exam: Examination) -> Iterator[Finding]:
    """The first layer whose output is within a factor of 2 of overflow."""
    for value, largest in exam.layer_sizes.peaks.items():
        if value.dtype == tf.float16 and _FLOAT16_MAX / 2 < largest <= _FLOAT16_MAX:
            why = f"A layer's output reaches {largest:,.0f}; float16 ends at {_FLOAT16_MAX:,.0f}."
            fix = (
                "normalise its input, use mixed_bfloat16, or let probe.plan choose float32 layers."
            )
            cause, symptom = locate(exam.step, value.node), Symptom(Harm.GROWTH)
            yield diagnosis("warning", "near-overflow", cause, why, fix, symptom=symptom)
            return


def lost_constants(exam: Examination) -> list[Finding]:
    step = exam.step
    findings: dict[str, Finding] = {}
    for node in step.program.nodes:
        if node not in step.halves or not is_constant(node) or node.outputs[0].dtype not in HALVES:
            continue
        if node.outputs[0] not in step.behind_gradients and not node.origin.optimizer:
            continue
        exact = constant_of(source(node.outputs[0]).node)
        rounded = exact.astype(node.half.as_numpy_dtype).astype(np.float32)
        damage = lost_constant(node, rounded, exact, TARGETS[node.half.name])
        if damage and (rounded.any() or _is_missed(node.outputs[0])):
            opening = "This does no harm in this step, but may in another."
            finding = accuse(exam, [node], {node: damage}, None, opening, severity="warning")
            findings.setdefault(damage.account, finding)
    return list(findings.values())[:_MAX_CONSTANTS]


def _is_missed(constant: Value) -> bool:
    """A tiny term matters only as a factor, or where it keeps an op away from a pole."""

    def passes_on(value: Value) -> bool:
        return value is constant or value.node.type in _KEEPS_A_FLOOR

    users = {value.node.type for value in constant.children}
    reached = {v.node.type for v in downstream([constant], passes_on) if not v.node.origin.backward}
    return not users <= _KEEPS_A_FLOOR or bool(reached & _POLES)
