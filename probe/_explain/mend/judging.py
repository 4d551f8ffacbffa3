"""Whether a remedy has taken the harm away, and whether the step is then near the wider format."""

from __future__ import annotations

import math
from collections.abc import Mapping

from probe._explain.engine import measures
from probe._explain.engine.measures import LOSS, Measures, Quantity
from probe._explain.evidence.examination import Replays
from probe._explain.limits import HARMFUL, NOISE_GROWTH, NOTICEABLE, PLAN_LOSS_ERROR
from probe._explain.program.graph import Node, adds_a_variable
from probe._explain.program.traits import Does
from probe._explain.wording.phrase import Phrase, say

Harmed = Mapping[Quantity, float]
"""Each quantity that is off, and by how much. It is empty where the harm is inf or NaN."""

# In the backward pass, these come of the loss scale and of a CPU's sums, whatever the remedy.
_OTHER_CAUSES = ("underflow", "accumulation")


def is_mended(trial: Replays, harmed: Harmed) -> bool:
    is_ruined = any(variable.owner != "metric" for variable in trial.ruined)
    if trial.is_broken or is_ruined or trial.as_written.raised:
        return False
    errors = trial.errors
    if any(errors.get(name, 0) > min(HARMFUL, error / 2) for name, error in harmed.items()):
        return False
    # Finite is not enough: past a mended mask, a norm that overflows gives zeros.
    is_off = errors.get(LOSS, 0) > PLAN_LOSS_ERROR or max(errors.values(), default=0) > HARMFUL
    return not is_off or not any(
        damage.is_severe and not (node.origin.backward and damage.kind in _OTHER_CAUSES)
        for node, damage in trial.damage.items()
    )


def shortfall(trial: Replays) -> Phrase | None:
    """What keeps a remedy from being verified. It judges the whole step."""
    if trial.until == "loss":
        trial = Replays(trial.given)
    step, wide = trial.step, trial.replayer.wide_name
    if trial.settled.safe and all(scale.is_fixed for scale in trial.scales):
        return say("then_overflows")
    if trial.native.missing or trial.reference.missing:
        return say("then_unknown", wide=wide)
    if trial.spoiled:
        return say("then_not_finite", what=trial.spoiled[0])
    measured, off = trial.measured, too_far(trial.measured, trial.exact)
    # Only a CPU sums these in 16 bits, whatever the fix.
    if off and (bias_sums := set(filter(sums_a_bias, step.halves))) and not trial.given.changes:
        narrow = trial.replayer.narrow - bias_sums
        measured = measures.measure(step, trial.replayer.run("checking", narrow, until="gradients"))
        off = too_far(measured, trial.exact)
    if not off:
        return None
    worst = max(off, key=off.__getitem__)
    key = "then_off" if measures.norm(measured[worst]) else "then_zero"
    key = "then_not_finite" if off[worst] == math.inf else key
    return say(key, what=worst, error=off[worst], wide=wide)


def too_far(measured: Measures, exact: Measures) -> dict[Quantity, float]:
    errors = measures.errors(measured, exact).items()
    off = {name: e for name, e in errors if e > (NOTICEABLE if name == LOSS else HARMFUL)}
    # An optimizer makes a small gradient count.
    lost = {name: e for name, e in off.items() if not NOISE_GROWTH < e < math.inf}
    return lost | measures.without_true_zeros(off, exact)


def is_same_model(after: Measures, before: Measures) -> bool:
    """As far as `before` is finite."""
    return all(error == math.inf for error in too_far(after, before).values())


def sums_a_bias(node: Node) -> bool:
    return node.origin.backward and node.does(Does.SUMS) and adds_a_variable(node.forward)
