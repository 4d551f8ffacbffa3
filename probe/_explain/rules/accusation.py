"""Word the finding about ops whose precision is enough to cause a harm."""

from __future__ import annotations

from probe._explain.examination import Examination
from probe._explain.rules.remedies import fix_for
from probe._explain.rules.springs import Story
from probe._explain.rules.trials import Harmed
from probe._explain.search.suspects import KINDS, Damage
from probe._explain.trace.location import locate, op_name
from probe._explain.trace.program import Node
from probe._explain.trace.step import Step
from probe._findings.finding import Finding, Severity, diagnosis, sentences
from probe._findings.parts import Cause, Harm, Symptom

DISCARDED = "Discarding the result, as tf.where does, is not enough: its gradient is then 0 * inf."
_ADVICE = {
    "count-overflow": "cast to float32 before the mean",
    "integers-merged": "keep ids, positions and counts in an integer dtype",
}


def accuse(
    exam: Examination,
    culprits: list[Node],
    damage: dict[Node, Damage],
    symptom: Symptom | None,
    measured: str = "",
    *,
    harmed: Harmed | None = None,
    severity: Severity = "error",
    broken: Node | None = None,
    story: Story | None = None,
) -> Finding:
    """`broken` is the op at which the damage became inf or NaN. `story` tells what led to it."""
    step = exam.step
    done = {
        node: damage.get(node, Damage("rounding", f"rounds its result to {node.half.name}"))
        for node in culprits
    }
    main, *others = sorted(culprits, key=lambda node: KINDS.index(done[node].kind))
    kind, story = done[main].kind, story or Story()
    subject = "Mean" if kind == "count-overflow" else op_name(step, main)
    why = [measured, story.account, f"{subject} {done[main].account}."]
    why += [f"Also, {op_name(step, node)} {done[node].account}." for node in others]
    cause = locate(step, main, done[main].variable)._replace(input=story.input)
    if broken and broken is not main:
        why.append(f"That breaks {op_name(step, broken)}.")
        cause = then_breaking(step, cause, broken)
    if symptom and symptom.harm is Harm.WRONG_GRADIENTS and kind == "underflow":
        symptom = symptom._replace(harm=Harm.SMALL_GRADIENTS)
    advice = _ADVICE.get(kind, story.advice if story.account else "")
    if constant := done[main].constant:
        advice = f"use a constant that {main.half.name} can hold, such as {constant:g}" * (
            harmed is None
        )
    fix = fix_for(exam, [main, *others], done[main], harmed, advice)
    if kind == "count-overflow":
        fix = fix._replace(text=f"{fix.text} Loss scaling cannot help.")
    elif kind == "overflow" and main.origin.backward:
        why.append("Clipping the gradients comes too late for it.")
    elif kind == "overflow" and broken and broken.origin.backward:
        why.append(DISCARDED)
    return diagnosis(
        severity,
        kind,
        cause,
        sentences(*why),
        fix.text,
        symptom=symptom,
        remedy=fix.remedy,
        verified=fix.verified,
    )


def then_breaking(step: Step, cause: Cause, broken: Node) -> Cause:
    at = locate(step, broken)
    then = Cause(
        op=at.op, layer=at.layer * (at.layer != cause.layer), line=at.line * (at.line != cause.line)
    )
    return cause._replace(then=f"breaks {then}")
