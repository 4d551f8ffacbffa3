"""What does no harm in this step, but may in another."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from probe._explain.evidence.damage import is_constant, lost_constant
from probe._explain.evidence.examination import Examination
from probe._explain.program.graph import FLOAT16, FORMATS, HALVES, Value, constant_in, downstream
from probe._explain.program.traits import Does
from probe._explain.rules.diagnosis import Diagnosis, Seen, advice
from probe._explain.wording.phrase import say
from probe._findings.parts import Harm

_MOST_CONSTANTS = 3
_KEEPS_A_FLOOR = Does.ADDS | Does.CLAMPS | Does.CASTS | Does.COPIES | Does.REDUCES | Does.RESHAPES


def near_overflow(exam: Examination) -> Iterator[Diagnosis]:
    """The first layer whose output is within a factor of 2 of overflow."""
    for value, size in exam.layer_sizes.peaks.items():
        if value.dtype == "float16" and FLOAT16.max / 2 < size <= FLOAT16.max:
            why, fix = [say("near_overflow", size=size, form=FLOAT16)], advice("make_room")
            yield Diagnosis("warning", "near-overflow", value.node, why, fix, Seen(Harm.GROWTH))
            return


def lost_constants(exam: Examination) -> list[Diagnosis]:
    step, found = exam.step, dict[float, Diagnosis]()
    for node in filter(is_constant, step.nodes):
        value = node.outputs[0]
        if value.dtype not in HALVES or not (
            value in step.behind_gradients or node.origin.optimizer
        ):
            continue
        exact = np.asarray(constant_in(value), np.float32)
        rounded = exact.astype(value.dtype).astype(np.float32)
        damage = lost_constant(node, rounded, exact, FORMATS[value.dtype])
        if damage and (rounded.any() or _is_missed(value)):
            why = [say("no_harm_yet"), say("does", op=node, what=damage.account)]
            key = (
                "wide_variables"
                if node.origin.optimizer
                else "other_constant"
                if damage.constant
                else "compute_wide"
            )
            fix = advice(key, dtype=value.dtype, constant=damage.constant)
            found.setdefault(
                damage.account.facts["before"], Diagnosis("warning", damage.kind, node, why, fix)
            )
    return list(found.values())[:_MOST_CONSTANTS]


def _is_missed(constant: Value) -> bool:
    """A tiny term matters only as a factor, or where it keeps an op away from a pole."""
    reached = downstream([constant], lambda v: v is constant or v.node.does(_KEEPS_A_FLOOR))
    guards = any(v.node.traits.domain and not v.node.origin.backward for v in reached)
    return guards or not all(user.node.does(_KEEPS_A_FLOOR) for user in constant.children)
