"""The order in which a step is examined."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from probe._explain import harm, inaccuracy, loss_scale, non_finite, risks
from probe._explain.capture import capture
from probe._explain.compiled import soften_if_xla_hides
from probe._explain.mistakes import find_mistakes
from probe._explain.obstacles import check_traced, find_obstacles, replay_failure
from probe._explain.program import downstream
from probe._explain.progress import Progress
from probe._explain.replay import Outcome, Replayer
from probe._explain.scaling_misuse import check_scaling
from probe._explain.step import Step
from probe._findings.finding import Finding, Findings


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
        try:
            return Findings(_examine(Replayer(Step(trace), report)))
        except Exception as error:
            # The replay leans on TensorFlow's internals, and must not take a training run down.
            return Findings([replay_failure(error)])


def _examine(replayer: Replayer) -> list[Finding]:
    step = replayer.step
    replayer, spoiled = non_finite.replace_spoiled_variables(replayer)
    replayer, collapsed = loss_scale.restart_collapsed(replayer)
    headroom = risks.Headroom(step)
    native = replayer.run(
        "replaying the step", step.halves, observer=headroom, watch=step.model_outputs
    )
    reference = replayer.run("replaying it in float32", watch=step.applied_values, update=False)

    misuse = check_scaling(replayer, reference)
    scaling, precision = _examine_precision(replayer, native, reference)
    is_failing = bool(spoiled) or _has_error(precision)
    causes = [*(misuse or scaling), *find_mistakes(step, native, is_failing=is_failing), *precision]
    if _has_error(causes):
        collapsed = _as_warnings(collapsed)
    else:
        if not any(finding.kind == "constant-lost" for finding in causes):
            causes += risks.lost_constants(step)
        causes += [*headroom.findings(), *risks.zero_gradients(step, reference)]
    is_explained = native.raised and _has_error(precision)
    obstacles = [] if is_explained else find_obstacles(step, native)
    return [*causes, *spoiled, *collapsed, *obstacles]


def _examine_precision(
    replayer: Replayer, native: Outcome, reference: Outcome
) -> tuple[list[Finding], list[Finding]]:
    """Findings about the size of the loss scale, and about the ops."""
    step = replayer.step
    if native.raised and (findings := non_finite.explain_exception(replayer, native)):
        return [], findings
    scales = [scale for scale in loss_scale.find_scales(replayer, reference) if scale.value > 1]
    scaling: list[Finding] = []
    if scales and non_finite.is_spoiled(step, native):
        replayer, native, scaling = loss_scale.back_off(replayer, scales, native)
        reference = replayer.run("replaying it in float32", update=False)

    findings = _examine_gradients(replayer, native, reference, is_scaled=bool(scales))
    findings = soften_if_xla_hides(replayer, reference, findings)
    if non_finite.is_spoiled(step, native):
        return scaling, findings
    if harm.newly_non_finite(replayer, native):
        return scaling, findings + non_finite.explain_state(replayer, native)
    return scaling, findings + inaccuracy.explain_updates(replayer, native)


def _examine_gradients(
    replayer: Replayer, native: Outcome, reference: Outcome, *, is_scaled: bool
) -> list[Finding]:
    step = replayer.step
    spoiled = harm.non_finite(harm.measure(step, native))
    is_loss_read = not step.gradients or not downstream(step.losses).isdisjoint(step.returned)
    if spoiled and (is_loss_read or spoiled != [harm.LOSS]):
        return non_finite.explain_gradients(replayer, native)
    findings = inaccuracy.explain_gradients(replayer, native, reference, is_scaled=is_scaled)
    if spoiled and not _has_error(findings):
        # A loss that nothing reads harms nothing while its gradients are right.
        findings += _as_warnings(non_finite.explain_gradients(replayer, native))
    return findings


def _has_error(findings: list[Finding]) -> bool:
    return any(finding.severity == "error" for finding in findings)


def _as_warnings(findings: list[Finding]) -> list[Finding]:
    return [dataclasses.replace(finding, severity="warning") for finding in findings]
