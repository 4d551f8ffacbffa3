"""Tell values that overflow because training diverges from those that a wider format would hold."""

from __future__ import annotations

from collections.abc import Iterator

from probe._analysis.divergence import LOWER_THE_RATE, divergence_before
from probe._analysis.thresholds import OVERSHOOT
from probe._core.text import number
from probe._explain.examination import Examination
from probe._explain.replay import measures
from probe._explain.replay.replayer import Replayer
from probe._findings.finding import Finding, diagnosis, sentences
from probe._findings.parts import Cause, Harm, Symptom
from probe._keras.keras_parts import optimizer_name

_UPDATES = 3


def divergence(exam: Examination) -> Iterator[Finding]:
    step = exam.step
    if not step.gradients or exam.stand_ins or not (exam.is_broken or exam.settled.safe):
        return
    if exam.is_broken and not exam.breakage.is_only_size:
        return
    seen = exam.history and divergence_before(exam.history, exam.at_step)
    spring = exam.breakage.spring if exam.is_broken else None
    is_the_batchs = spring and spring.kind == "input"
    why = (
        seen.account
        if seen
        else _overshoot(exam.replayer)
        if exam.is_broken and not is_the_batchs
        else ""
    )
    if why:
        optimizers = [
            getattr(o, "inner_optimizer", o) for o in step.trace.notes.optimizers.values()
        ]
        cause = (
            Cause(optimizer=optimizer_name(optimizers[0]))
            if optimizers
            else Cause(stage="the update")
        )
        symptom = Symptom(Harm.NON_FINITE)
        if exam.is_broken:
            symptom = measures.describe_non_finite(step, measures.measure(step, exam.native))
        why = sentences(why, "Precision is not the cause." * bool(step.halves))
        yield diagnosis("error", "divergence", cause, why, LOWER_THE_RATE, symptom=symptom)


def _overshoot(replayer: Replayer) -> str:
    """Train on this one batch in float32. A sound update lowers the loss of its own batch."""
    losses: list[float] = []
    for _ in range(_UPDATES + 1):
        result = replayer.run("training on in float32")
        loss = sum(
            float(array.sum())
            for array in measures.measure(replayer.step, result).get(measures.LOSS, [])
        )
        if losses and not loss > OVERSHOOT * losses[-1] > 0:
            return ""
        losses.append(loss)
        replayer = replayer.changed(result.state)
    return (
        f"Training diverges: in float32 too, {_UPDATES} updates on this batch take its loss from "
        f"{number(losses[0])} to {number(losses[-1])}. Each overshoots by more than the last."
    )
