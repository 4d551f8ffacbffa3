"""Labels, ids, targets and integers that lie outside what takes them."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from probe._explain.engine import measures
from probe._explain.evidence.examination import Examination
from probe._explain.limits import FLOAT32_NOISE, FLUSHED_SHARE
from probe._explain.mend.remedies import Fix, Rewrite
from probe._explain.program.changes import Change, Form
from probe._explain.program.graph import upstream
from probe._explain.program.step import Bounded
from probe._explain.program.traits import Does
from probe._explain.rules.diagnosis import Diagnosis, Seen, advice
from probe._explain.wording.phrase import Phrase, say
from probe._findings.kinds import Severity
from probe._findings.parts import Harm


def wrapped_integers(exam: Examination) -> Iterator[Diagnosis]:
    if not (wrap := exam.wraps.first):
        return
    node, dtype, seen = wrap.node, wrap.got.dtype.name, Seen(Harm.WRONG_GRADIENTS)
    ends, worst = np.iinfo(dtype), np.abs(np.where(wrap.which, wrap.exact - wrap.got, 0)).argmax()
    facts = {"op": node, "dtype": dtype, "which": wrap.which, "ends": ends}
    why = [
        say(
            "truncates"
            if wrap.is_truncated
            else "clips"
            if node.inputs[0].is_floating
            else "wraps",
            **facts,
            before=wrap.exact.flat[worst],
            after=wrap.got.flat[worst],
        )
    ]
    if wrap.is_truncated:
        severity: Severity = "warning" if wrap.got.any() else "error"
        yield Diagnosis(severity, "underflow", node, why, advice("keep_fractions"), seen)
        return
    is_counter = node.does(Does.WRITES) or any(map(exam.step.variable_in, node.inputs))
    fix = advice("wider_counter" if is_counter else "wider_integers", op=node)
    if node.does(Does.CASTS):
        clip = Change(Form.CLAMPED, node.operand, node, (ends.min, ends.max))
        remedy = Rewrite(say("clip_to_range", ends=ends), [clip])
        # To clip ids, or values that are mostly out of range, would lose them in another way.
        is_mostly_kept = wrap.which.mean() < 0.5
        tried = is_mostly_kept and remedy.tried(exam, {})
        fix = tried._replace(other_way=say("or_wider_integers")) if tried else advice("wider_cast")
    is_rare = wrap.which.mean() < FLUSHED_SHARE
    yield Diagnosis("warning" if is_rare else "error", "overflow", node, why, fix, seen)


def out_of_range(exam: Examination) -> Iterator[Diagnosis]:
    step = exam.step
    for bounded in () if exam.wraps.first else step.framework.bounded:  # a wrap would be the cause
        if (tensor := exam.as_written.get(bounded.value)) is None:
            continue
        values = exam.given.kernels.array(tensor)
        slack = FLOAT32_NOISE if bounded.role == "target" else 0
        outside = np.atleast_1d((values < bounded.low - slack) | (values > bounded.high + slack))
        if not outside.any() or (bounded.role == "target" and _is_masked(exam, bounded, values)):
            continue
        feeding, first = upstream([bounded.value]), np.argwhere(outside)[0]
        name = next(name for value, name in step.batch.items() if value in feeding)
        span = say("from_to" if bounded.high < math.inf else "from_up", bounded=bounded)
        facts = {"name": name, "value": np.atleast_1d(values)[tuple(first)], "span": span}
        why = say(
            "out_of_range",
            role=say(f"a_{bounded.role}"),
            **facts,
            position=[*map(str, first)],
            which=outside,
        )
        kind = "bad-index" if bounded.role == "id" else "bad-target"
        fix, seen = Fix(_advice(bounded, values, span)), Seen(Harm.NON_FINITE)
        yield Diagnosis(
            "error", kind, bounded.node, [why, say(f"bad_{bounded.role}")], fix, seen, input=name
        )
        return


def _is_masked(exam: Examination, bounded: Bounded, values: np.ndarray) -> bool:
    """A value such as -1 may mark a target that the loss then leaves out."""
    clipped = exam.given.kernels.tensor(
        np.clip(values, bounded.low, bounded.high), values.dtype.name
    )
    losses = (
        measures.measure(exam.step, replayer.run_wide("loss")).get(measures.LOSS, [])
        for replayer in (exam.given, exam.given.but(forced={bounded.value: clipped}))
    )
    return measures.relative_error(*losses) <= FLOAT32_NOISE


def _advice(bounded: Bounded, values: np.ndarray, span: Phrase) -> Phrase:
    if bounded.role == "target":
        is_classes = bounded.high == 1 and values.min() >= 0 and not (values % 1).any()
        return say("targets_or_sparse" if is_classes else "targets_into", span=span)
    if values.min() < 0:
        return say("replace_negative", role=bounded.role)
    return say(f"room_for_{bounded.role}s", count=int(values.max()) + 1)
