"""Where a replay is not the whole truth: what it could not run, and harm that it does not show."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from probe._analysis.failure import bad_losses
from probe._explain.engine import measures
from probe._explain.engine.framework import Precision
from probe._explain.engine.replayer import Event
from probe._explain.evidence.examination import Examination
from probe._explain.limits import REDRAWS
from probe._explain.program.graph import Tensor, Value
from probe._explain.program.traits import Does
from probe._explain.rules.diagnosis import Diagnosis, Seen, advice
from probe._explain.rules.non_finite import non_finite_results
from probe._explain.rules.root_causes import stable_forms
from probe._explain.wording.phrase import Phrase, say
from probe._findings.parts import Cause, Harm


def obstacles(exam: Examination) -> list[Diagnosis]:
    step, native = exam.step, exam.as_written
    parts = {
        "forward_pass": any(native.get(loss) is not None for loss in step.losses),
        "gradients": any(native.get(g.values) is not None for g in step.gradients),
        "update": any(variable.trainable for variable in (*native.state, *native.forgotten)),
    }
    done = [say(f"the_{name}") for name, is_checked in parts.items() if is_checked]
    checked = say("checked", parts=done) if done else say("checked_nothing")
    obstacle = native.missing or native.raised
    if (
        not obstacle
        and any(n.does(Does.CALLS_OUT) for n in step.nodes)
        and (obstacle := exam.reference.missing)
    ):
        checked = say("not_compared")
    if obstacle:
        why = [say("cannot_replay", op=obstacle.node, reason=obstacle.reason), checked]
        fix = advice(
            "use_own_ops"
            if obstacle.node.does(Does.CALLS_OUT) and not obstacle.event
            else "check_step"
        )
        return [Diagnosis("warning", "not-replayed", obstacle.node, why, fix)]
    if step.cut_short:
        return [untraceable(*step.cut_short, checked)]
    if not step.gradients and not step.objectives and not step.is_inference:
        why = [say("takes_no_gradient"), checked]
        return [
            Diagnosis(
                "note" if step.losses else "warning",
                "not-replayed",
                Cause(),
                why,
                advice("pass_whole_step"),
            )
        ]
    return []


def untraceable(error: str, line: str, consequence: Phrase) -> Diagnosis:
    why = [say("cannot_trace", error=error), consequence]
    return Diagnosis("warning", "not-replayed", Cause(line=line), why, advice("make_traceable"))


def with_unseen_harm(exam: Examination, found: list[Diagnosis]) -> list[Diagnosis]:
    """If the real step gave inf or NaN and the replay does not, say so, and find out why."""
    run, step = exam.history, exam.step
    is_bad = run and (bad_losses(run) | run.nonfinite_gradient)[run.steps == exam.at_step].any()
    is_shown = (
        exam.stand_ins or exam.as_written.missing or measures.is_spoiled(step, exam.as_written)
    )
    if (
        not is_bad
        or is_shown
        or step.is_inference
        or any(each.seen and each.seen.harm is Harm.NON_FINITE for each in found)
    ):
        return found
    seen, errors = Seen(Harm.NON_FINITE), [each for each in found if each.severity == "error"]
    whole = step.framework.run_whole(exam.given, [*step.losses, *step.gradient_parts])
    if whole and measures.is_spoiled(step, whole):
        # To ask for an op's result may change how those before it are fused, but seldom does.
        ops = [
            node for node in step.main.nodes if node.traits.domain or node.does(Does.EXPONENTIATES)
        ]
        ops = [node for node in ops if node.outputs[0] in step.behind_gradients]
        parts = (
            step.framework.run_whole(exam.given, [node.outputs[0] for node in ops]) if ops else None
        )
        array = exam.given.kernels.array
        first = next(
            (n for n in ops if parts and not measures.is_finite(array(parts.get(n.outputs[0])))),
            None,
        )
        told = [say("only_whole"), say("whole_breaks", op=first) if first else None]
        if errors:
            main = errors[0]._replace(
                seen=(errors[0].seen or seen)._replace(harm=seen.harm), broken=first
            )
            return [main.adding(*told) if each is errors[0] else each for each in found]
        forms = [form.wording for form in stable_forms(first)] if first else []
        fix = advice("quoted", text=forms[0]) if forms else advice("guard_with_maximum")
        return [Diagnosis("error", "non-finite", first or Cause(), told, fix, seen), *found]
    for phrase, forced in () if errors else _other_draws(exam):
        replayer = exam.given.but(forced=forced)
        result = replayer.run("drawing again", step.halves, until="gradients")
        if measures.is_spoiled(step, result):
            if drawn := non_finite_results(Examination(replayer)):
                return [*(each.adding(phrase) for each in drawn), *found]
            break  # only the loss scale was too high
    return [
        *found,
        Diagnosis("warning", "not-replayed", Cause(), [say("not_shown")], advice("record_more")),
    ]


def _other_draws(exam: Examination) -> Iterator[tuple[Phrase, dict[Value, Tensor]]]:
    """The real step drew other numbers. Some harm needs rare ones, such as a uniform 0."""
    kernels, draws = exam.given.kernels, dict[Value, Event]()

    def keep(event: Event) -> None:
        if event.node.does(Does.DRAWS) and event.node.outputs[0].is_floating:
            draws[event.node.outputs[0]] = event

    exam.given.run("drawing again", exam.step.halves, observers=[keep], until="loss")
    zeroed = {}
    for value, event in draws.items():
        if event.node.does(Does.DRAWS_UNIFORM):
            drawn = np.array(event.result())
            drawn.flat[:1] = 0
            zeroed[value] = kernels.tensor(drawn, value.dtype)
    if zeroed:
        yield say("drew_zero"), zeroed
    for turn in range(-REDRAWS, 0) if draws and not exam.is_large else ():
        anew = (
            kernels.run(e.node, e.inputs, e.dtypes, Precision.NARROW, turn) for e in draws.values()
        )
        yield say("drew_again"), {value: x for value, (x, *_) in zip(draws, anew, strict=True)}
