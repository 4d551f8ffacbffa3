"""Check a fault that the op-by-op replay shows against what XLA really computes."""

from __future__ import annotations

import dataclasses

import tensorflow as tf

from probe._explain import harm
from probe._explain.kernels import is_random
from probe._explain.rebuild import NotRebuildableError, rebuild
from probe._explain.replay import Outcome, Replayer
from probe._findings.finding import Finding


def soften_if_xla_hides(
    replayer: Replayer, reference: Outcome, findings: list[Finding]
) -> list[Finding]:
    """XLA fuses ops and keeps more precision between them, so a compiled step may be healthy."""
    is_error = any(finding.severity == "error" for finding in findings)
    if not (replayer.step.trace.compiled and is_error and _is_healthy(replayer, reference)):
        return findings
    remark = " XLA happens to hide this here; it shows without jit_compile=True."
    return [
        dataclasses.replace(finding, severity="warning", message=finding.message + remark)
        for finding in findings
    ]


def _is_healthy(replayer: Replayer, reference: Outcome) -> bool:
    step = replayer.step
    wanted = [*step.losses, *(value for gradient in step.gradients for value in gradient.parts)]
    if any(value.node.op.graph is not step.trace.function.graph for value in wanted):
        return False
    replayer.progress.begin("running the compiled step")
    try:
        compiled = Outcome(dict(zip(wanted, rebuild(replayer, fetch=wanted)(), strict=True)))
    except (NotRebuildableError, tf.errors.OpError, ValueError):
        return False
    measured, exact = harm.measure(step, compiled), harm.measure(step, reference)
    if harm.non_finite(measured):
        return False
    if harm.non_finite(exact):
        return True
    if any(map(is_random, step.program.nodes)):
        # XLA draws other random numbers, so only the sizes can be compared.
        sizes = [(harm.norm(measured[name]), harm.norm(exact[name])) for name in exact]
        return all(true / 1.5 <= got <= true * 1.5 for got, true in sizes)
    return max(harm.errors(measured, exact).values(), default=0) <= harm.HARMFUL
