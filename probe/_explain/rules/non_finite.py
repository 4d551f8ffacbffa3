"""Explain a loss, an output, a gradient or a variable that the step makes inf or NaN."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection, Iterator

import numpy as np

from probe._explain.engine import measures
from probe._explain.evidence.blame import blame
from probe._explain.evidence.breakage import Taint
from probe._explain.evidence.damage import inspect, safe_constant
from probe._explain.evidence.examination import Examination
from probe._explain.evidence.growth import find_reward
from probe._explain.evidence.lineage import offence_in
from probe._explain.limits import DIVERGED
from probe._explain.mend.remedies import Fix, OtherConstant, Proposal, Rewrite, Widen, best_of
from probe._explain.program.changes import Change, Form
from probe._explain.program.graph import FLOAT16, Node, Value, downstream, source
from probe._explain.program.traits import Does
from probe._explain.rules.diagnosis import Diagnosis, Seen, advice, seen_non_finite
from probe._explain.rules.precision import accuse, softened_if_hidden
from probe._explain.rules.root_causes import RootCause, of_growth, of_offence
from probe._explain.rules.state import with_ruined_statistics
from probe._explain.wording.phrase import Phrase, say
from probe._findings.parts import Cause, Harm

_MASK_IN_FLOAT32 = 1e9


def non_finite_results(exam: Examination) -> list[Diagnosis]:
    if exam.spoiled:
        seen, is_harmful = seen_non_finite(exam), exam.is_broken
    elif exam.ruined:
        seen = Seen(Harm.NON_FINITE, say("leaves_non_finite", variable=exam.ruined[0]))
        is_harmful = exam.ruined[0].owner != "metric"
    else:
        return []
    found = _of_precision(exam, seen) if exam.breakage.culprits else _in_float32(exam, seen)
    is_of_size = exam.breakage.is_overflow or exam.breakage.growth
    if is_of_size and (reward := find_reward(exam.replayer)):
        fix = found.fix.adding(say("to_remove", advice=say("bound_the_reward")))
        found = found._replace(fix=fix).adding(say("rewarded", op=reward[0], loss=reward[1]))
    if not is_harmful:
        return [found._replace(severity="warning")]
    found = with_ruined_statistics(exam, found)
    return softened_if_hidden(exam, [found]) if exam.spoiled else [found]


def raising_op(exam: Examination) -> Iterator[Diagnosis]:
    """A rounded index may be out of range, and a singular matrix may be refused."""
    replayer, raised = exam.given, exam.as_written.raised
    if raised is None:
        return
    seen = Seen(Harm.NON_FINITE, None, say("raises", reason=raised.reason))

    def harms(nodes: Collection[Node]) -> bool:
        return replayer.run("narrowing down the cause", nodes).raised is not None

    if replayer.narrow and not harms(()):
        damage = inspect(replayer)
        if culprits := blame(replayer.narrow, damage, harms):
            yield accuse(exam, culprits, damage, seen, {}, broken=raised.node)
    elif raised.event and (offence := offence_in(raised.event, None)):
        root = of_offence(exam.step, offence)
        fix = best_of(exam, root.remedies, {}) or Fix(root.suggestion)
        yield Diagnosis("error", "non-finite", raised.node, root.why, fix, seen)


def _of_precision(exam: Examination, seen: Seen) -> Diagnosis:
    culprits, damage, taint, offence, growth = exam.breakage
    broken = taint and (taint.nan if taint.made.node in culprits else taint.made)
    root = (
        of_growth(exam.step, growth)
        if exam.breakage.is_overflow
        else RootCause([_masked_row(taint)])
    )
    if offence:  # the culprit's own account tells of the birth
        root = of_offence(exam.step, offence)
        if offence.birth == "constant" or offence.born_in.node in culprits:
            root = root._replace(why=root.why[-1:])
    return accuse(
        exam, culprits, damage, seen, {}, broken=broken.node if broken else None, root=root
    )


def _in_float32(exam: Examination, seen: Seen) -> Diagnosis:
    step, (_, _, taint, offence, growth) = exam.step, exam.breakage
    if taint is None:
        return Diagnosis(
            "error", "non-finite", Cause(), [], advice("whole_model", policy="float32"), seen
        )
    if taint.given:
        return _given(exam, taint, source(taint.given), seen)
    maker, turned = taint.made.node, taint.nan.node if taint.nan else None
    first = say(
        "first_nan" if turned is maker else "first_inf_then" if turned else "first_inf",
        op=maker,
        then=turned,
    )
    broken, proposals = None, list[Proposal]()
    if maker.does(Does.HOLDS):
        root, broken = RootCause([_masked_row(taint)], advice=say("second_fault")), turned
        size = safe_constant(FLOAT16, True) if maker.narrowest == "float16" else _MASK_IN_FLOAT32
        proposals = [
            OtherConstant(maker, math.copysign(size, np.nansum(np.sign(taint.made.result()))))
        ]
    elif offence:
        root = of_offence(step, offence)
    elif maker.does(Does.AVERAGES) and not taint.made.operand().size:
        root = RootCause(
            [say("empty_mean")],
            [Rewrite(say("guard_mean"), [Change(Form.FILLED, maker.outputs[0])])],
        )
    elif growth and growth.kind == "weights" and growth.size > DIVERGED:
        root = RootCause(
            [*of_growth(step, growth).why, say("has_diverged")], advice=say("lower_or_clip")
        )
    else:
        root = of_growth(step, growth)
    at, kind = root.at or maker, "non-finite"
    is_float32s = bool(exam.spoiled and not proposals) and not measures.non_finite(exam.finer.exact)
    # Where only float32's range is short, the true result is known, and a fix must give it.
    is_of_range = is_float32s and (not offence or offence.birth == "underflow")
    is_exact = is_of_range and max(map(measures.norm, exam.finer.exact.values())) < DIVERGED
    proposals += [dataclasses.replace(r, is_exact=r.is_exact or is_exact) for r in root.remedies]
    if is_float32s and not root.advice:
        proposals.append(Widen([at, maker], say("this_op"), is_finer=True))
    if offence and offence.birth == "cancellation" and is_float32s:
        kind = "cancellation"
    is_discarded = turned and turned.origin.backward and not maker.origin.backward
    steep = say("steep", op=maker.forward) if maker.origin.backward else None
    why = [*root.why, steep, first] if offence else [first, *root.why]
    why += [
        say("discarding") if is_discarded else None,
        say("not_precision") if step.halves else None,
    ]
    fix = best_of(exam, proposals, {}) or Fix(root.suggestion or say("normalise_or_widen"))
    broken = broken or maker
    return Diagnosis(
        "error", kind, at, why, fix, seen, broken if broken is not at else None, root.input
    )


def _masked_row(taint: Taint | None) -> Phrase | None:
    """A softmax has nothing to share its total among, where a whole row is -inf."""
    event = taint and taint.nan
    if not event or not event.node.does(Does.SHARES_OUT | Does.TAKES_LOGITS | Does.SUBTRACTS):
        return None
    rows = np.argwhere(np.isneginf(np.atleast_2d(event.operand(0))).all(axis=-1))
    return say("masked_row", sample=rows[0][0]) if len(rows) else None


def _given(exam: Examination, taint: Taint, given: Value, seen: Seen) -> Diagnosis:
    """The step was handed the inf or NaN. A replay in float32 cannot undo what came before it."""
    step, node = exam.step, taint.made.node
    if variable := step.by_parameter.get(given):
        why, fix = [say("variable_holds", variable=variable)], advice("reset_variable")
        return Diagnosis(
            "error", "non-finite-variable", node, why, fix, seen, variables=(variable.name,)
        )
    values = exam.given.kernels.array(step.inputs[given]) if given in step.inputs else np.zeros(1)
    was_cast = given.dtype == "float16" and not np.isnan(values).any() and np.isinf(values).any()
    if given not in step.batch:
        key, kind = ("made_inf", "constant-lost") if was_cast else ("made_bad", "non-finite-input")
        return Diagnosis("error", kind, node, [say(key, op=node)], advice(f"{key}_advice"), seen)
    name, what = step.batch[given], "NaN" if np.isnan(values).any() else "inf"
    why = [say("batch_holds", name=name, what=what, which=~np.isfinite(values))]
    copies = downstream([given], lambda v: v not in step.learned and v.is_floating)
    is_meant = any(value.node.does(Does.TESTS_FINITE) for value in copies & step.behind_loss) or (
        measures.LOSS not in exam.spoiled
        and any(v.node.does(Does.SELECTS) for v in step.behind_loss)
    )
    remedy = Rewrite(say("clean_data"), [Change(Form.FILLED, given)])
    if was_cast:
        why.append(say("was_cast"))
    elif is_meant:
        why.append(say("masked_late", op=node, what=what))
        users = {v.node for v in copies & step.learned & step.behind_loss}
        met = [
            (v, n) for n in users for v in n.inputs if v in copies - step.learned and v.is_floating
        ]
        remedy = Rewrite(say("mask_first", name=name), [Change(Form.FILLED, *pair) for pair in met])
    tried = remedy.tried(exam, {}) if remedy.changes and not was_cast else None
    fix = tried or Fix(say("keep_data_wide") if was_cast else remedy.wording)
    return Diagnosis("error", "non-finite-input", node, why, fix, seen, input=name)
