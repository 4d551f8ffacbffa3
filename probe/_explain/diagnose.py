"""The order in which a step is examined."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from probe._data.finding import Finding, Findings
from probe._explain import harm, inaccuracy, loss_scale, non_finite, risks
from probe._explain.capture import capture
from probe._explain.compiled import soften_if_xla_hides
from probe._explain.mistakes import find_mistakes
from probe._explain.obstacles import check_traced, find_obstacles
from probe._explain.progress import Progress
from probe._explain.replay import Outcome, Replayer
from probe._explain.scaling_misuse import check_scaling
from probe._explain.step import Step


def explain(step: Any, *batch: Any, progress: bool | None = None) -> Findings:
    """Replay one training step, and say where it loses precision in a way that matters.

    `step` is a function or a `tf.function`, which is given `batch` and returns the unscaled loss
    if anything; or a compiled Keras model, with `batch` as `x, y` and optionally `sample_weight`.
    The replay works on copies: no variable, optimizer or seed changes.

    `progress` prints each stage to stderr. By default that starts once the call is slow.
    """
    report = Progress(progress)
    report.begin("tracing the step")
    # Overflow is the subject here, not an accident.
    with np.errstate(all="ignore"):
        trace = capture(step, batch)
        check_traced(trace)
        return Findings(_examine(Replayer(Step(trace), report)))


def _examine(replayer: Replayer) -> list[Finding]:
    step = replayer.step
    replayer, spoiled = non_finite.replace_spoiled_variables(replayer)
    replayer, collapsed = loss_scale.restart_collapsed(replayer)
    headroom = risks.Headroom(step)
    native = replayer.run(
        "replaying the step", step.halves, observer=headroom, watch=step.model_outputs
    )
    reference = replayer.run("replaying it in float32") if step.halves else native

    misuse = check_scaling(replayer, reference)
    scaling, precision = _examine_precision(replayer, native, reference)
    is_failing = bool(spoiled or collapsed) or non_finite.is_spoiled(step, native)
    mistakes = find_mistakes(step, native, is_failing=is_failing and bool(spoiled or precision))
    causes = [*(misuse or scaling), *mistakes, *precision]
    if any(finding.severity == "error" for finding in causes):
        collapsed = [dataclasses.replace(finding, severity="warning") for finding in collapsed]
    else:
        if not any(finding.kind == "constant-lost" for finding in causes):
            causes += risks.lost_constants(step)
        causes += headroom.findings()
        causes += risks.zero_gradients(step, reference)
    return [*causes, *spoiled, *collapsed, *find_obstacles(step, reference)]


def _examine_precision(
    replayer: Replayer, native: Outcome, reference: Outcome
) -> tuple[list[Finding], list[Finding]]:
    """Findings about the size of the loss scale, and about the ops."""
    step = replayer.step
    if native.raised and not reference.raised:
        return [], non_finite.explain_exception(replayer, native)
    scales = [scale for scale in loss_scale.find_scales(replayer, reference) if scale.value > 1]
    scaling: list[Finding] = []
    if scales and non_finite.is_spoiled(step, native):
        replayer, scaling = loss_scale.back_off(replayer, scales, native)
        native = replayer.run("replaying at a lower scale", step.halves)
        reference = replayer.run("replaying it in float32")
    if non_finite.is_spoiled(step, native):
        findings = non_finite.explain_gradients(replayer, native)
        return scaling, soften_if_xla_hides(replayer, reference, findings)
    findings = []
    if step.halves:
        findings += inaccuracy.explain_gradients(
            replayer, native, reference, is_scaled=bool(scales)
        )
        findings = soften_if_xla_hides(replayer, reference, findings)
    if harm.newly_non_finite(replayer, native):
        return scaling, findings + non_finite.explain_state(replayer, native)
    return scaling, findings + inaccuracy.explain_updates(replayer, native)
