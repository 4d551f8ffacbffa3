"""Findings about inf and NaN."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from probe._analysis import names
from probe._analysis.failure import Failure, bad_losses
from probe._analysis.origin import Origin, nonfinite_origin
from probe._analysis.survey import Survey
from probe._core.roles import Role, is_scaled
from probe._core.text import counted, number
from probe._findings.finding import Finding

EXPLAIN = "probe.explain(step, *batch) names the op and the source line."


def non_finite(survey: Survey) -> Iterator[Finding]:
    if survey.failure:
        yield _failure(survey, survey.failure)
    elif finding := _passing_loss(survey) or _passing_activation(survey):
        yield finding


def _failure(survey: Survey, failure: Failure) -> Finding:
    run, step = survey.run, survey.step(failure.onset)
    origin = nonfinite_origin(survey, failure.telling)
    where = ", ".join(
        filter(None, [origin.where if origin else "", _replicas(survey, failure.telling)])
    )
    if failure.reason == "replica":
        message = (
            f"Gradients overflowed on {_replicas(survey, failure.onset)} only, at step {step:,}. "
            "The loss scaler did not skip that step, so the overflow reached the weights."
        )
        fix = (
            "all-reduce the gradients before the optimizer checks them, or use a fixed loss scale "
            "from run.advise_scale(). Keras 3's LossScaleOptimizer may check only replica 0."
        )
        return Finding("error", "replica-overflow", where, message, fix, step)

    is_forward = bool(origin and origin.is_forward) or bad_losses(run)[failure.telling]
    kind, fix = "non-finite", _fix(survey, origin, run.loss[failure.telling])
    sentences = [_what(survey, failure, origin, is_forward)]
    scale = run.loss_scale[failure.onset :]
    if scale.min() < min(scale[0], 1) or scale[0] > 1 >= run.loss_scale[failure.telling]:
        skipped = np.count_nonzero(run.nonfinite_gradient[failure.onset :])
        sentences.append(
            f"The loss scaler skipped {skipped:,} of {counted(len(scale), 'step')}, and its scale "
            f"collapsed from {number(scale[0])} to {number(scale.min())}."
        )
        kind = kind if is_forward else "loss-scale-collapsed"
    elif not is_forward and scale[0] > 1 and _only_overflowed(survey, failure.telling):
        kind = "loss-scale-too-high"
        sentences.append(f"The loss scale, {number(scale[0])}, was not lowered.")
        fix = "lower the loss scale, or use a dynamic one (LossScaleOptimizer)."
    if not is_forward and (later := np.flatnonzero(bad_losses(run)[failure.onset :])).size:
        sentences.append(f"The loss followed at step {survey.step(failure.onset + later[0]):,}.")
    if origin and (climb := origin.tensor.climb):
        sentences.append(
            f"{origin.tensor.name} had climbed from {number(climb.low)} at step "
            f"{survey.step(climb.start):,} to {number(climb.high)}."
        )
    return Finding("error", kind, where, " ".join(sentences), fix, step)


def _what(survey: Survey, failure: Failure, origin: Origin | None, is_forward: bool) -> str:
    step, loss = survey.step(failure.onset), survey.run.loss[failure.telling]
    if origin is None:
        return f"Gradients went non-finite at step {step:,}."
    tensor = origin.tensor
    first = f"{'NaN' if tensor.nans[failure.telling] else 'inf'} shows first in {tensor.name}."
    if origin.is_forward:
        return f"The forward pass went non-finite at step {step:,}. {_capital(first)}"
    if is_forward:
        return f"The loss went to {_spelt(loss)} at step {step:,}, and the gradients with it."
    if np.isfinite(loss):
        return f"Gradients went non-finite at step {step:,}, with a finite loss. {_capital(first)}"
    return f"Gradients went non-finite at step {step:,}. No loss was recorded."


def _fix(survey: Survey, origin: Origin | None, loss: float) -> str:
    is_half = survey.run.compute_dtype in ("float16", "bfloat16")
    if origin and origin.is_forward:
        advice = "check that layer's inputs, constants and weights"
        advice += ', or give it dtype="float32".' if is_half else "."
    elif not np.isfinite(loss):
        advice = "check the inputs, masks and learning rate, and any log, sqrt or division."
    else:
        advice = (
            "look for an infinite derivative (sqrt, log or a division at zero, an overflow in the "
            "branch that tf.where discards), or a loss that is summed instead of averaged."
        )
    if not survey.of_role(Role.ACTIVATION):
        advice += " Record with activations=True to see the layer."
    return f"{advice} {EXPLAIN}"


def _only_overflowed(survey: Survey, index: int) -> bool:
    """Too high a scale makes an inf first; a bad derivative usually makes only NaN."""
    return any(tensor.infs[index] for tensor in survey.tensors if is_scaled(tensor.name))


def _replicas(survey: Survey, index: int) -> str:
    marks = survey.run.nonfinite_by_replica[:, index]
    spoilt = [str(replica) for replica in np.array(survey.run.replicas)[marks]]
    return "" if marks.all() or not spoilt else f"replica {', '.join(spoilt)}"


def _passing_loss(survey: Survey) -> Finding | None:
    """The loss was non-finite, but not so that the weights are known to have been harmed."""
    bad = np.flatnonzero(bad_losses(survey.run))
    if not len(bad):
        return None
    step, origin = survey.step(bad[0]), nonfinite_origin(survey, bad[0])
    message = (
        f"The loss was {_spelt(survey.run.loss[bad[0]])} at step {step:,}, and non-finite in "
        f"{len(bad):,} of {counted(len(survey.run.steps), 'step')}."
    )
    if survey.run.nonfinite_gradient[bad[0]]:
        fix = f"check that step's batch; no loss scale mends a forward pass. {EXPLAIN}"
    else:
        message += " Its gradients were finite."
        fix = f"compute the loss in float32, and check for NaN that a ReLU hides. {EXPLAIN}"
    where = origin.where if origin and origin.is_forward else "the loss"
    return Finding("warning", "non-finite-loss", where, message, fix, step)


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
    message = (
        f"{tensor.name} first held {'NaN' if tensor.nans[index] else 'inf'} at step {step:,}. "
        "The weights are not known to have been harmed."
    )
    fix = "nothing, if a mask puts it there. Otherwise run that layer in float32."
    where = f"{names.place(tensor.name)}, forward pass"
    return Finding("warning", "non-finite-activation", where, message, fix, step)


def _spelt(loss: float) -> str:
    return "NaN" if np.isnan(loss) else "inf"


def _capital(sentence: str) -> str:
    return f"An {sentence}" if sentence.startswith("inf") else sentence
