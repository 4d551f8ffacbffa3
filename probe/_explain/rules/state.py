"""What earlier steps left behind: inf or NaN in variables, and weights that have run away."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import numpy as np

from probe._analysis.divergence import divergence_before
from probe._analysis.failure import bad_losses
from probe._explain.evidence.examination import Examination, spoiled_values
from probe._explain.limits import OVERSHOOT, OVERSHOOT_STEPS
from probe._explain.mend.judging import is_mended, shortfall
from probe._explain.mend.remedies import Fix, LowerRate, best_of
from probe._explain.mend.training import train_on
from probe._explain.program.graph import downstream, in_order
from probe._explain.program.traits import Does
from probe._explain.rules.diagnosis import Diagnosis, Seen, advice, seen_non_finite
from probe._explain.wording.phrase import Phrase, say
from probe._findings.parts import Cause, Harm, Remedy


def spoiled_variables(exam: Examination) -> Iterator[Diagnosis]:
    spoiled = [variable for variable in exam.stand_ins if variable.owner != "metric"]
    if not spoiled:
        return
    first = min(spoiled, key=lambda variable: (not variable.trainable, not variable.is_statistic))
    names = tuple(v.name for v in spoiled if v.is_statistic == first.is_statistic)
    copies = Does.MOVES | Does.CASTS
    reached = downstream([first.parameter], lambda value: value.node.does(copies))
    reader = next((node for node in in_order(reached) if not node.does(copies)), Cause())
    is_first = exam.step.is_first or (
        exam.history is not None and exam.at_step <= exam.history.steps[:1].sum()
    )
    if is_first and not exam.step.is_inference and (exam.history or not first.is_statistic):
        more = say("so_do_more", count=len(spoiled) - 1) if len(spoiled) > 1 else None
        why = [
            say(
                "spoiled_at_first",
                variable=first,
                which=spoiled_values(exam.step, first),
                more=more,
            )
        ]
        remedy = Remedy(variables=names, form="filled") if is_mended(exam, {}) else None
        fix = Fix(say("start_finite", variable=first), remedy, remedy and shortfall(exam))
    elif first.is_statistic:
        why = [say("statistics_ruined", names=names), say("only_inference"), _ruining_batch(exam)]
        fix = advice("restore_statistics").adding(say("explain_that_batch"))
    else:
        why, fix, names = (
            [say("spoiled_earlier", count=len(spoiled))],
            advice("restart"),
            (first.name,),
        )
    yield Diagnosis(
        "error", "non-finite-variable", reader, why, fix, Seen(Harm.NON_FINITE), variables=names
    )


def _ruining_batch(exam: Examination) -> Phrase:
    run = exam.history
    earlier = run.steps[bad_losses(run) & (run.steps < exam.at_step)] if run else np.zeros(0)
    key = ("ruined_earlier", "ruined_at", "ruined_likely_at")[min(len(earlier), 2)]
    return say(key, step=earlier[:1].sum())


def stale_metrics(exam: Examination) -> Iterator[Diagnosis]:
    if names := tuple(variable.name for variable in exam.stand_ins if variable.owner == "metric"):
        yield Diagnosis(
            "note", "stale-metric", Cause(variables=names), [say("stale")], advice("reset_metric")
        )


def with_ruined_statistics(exam: Examination, found: Diagnosis) -> Diagnosis:
    """A skipped step spares the weights, but the forward pass has already changed these."""
    if not exam.ruined or not exam.ruined[0].is_statistic:
        return found
    ruined = Cause(variables=tuple(v.name for v in exam.ruined if v.is_statistic))
    batch = say("batch_of", step=exam.at_step) if exam.history else say("this_batch")
    found = found.adding(say("ruins_statistics", batch=batch), say("only_inference"))
    fix = found.fix.adding(say("then_do", advice=say("restore_statistics")))
    return found._replace(fix=fix, then=say("ruins", cause=ruined))


def divergence(exam: Examination) -> Iterator[Diagnosis]:
    """Tell values that overflow because training diverges from those a wider format would hold."""
    step = exam.step
    if not step.gradients or exam.stand_ins or not (exam.is_broken or exam.settled.safe):
        return
    if exam.is_broken and not exam.breakage.is_only_size:
        return
    why = None
    if exam.history and (recorded := divergence_before(exam.history, exam.at_step)):
        why = say("quoted", text=recorded.account)
    elif exam.is_broken and not (exam.breakage.growth and exam.breakage.growth.kind == "input"):
        why = _overshoot(exam)
    if why:
        cause = (
            Cause(optimizer=step.optimizers[0]) if step.optimizers else Cause(stage="the update")
        )
        seen = seen_non_finite(exam) if exam.is_broken else Seen(Harm.NON_FINITE)
        tried = None if exam.is_broken else best_of(exam, map(LowerRate, (0.1, 0.01)), {})
        fix = (tried or advice("lower_rate")).adding(say("wider_only_delays"))
        yield Diagnosis(
            "error",
            "divergence",
            cause,
            [why, say("not_precision_at_all") if step.halves else None],
            fix,
            seen,
        )


def _overshoot(exam: Examination) -> Phrase | None:
    """Train on this one batch in float32. A sound update lowers the loss of its own batch."""
    losses = train_on(exam.replayer, [{}] * (OVERSHOOT_STEPS + 1), is_wide=True)
    pairs = list(
        itertools.takewhile(lambda two: two[1] > OVERSHOOT * two[0] > 0, itertools.pairwise(losses))
    )
    if len(pairs) < OVERSHOOT_STEPS:
        return None
    return say("overshoots", count=OVERSHOOT_STEPS, first=pairs[0][0], last=pairs[-1][1])
