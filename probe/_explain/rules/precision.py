"""The diagnosis of ops whose precision is enough to cause a harm."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from probe._explain.engine import measures
from probe._explain.evidence.damage import KINDS, Damage
from probe._explain.evidence.examination import Examination
from probe._explain.limits import HARMFUL
from probe._explain.mend import remedies
from probe._explain.mend.judging import Harmed
from probe._explain.mend.remedies import Fix, Proposal, best_of
from probe._explain.program.graph import Node
from probe._explain.program.traits import Does
from probe._explain.rules.diagnosis import Diagnosis, Seen, advice
from probe._explain.rules.root_causes import RootCause, stable_forms
from probe._explain.wording.phrase import Phrase, say
from probe._explain.wording.places import layer_of
from probe._findings.kinds import Severity
from probe._findings.parts import Harm, Remedy

_UNKNOWN = RootCause()


def accuse(
    exam: Examination,
    culprits: list[Node],
    damage: dict[Node, Damage],
    seen: Seen,
    harmed: Harmed,
    *,
    severity: Severity = "error",
    broken: Node | None = None,
    root: RootCause = _UNKNOWN,
    is_finer: bool = False,
) -> Diagnosis:
    """`broken` is the op at which the damage became inf or NaN. `root` tells what led to it."""
    done = {
        n: damage.get(n) or Damage("rounding", say("rounds", dtype=n.narrowest)) for n in culprits
    }
    main, *others = culprits = sorted(culprits, key=lambda node: KINDS.index(done[node].kind))
    kind = done[main].kind
    broken = None if broken is main else broken
    own = say(
        "does", op=main.forward if kind == "count-overflow" else main, what=done[main].account
    )
    why: list[Phrase | None] = [
        own,
        *(say("also_does", op=node, what=done[node].account) for node in others),
    ]
    why = [*root.why, *why] if kind == "overflow" else [*why, *root.why]
    why.append(say("breaks", op=broken) if broken else None)
    if kind == "overflow" and main.origin.backward:
        why.append(say("clipping_is_late"))
    elif kind == "overflow" and broken and broken.origin.backward:
        why.append(say("discarding"))
    if seen.harm is Harm.WRONG_GRADIENTS and kind == "underflow":
        seen = seen._replace(harm=Harm.SMALL_GRADIENTS)
    fix = _fix(exam, culprits, done[main], harmed, root, is_finer)
    variables = (variable.name,) if (variable := done[main].variable) else ()
    return Diagnosis(severity, kind, main, why, fix, seen, broken, root.input, variables)


def _fix(
    exam: Examination,
    culprits: list[Node],
    damage: Damage,
    harmed: Harmed,
    root: RootCause,
    is_finer: bool,
) -> Fix:
    node = culprits[0]
    if node.origin.optimizer or damage.kind == "update-lost":
        return _wide_variables(exam, node, damage, harmed)
    if any(name.kind == "update" for name in harmed):
        return advice("compute_wide")
    first: list[Proposal] = list(stable_forms(node))
    if damage.constant and not is_finer:
        first.append(remedies.OtherConstant(node, damage.constant))
    is_flushed = damage.kind == "underflow" and node.origin.backward and node.narrowest == "float16"
    if is_flushed and harmed and not any(scaler.is_measured for scaler in exam.step.scalers):
        first.append(remedies.LargerScale())
    if fix := best_of(exam, first, harmed):
        return fix
    is_count = damage.kind == "count-overflow"
    subject = say("the_mean" if is_count else "this_op")
    is_short = node.narrowest == "float16" and damage.is_of_range
    # The data may be changed. The model may not, since the wider format shows what it should give.
    others = [dataclasses.replace(each, is_exact=not root.input) for each in root.remedies]
    fix = widen(exam, culprits, harmed, subject, others, is_finer, is_short)
    deeper = say("integer_ids") if damage.kind == "integers-merged" else root.suggestion
    if is_count:
        deeper = None if fix.remedy and fix.remedy.ops else say("cast_before_mean")
    is_told = deeper is None or (fix.remedy and fix.remedy.form)
    return fix.adding(
        None if is_told else say("to_remove", advice=deeper),
        say("no_scale_helps") if is_count else None,
    )


def widen(
    exam: Examination,
    nodes: list[Node],
    harmed: Harmed,
    subject: Phrase,
    others: Sequence[Proposal] = (),
    is_finer: bool = False,
    is_short_of_range: bool = False,
) -> Fix:
    """Layers' dtypes if those are enough; then a plan, or `others`; at last a wider policy."""
    if fix := remedies.Widen(nodes, subject, is_finer).tried(exam, harmed):
        return fix
    not_enough = say("layers_not_enough", wide="float64" if is_finer else "float32")
    may_plan = bool(exam.has_plan and not exam.is_large and not is_finer)
    if may_plan and exam.has_plan:
        exam.given.progress.stage("trying a plan")
        if exam.has_plan():
            return Fix(say("plan", loss=None), Remedy()).adding(not_enough)
    if fix := best_of(exam, others, harmed):
        return fix
    if not (may_plan or is_finer) and any(map(layer_of, nodes)):
        return advice("plan", loss=None if exam.has_plan else say("your_loss")).adding(not_enough)
    policy = "float64" if is_finer else "mixed_bfloat16" if is_short_of_range else "float32"
    return advice("whole_model", policy=policy).adding(not_enough)


def _wide_variables(exam: Examination, node: Node, damage: Damage, harmed: Harmed) -> Fix:
    narrow = [variable for variable in exam.step.variables if variable.dtype == node.narrowest]
    key = "mixed_policy" if any(v.owner == "layer" for v in narrow) else "wide_variables"
    if damage.variable and not damage.variable.owner and not damage.variable.trainable:
        key, narrow = "wide_variable", [damage.variable]
    wording = say(key, dtype=node.narrowest, variable=damage.variable)
    if not narrow:
        return Fix(wording)
    fix = remedies.WideVariables(wording, narrow).tried(exam, harmed)
    return fix or advice("whole_model", policy="float32").adding(say("variables_not_enough"))


def softened_if_hidden(exam: Examination, found: list[Diagnosis]) -> list[Diagnosis]:
    """A compiler fuses ops and keeps more precision between them, so its step may be healthy."""
    step = exam.step
    if not step.is_compiled or not any(each.severity == "error" for each in found):
        return found
    whole = step.framework.run_whole(exam.replayer, [*step.losses, *step.gradient_parts])
    measured = measures.measure(step, whole) if whole else {}
    if not measured or measures.non_finite(measured):
        return found
    errors = measures.errors(measured, exam.exact)
    if any(node.does(Does.DRAWS) for node in step.nodes):  # it draws other numbers
        sizes = ((measures.norm(measured[n]), measures.norm(exam.exact[n])) for n in errors)
        is_healthy = all(true / 1.5 <= got <= true * 1.5 for got, true in sizes)
    else:
        is_healthy = max(errors.values(), default=0) <= HARMFUL
    if not (is_healthy or measures.non_finite(exam.exact)):
        return found
    return [each._replace(severity="warning").adding(say("compiler_hides")) for each in found]
