"""Explain a loss, gradient or update that is finite but far from its float32 value."""

from __future__ import annotations

import math
from collections.abc import Collection

from probe._data.finding import Finding, Severity
from probe._explain import harm
from probe._explain.blame import accuse, find_culprits
from probe._explain.cancellation import explain_cancellation
from probe._explain.harm import ABOVE_NOISE, HARMFUL, NOTICEABLE, Measures, Quantity
from probe._explain.kernels import Precision
from probe._explain.program import Node
from probe._explain.replay import Outcome, Replayer
from probe._explain.step import Variable
from probe._explain.suspects import Damage, Inspector

# Rounding alone does these, so the noise that rounding gives is no excuse for them.
_MANTISSA_KINDS = ("integers-merged", "constant-lost")
# For losses that ordinary models live with, such as rounded updates to 16-bit weights.
_MOSTLY_LOST = 0.6


def explain_gradients(
    replayer: Replayer, native: Outcome, reference: Outcome, *, is_scaled: bool
) -> list[Finding]:
    step = replayer.step
    measured, exact = harm.measure(step, native), harm.measure(step, reference)
    errors = {name: e for name, e in harm.errors(measured, exact).items() if math.isfinite(e)}
    if max(errors.values(), default=0) <= NOTICEABLE:
        return []
    rounded = replayer.run("measuring rounding noise", others=Precision.ROUNDED, update=False)
    noise = harm.errors(harm.measure(step, rounded), exact)
    noise = {name: level for name, level in noise.items() if math.isfinite(level)}
    del rounded
    damage: dict[Node, Damage] = {}

    def blame(floor: float, above_noise: bool, severity: Severity) -> list[Finding]:
        limits = {
            name: max(floor, above_noise * ABOVE_NOISE * noise.get(name, 0)) for name in errors
        }
        harmed = {name: error for name, error in errors.items() if error > limits[name]}
        if not above_noise:
            harmed = _without_true_zeros(harmed, exact)
        if not harmed:
            return []
        if not damage:
            inspector = Inspector(replayer)
            purpose = "comparing each op with float32"
            replayer.run(purpose, step.halves, observer=inspector, update=False)
            damage.update(inspector.damage)

        def causes_harm(nodes: Collection[Node]) -> bool:
            outcome = replayer.run("narrowing down the cause", nodes, update=False)
            now = harm.errors(harm.measure(step, outcome), exact)
            return any(now.get(name, 0) > limits[name] for name in harmed)

        opening = harm.describe_error(measured, harmed)
        suspects = [n for n, d in damage.items() if above_noise or d.kind in _MANTISSA_KINDS]
        culprits = find_culprits(suspects, causes_harm)
        if above_noise and severity == "error":
            # Faults can also hide in ops that each look fine beside their float32 twin.
            culprits = culprits or find_culprits(step.halves, causes_harm)
            severity = severity if any(node in damage for node in culprits) else "warning"
        if (
            culprits
            and all(map(_sums_a_broadcast, culprits))
            and max(harmed.values()) < _MOSTLY_LOST
        ):
            severity = "warning"
        if culprits:
            return [accuse(step, culprits, damage, opening, severity=severity, is_scaled=is_scaled)]
        return [] if above_noise else explain_cancellation(replayer, exact, harmed, opening)

    return (
        blame(HARMFUL, True, "error")
        or blame(HARMFUL, False, "error")
        or blame(NOTICEABLE, True, "warning")
    )


def _sums_a_broadcast(node: Node) -> bool:
    """CPU kernels sum a bias's gradient in 16 bits, and most models train well enough with it."""
    return node.origin.backward and node.type in ("BiasAddGrad", "Sum")


def _without_true_zeros(harmed: dict[Quantity, float], exact: Measures) -> dict[Quantity, float]:
    """Where the true gradient is zero, any replay gives only noise."""
    largest = max((harm.norm(exact[name]) for name in exact if name.kind == "gradient"), default=0)
    return {
        name: error
        for name, error in harmed.items()
        if name.kind != "gradient" or harm.norm(exact[name]) > harm.NEGLIGIBLE * largest
    }


def explain_updates(replayer: Replayer, native: Outcome) -> list[Finding]:
    """Keep the gradients as they are, and see what the ops after them lose."""
    step = replayer.step
    earlier = {value.node for value in step.behind_gradients} & step.halves
    if earlier == step.halves:
        return []
    reference = replayer.run("replaying the update in float32", earlier)
    written = [v for v in reference.state if v.start.dtype.is_floating]
    written = [v for v in written if reference.state[v].shape == v.start.shape]
    for variables in ([v for v in written if v.trainable], [v for v in written if not v.trainable]):
        exact = harm.measure_updates(replayer, reference, variables)
        measured = harm.measure_updates(replayer, native, variables)
        harmed = {n: e for n, e in harm.errors(measured, exact).items() if HARMFUL < e < math.inf}
        if harmed:
            return _blame_update(replayer, earlier, variables, measured, exact, harmed)
    return []


def _blame_update(
    replayer: Replayer,
    earlier: set[Node],
    variables: list[Variable],
    measured: Measures,
    exact: Measures,
    harmed: dict[Quantity, float],
) -> list[Finding]:
    step = replayer.step
    # Metrics and optimizer slots matter only by what they do to the weights.
    weights = {v.name for v in variables if v.trainable or v.owner == "layer"}
    lost = {n: e for n, e in harmed.items() if e > _MOSTLY_LOST and n.name in weights}
    limit, harmed = (_MOSTLY_LOST, lost) if lost else (HARMFUL, harmed)
    inspector = Inspector(replayer)
    replayer.run("comparing each op with float32", step.halves, observer=inspector)

    def causes_harm(nodes: Collection[Node]) -> bool:
        outcome = replayer.run("narrowing down the cause", earlier.union(nodes))
        now = harm.errors(harm.measure_updates(replayer, outcome, variables), exact)
        return any(now[name] > limit for name in harmed)

    later = step.halves - earlier
    culprits = find_culprits(later & inspector.damage.keys(), causes_harm)
    culprits = culprits or find_culprits(later, causes_harm)
    if not culprits:
        return []
    opening = harm.describe_error(measured, harmed)
    return [
        accuse(step, culprits, inspector.damage, opening, severity="error" if lost else "warning")
    ]
