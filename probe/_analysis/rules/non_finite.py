"""Findings about inf and NaN."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from probe._analysis import names
from probe._analysis.failure import Failure, bad_losses
from probe._analysis.origin import FirstSpoilt, nonfinite_origin
from probe._analysis.reading import stretches
from probe._analysis.survey import Survey
from probe._analysis.thresholds import FEWEST_STEPS
from probe._core.roles import Role, is_scaled, path_of
from probe._core.text import counted, number
from probe._findings.finding import Finding, diagnosis, sentences
from probe._findings.parts import Cause, Harm, Symptom

_HALVES = ("float16", "bfloat16")
_SKIPS_READ = 256


def non_finite(survey: Survey) -> Iterator[Finding]:
    if survey.failure:
        yield _failure(survey, survey.failure)
    elif finding := _passing_loss(survey) or _passing_activation(survey) or _hidden_input(survey):
        yield finding


def _failure(survey: Survey, failure: Failure) -> Finding:
    run, step = survey.run, survey.step(failure.onset)
    origin = nonfinite_origin(survey, failure.telling)
    cause = (origin.cause if origin else Cause())._replace(
        replicas=_replicas(survey, failure.telling)
    )
    if failure.reason == "replica":
        message = (
            f"Gradients overflowed on {Cause(replicas=cause.replicas)} only, at step {step:,}. "
            "The loss scaler did not skip that step, so the overflow reached the weights."
        )
        fix = survey.say.check_replicas
        return diagnosis("error", "replica-overflow", cause, message, fix, step=step)

    is_forward = _is_forward(survey, failure.telling)
    kind, fix = "non-finite", _fix(survey, origin, run.loss[failure.telling])
    seen = [
        _what(survey, failure, origin, is_forward),
        _recurrence(survey, run.nonfinite_gradient, failure.onset),
    ]
    why = [
        _first_in(origin, failure.telling)
        if origin and (origin.is_forward or np.isfinite(run.loss[failure.telling]))
        else ""
    ]
    scale = run.loss_scale[failure.onset :]
    if run.scale_is_measured:
        why.append("The loss scaler has skipped every step since: no scale mends this.")
    elif scale.min() < min(scale[0], 1) or scale[0] > 1 >= scale.min():
        skipped = np.count_nonzero(run.nonfinite_gradient[failure.onset :])
        why.append(
            f"The loss scaler skipped {skipped:,} of {counted(len(scale), 'step')}, and its scale "
            f"collapsed from {number(scale[0])} to {number(scale.min())}."
        )
        kind = kind if is_forward else "loss-scale-collapsed"
        if not is_forward and failure.reason == "stuck" and scale[-1] == 1:
            why.append("It goes no lower.")
            fix = f"make the loss smaller, with a mean in place of a sum. Otherwise {fix}"
        fix = sentences(fix, survey.say.better_scaler)
    elif not is_forward and scale[0] > 1 and _only_overflowed(survey, failure.telling):
        kind = "loss-scale-too-high"
        why.append(f"The loss scale, {number(scale[0])}, was not lowered.")
        fix = f"lower the loss scale, or use a dynamic one ({survey.say.scaler})."
    if not is_forward and (later := np.flatnonzero(bad_losses(run)[failure.onset :])).size:
        why.append(f"The loss followed at step {survey.step(failure.onset + later[0]):,}.")
    if origin and (climb := origin.tensor.climb):
        why.append(
            f"{origin.tensor.name} had climbed from {number(climb.low)} at step "
            f"{survey.step(climb.start):,} to {number(climb.high)}."
        )
    symptom = _symptom(survey, sentences(*seen), failure.onset, len(run.steps) - 1)
    return diagnosis("error", kind, cause, sentences(*why), fix, symptom=symptom, step=step)


def _symptom(survey: Survey, text: str, first: int, last: int) -> Symptom:
    """The update of the step before may be what did the damage."""
    return Symptom(Harm.NON_FINITE, text, survey.step(max(first - 1, 0)), survey.step(last))


def _recurrence(survey: Survey, marks: np.ndarray, onset: int) -> str:
    """How often it has come back, if it comes and goes."""
    starts = survey.run.steps[onset:][stretches(marks[onset:])[:, 0]]
    if len(starts) < FEWEST_STEPS:
        return ""
    gaps = np.diff(starts)
    pace = (
        f"{'' if gaps.min() == gaps.max() else 'about '}every {counted(round(gaps.mean()), 'step')}"
    )
    return f"It came back {len(starts) - 1:,} times, {pace}, the last at step {starts[-1]:,}."


def _what(survey: Survey, failure: Failure, origin: FirstSpoilt | None, is_forward: bool) -> str:
    step, loss = survey.step(failure.onset), survey.run.loss[failure.telling]
    if origin is None or (is_forward and not _is_forward(survey, failure.onset)):
        return f"Gradients went non-finite at step {step:,}."
    if origin.is_forward:
        return f"The forward pass went non-finite at step {step:,}."
    if is_forward:
        spelt = _spelt(survey.run.loss[failure.onset])
        return f"The loss went to {spelt} at step {step:,}, and the gradients with it."
    if np.isfinite(loss):
        return f"Gradients went non-finite at step {step:,}, with a finite loss."
    return f"Gradients went non-finite at step {step:,}. No loss was recorded."


def _is_forward(survey: Survey, index: int) -> bool:
    origin = nonfinite_origin(survey, index)
    return bool((origin and origin.is_forward) or bad_losses(survey.run)[index])


def _first_in(origin: FirstSpoilt, index: int) -> str:
    return (
        f"{'NaN' if origin.tensor.nans[index] else 'An inf'} shows first in {origin.tensor.name}."
    )


def _fix(survey: Survey, origin: FirstSpoilt | None, loss: float) -> str:
    is_half = survey.run.compute_dtype in _HALVES
    if origin and origin.is_forward:
        advice = "check that layer's inputs, constants and weights"
        advice += f", or {survey.say.widen_layer}." if is_half else "."
    elif not np.isfinite(loss):
        advice = "check the inputs, masks and learning rate, and any log, sqrt or division."
    else:
        advice = (
            "look for an infinite derivative (sqrt, log or a division at zero, an overflow in the "
            "branch that a `where` discards), or a loss that is summed instead of averaged."
        )
    if not survey.of_role(Role.ACTIVATION):
        advice += f" Record {survey.say.add_taps} to see the layer."
    return f"{advice} {survey.say.find_nan}"


def _only_overflowed(survey: Survey, index: int) -> bool:
    """Too high a scale makes an inf first; a bad derivative usually makes only NaN."""
    return any(tensor.infs[index] for tensor in survey.tensors if is_scaled(tensor.name))


def _replicas(survey: Survey, index: int) -> tuple[int, ...]:
    marks = survey.run.nonfinite_by_replica[:, index]
    return () if marks.all() else tuple(np.array(survey.run.replicas)[marks].tolist())


def _passing_loss(survey: Survey) -> Finding | None:
    """The loss was non-finite, but not so that the weights are known to have been harmed."""
    bad = np.flatnonzero(bad_losses(survey.run))
    if not len(bad):
        return None
    step, origin = survey.step(bad[0]), nonfinite_origin(survey, bad[0])
    seen = (
        f"The loss was {_spelt(survey.run.loss[bad[0]])} at step {step:,}, and non-finite in "
        f"{len(bad):,} of {counted(len(survey.run.steps), 'step')}."
    )
    why = ""
    if survey.run.nonfinite_gradient[bad[0]]:
        fix = f"check that step's batch; no loss scale mends a forward pass. {survey.say.find_nan}"
    else:
        why = "Its gradients were finite."
        fix = "compute the loss in float32, and " * (survey.run.compute_dtype in _HALVES)
        fix += "look for the log of a negative value, or NaN that a ReLU hides. "
        fix += survey.say.find_nan
    cause = origin.cause if origin and origin.is_forward else Cause(stage="the loss")
    seen = sentences(seen, _recurrence(survey, bad_losses(survey.run), bad[0]))
    symptom = _symptom(survey, seen, bad[0], bad[-1])
    return diagnosis("warning", "non-finite-loss", cause, why, fix, symptom=symptom, step=step)


def _passing_activation(survey: Survey) -> Finding | None:
    """An activation was non-finite, and did not spoil the loss."""
    starts = {}
    for tensor in survey.of_role(Role.ACTIVATION):
        is_mask = tensor.infs.first == tensor.present.first and tensor.has_harmless_infs
        firsts = [tensor.nans.first, None if is_mask else tensor.infs.first]
        if known := [first for first in firsts if first is not None]:
            starts[tensor.name] = (min(known), tensor)
    if not starts:
        return None
    index, tensor = min(starts.values(), key=lambda start: start[0])
    step = survey.step(index)
    seen = f"{tensor.name} first held {'NaN' if tensor.nans[index] else 'inf'} at step {step:,}."
    return diagnosis(
        "warning",
        "non-finite-activation",
        Cause(layer=path_of(tensor.name), stage="forward pass"),
        "The weights are not known to have been harmed.",
        "nothing, if a mask puts it there. Otherwise run that layer in float32.",
        symptom=_symptom(survey, seen, index, index),
        step=step,
    )


def _hidden_input(survey: Survey) -> Finding | None:
    """A layer's input was inf or NaN, and a ReLU kept that from the loss.

    Its weight's gradient is then inf times zero. Too high a scale would spoil its bias's too, or
    give an inf somewhere.
    """
    run, gradients = survey.run, survey.of_role(Role.GRADIENT)
    layer_of = names.layers([tensor.name for tensor in gradients])
    worked = np.maximum.accumulate(np.where(run.nonfinite_gradient, 0, run.loss_scale))
    for index in np.flatnonzero(run.nonfinite_gradient & np.isfinite(run.loss))[:_SKIPS_READ]:
        spoilt = [tensor.name for tensor in gradients if tensor.nans[index]]
        if len(spoilt) != 1 or names.is_bias(spoilt[0]) or _only_overflowed(survey, index):
            continue
        has_bias = any(names.is_bias(n) and layer_of[n] == layer_of[spoilt[0]] for n in layer_of)
        if has_bias or (len(gradients) > 1 and worked[index] >= run.loss_scale[index]):
            step = survey.step(index)
            seen = f"{spoilt[0]} alone held NaN at step {step:,}, with a finite loss."
            why = (
                "No loss scale does that. The layer's input held inf or NaN, as when it overflows "
                f"{survey.format.name}, and a ReLU hid that from the loss."
            )
            fix = f"normalise or clip that step's inputs. {survey.say.find_nan}"
            cause, symptom = names.place(spoilt[0]), _symptom(survey, seen, index, index)
            kind = "non-finite-activation"
            return diagnosis("warning", kind, cause, why, fix, symptom=symptom, step=step)
    return None


def _spelt(loss: float) -> str:
    return "NaN" if np.isnan(loss) else "inf"
