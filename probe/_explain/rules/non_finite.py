"""Explain a loss, an output, a gradient or a variable that the step makes inf or NaN."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterator

import numpy as np
import tensorflow as tf

from probe._analysis.thresholds import DIVERGED
from probe._core.formats import TARGETS
from probe._explain.examination import Examination
from probe._explain.replay import measures
from probe._explain.rules import domains
from probe._explain.rules.accusation import DISCARDED, accuse, then_breaking
from probe._explain.rules.compiled import soften_if_xla_hides
from probe._explain.rules.remedies import UNTRIED, Fix, other_constant
from probe._explain.rules.springs import Story, tell
from probe._explain.rules.state import with_ruined_statistics
from probe._explain.search.blame import blame
from probe._explain.search.suspects import inspect, safe_constant
from probe._explain.search.taint import Taint
from probe._explain.trace.location import locate, op_name
from probe._explain.trace.program import Node, Value, source
from probe._findings.finding import Finding, diagnosis, sentences
from probe._findings.parts import Cause, Harm, Symptom
from probe._tf.replay.kernels import to_numpy

_NOT_PRECISION = "Precision is not the cause: it is so in float32 too."
_SECOND_FAULT = (
    f"look for a second fault, which explain finds once this constant is finite {UNTRIED}. "
    "A finite constant alone was tried, and is not enough."
)
_MASK_IN_FLOAT32 = 1e9


def non_finite_results(exam: Examination) -> list[Finding]:
    if exam.spoiled:
        symptom = measures.describe_non_finite(exam.step, measures.measure(exam.step, exam.native))
        is_harmful = exam.is_broken
    elif exam.ruined:
        seen = f"The gradients are finite, but the step leaves inf or NaN in {exam.ruined[0].name}."
        symptom, is_harmful = Symptom(Harm.NON_FINITE, seen), exam.ruined[0].owner != "metric"
    else:
        return []
    finding = _of_precision(exam, symptom) if exam.breakage.culprits else _in_float32(exam, symptom)
    if not is_harmful:
        return [dataclasses.replace(finding, severity="warning")]
    found = [with_ruined_statistics(exam, finding)]
    return soften_if_xla_hides(exam, found) if exam.spoiled else found


def rounding_raises(exam: Examination) -> Iterator[Finding]:
    """An op raises as written and not in float32, as when a rounded index is out of range."""
    step, replayer, raised = exam.step, exam.restarted, exam.as_written.raised
    if raised is None or not step.halves or replayer.run("replaying it in float32").raised:
        return
    damage = inspect(replayer)

    def causes_harm(nodes: Collection[Node]) -> bool:
        return replayer.run("narrowing down the cause", nodes).raised is not None

    if culprits := blame(step, damage, causes_harm):
        seen, symptom = (
            f"The step fails, though not in float32: {raised.reason}.",
            Symptom(Harm.NON_FINITE),
        )
        yield accuse(exam, culprits, damage, symptom, seen, harmed={}, broken=raised.node)


def _of_precision(exam: Examination, symptom: Symptom) -> Finding:
    culprits, damage, taint, spring = exam.breakage
    if taint is None:
        return accuse(exam, culprits, damage, symptom, harmed={})
    broken = taint.nan if taint.made.node in culprits else taint.made
    story = (
        tell(exam.step, spring)
        if exam.breakage.is_overflow
        else Story(domains.masked_row(taint), "")
    )
    return accuse(
        exam,
        culprits,
        damage,
        symptom,
        harmed={},
        broken=broken.node if broken else None,
        story=story,
    )


def _in_float32(exam: Examination, symptom: Symptom) -> Finding:
    step, taint, spring = exam.step, exam.breakage.taint, exam.breakage.spring
    if taint is None:
        return diagnosis(
            "error", "non-finite", Cause(), "", "run the step in float32.", symptom=symptom
        )
    if taint.given:
        return _given(exam, taint, source(taint.given), symptom)
    maker, turned = taint.made.node, taint.nan and taint.nan.node
    why = f"{op_name(step, maker)} is the first to give {'NaN' if turned is maker else 'inf'}"
    why += (
        f", which {op_name(step, turned)} turns into NaN."
        if turned and turned is not maker
        else "."
    )
    cause, fix = locate(step, maker), Fix("")
    if maker.type == "Const":
        story = Story(domains.masked_row(taint), "")
        size = (
            safe_constant(TARGETS["float16"], True)
            if maker.half == tf.float16
            else _MASK_IN_FLOAT32
        )
        constant = float(np.copysign(size, np.nansum(np.sign(to_numpy(taint.made.results[0])))))
        fix = other_constant(exam, maker, constant, {})
        fix = fix if fix.remedy else Fix(_SECOND_FAULT)
        cause = then_breaking(step, cause, turned) if turned and turned is not maker else cause
    elif found := domains.outside_domain(step, taint.made):
        story = found
    elif spring and spring.kind == "weights" and spring.size > DIVERGED:
        story = Story(
            f"{tell(step, spring).account} Training has diverged.",
            "lower the learning rate, or clip the gradients",
        )
    else:
        story = tell(step, spring)
        if spring and spring.kind in ("exponential", "loop"):
            cause = locate(step, spring.value.node)
    is_discarded = bool(turned and turned.origin.backward and not maker.origin.backward)
    why = sentences(
        why, story.account, DISCARDED * is_discarded, _NOT_PRECISION * bool(step.halves)
    )
    return diagnosis(
        "error",
        "non-finite",
        cause._replace(input=story.input),
        why,
        fix.text or f"{story.advice}.",
        symptom=symptom,
        remedy=fix.remedy,
        verified=fix.verified,
    )


def _given(exam: Examination, taint: Taint, given: Value, symptom: Symptom) -> Finding:
    """The step was handed the inf or NaN. A replay in float32 cannot undo what came before it."""
    step, kind = exam.step, "non-finite-input"
    cause, name = locate(step, taint.made.node), op_name(step, taint.made.node)
    if given in step.batch:
        story = domains.given_by_batch(step, taint, given, measures.LOSS not in exam.spoiled)
    elif variable := step.by_parameter.get(given):
        kind, cause = "non-finite-variable", cause._replace(variables=(variable.name,))
        account = f"{variable.name} holds inf or NaN before the step. This batch is not at fault."
        story = Story(account, "reset that variable, and find the step that spoilt it")
    elif given in step.inputs and given.dtype == tf.float16 and np.isinf(step.inputs[given]).any():
        account = (
            f"{name} is given inf by a tensor that was made before the step. That is float16, in "
            "which anything past 65,504 became inf."
        )
        kind = "constant-lost"
        story = Story(account, 'give that layer dtype="float32", or use smaller values')
    else:
        account = f"{name} is given inf or NaN by a tensor that was made before the step."
        story = Story(account, "clean that tensor")
    cause, fix = cause._replace(input=story.input), f"{story.advice}."
    return diagnosis("error", kind, cause, story.account, fix, symptom=symptom)
