"""Check a fault that the op-by-op replay shows against what XLA really computes."""

from __future__ import annotations

import dataclasses

import tensorflow as tf

from probe._analysis.thresholds import HARMFUL
from probe._explain.examination import Examination
from probe._explain.replay import measures
from probe._explain.replay.replayer import Replayer, Result
from probe._findings.finding import Finding
from probe._tf.replay.kernels import is_random
from probe._tf.replay.rebuild import NotRebuildableError, rebuild


def soften_if_xla_hides(exam: Examination, findings: list[Finding]) -> list[Finding]:
    """XLA fuses ops and keeps more precision between them, so a compiled step may be healthy."""
    is_error = any(finding.severity == "error" for finding in findings)
    if not (exam.step.trace.compiled and is_error and _is_healthy(exam.replayer, exam.reference)):
        return findings
    remark = " XLA happens to hide this here; it shows without jit_compile=True."
    return [
        dataclasses.replace(finding, severity="warning", message=finding.message + remark)
        for finding in findings
    ]


def _is_healthy(replayer: Replayer, reference: Result) -> bool:
    step = replayer.step
    wanted = [*step.losses, *(value for gradient in step.gradients for value in gradient.parts)]
    if any(value.node.op.graph is not step.trace.function.graph for value in wanted):
        return False
    replayer.progress.stage("running the compiled step")
    try:
        compiled = Result(dict(zip(wanted, rebuild(replayer, fetch=wanted)(), strict=True)))
    except (NotRebuildableError, tf.errors.OpError, ValueError):
        return False
    measured, exact = measures.measure(step, compiled), measures.measure(step, reference)
    if measures.non_finite(measured):
        return False
    if measures.non_finite(exact):
        return True
    if any(map(is_random, step.program.nodes)):
        # XLA draws other random numbers, so only the sizes can be compared.
        sizes = [(measures.norm(measured[name]), measures.norm(exact[name])) for name in exact]
        return all(true / 1.5 <= got <= true * 1.5 for got, true in sizes)
    return max(measures.errors(measured, exact).values(), default=0) <= HARMFUL
