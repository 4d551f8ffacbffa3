"""Whether a step is near float32, which every fix must leave it to be called verified."""

from __future__ import annotations

import math

from probe._analysis.thresholds import FLOAT32_NOISE, HARMFUL, NOTICEABLE
from probe._explain.replay import measures
from probe._explain.replay.measures import Measures, Quantity
from probe._explain.replay.replayer import Missing, Replayer, Result
from probe._explain.trace.location import adds_a_variable, forward_of
from probe._explain.trace.program import Node
from probe._explain.trace.step import Step

_NOISE_GROWTH = 10  # underflow leaves a gradient off by about its own size at most


def shortfall(replayer: Replayer, native: Result, reference: Result) -> str:
    """How the `native` replay falls short of the float32 one. Empty if it is near."""
    step, exact = replayer.step, measures.measure(replayer.step, reference)
    if any(isinstance(x, Missing) for each in (native, reference) for x in each.values.values()):
        return "part of the step cannot be compared with float32"
    measured = measures.measure(step, native)
    off = _too_far(measured, exact)
    # Only a CPU sums these in 16 bits, whatever the fix.
    if off and (bias_sums := {node for node in step.halves if sums_a_bias(step, node)}):
        result = replayer.run("checking the fix", step.halves - bias_sums, until="gradients")
        off = _too_far(measured := measures.measure(step, result), exact)
    if not off:
        return ""
    worst = max(off, key=off.__getitem__)
    if measures.non_finite({worst: measured[worst] + exact[worst]}):
        return f"{worst} is then not finite"
    if not measures.norm(measured[worst]):
        return f"{worst} is then exactly zero, unlike in float32"
    return f"{worst} is then {measures.percent(off[worst])} off float32"


def _too_far(measured: Measures, exact: Measures) -> dict[Quantity, float]:
    errors = measures.errors(measured, exact)
    limits = {name: NOTICEABLE if name == measures.LOSS else HARMFUL for name in errors}
    off = {name: error for name, error in errors.items() if error > limits[name]}
    # An optimizer makes a small gradient count. Only a true zero's noise grows so much in 16 bits.
    lost = {name: e for name, e in off.items() if not _NOISE_GROWTH < e < math.inf}
    return lost | without_true_zeros(off, exact)


def sums_a_bias(step: Step, node: Node) -> bool:
    forward = forward_of(step, node)
    is_sum = node.origin.backward and node.type in ("BiasAddGrad", "Sum")
    return is_sum and forward.type in ("BiasAdd", "AddV2") and adds_a_variable(forward)


def without_true_zeros(harmed: dict[Quantity, float], exact: Measures) -> dict[Quantity, float]:
    """Where the true gradient is zero, any replay gives only noise."""
    largest = max(
        (measures.norm(exact[name]) for name in exact if name.kind == "gradient"), default=0
    )
    return {
        name: error
        for name, error in harmed.items()
        if name.kind != "gradient" or measures.norm(exact[name]) > FLOAT32_NOISE * largest
    }
