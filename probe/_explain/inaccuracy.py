"""Explain a loss, gradient or update that is finite but far from its float32 value."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable
from functools import cached_property

from probe._explain import harm
from probe._explain.blame import accuse, find_culprits
from probe._explain.cancellation import explain_cancellation
from probe._explain.harm import ABOVE_NOISE, HARMFUL, NOTICEABLE, Measures, Quantity
from probe._explain.kernels import Precision, writes_variables
from probe._explain.location import forward_of
from probe._explain.program import Node, source, upstream
from probe._explain.replay import Outcome, Replayer
from probe._explain.step import Step, Variable
from probe._explain.suspects import Damage, inspect
from probe._findings.finding import Finding, Severity

# Rounding alone does these, so the noise that rounding gives is no excuse for them.
_MANTISSA_KINDS = ("integers-merged", "constant-lost")
# Sixteen-bit weights always round their updates a little; this much stops them learning.
_MOSTLY_LOST = 0.6


def explain_gradients(
    replayer: Replayer, native: Outcome, reference: Outcome, *, is_scaled: bool
) -> list[Finding]:
    inquiry = _Inquiry(replayer, native, reference, is_scaled)
    return inquiry.beyond_rounding() or inquiry.from_rounding() or inquiry.lesser_harm()


class _Inquiry:
    """Each question replays only what the earlier ones have not."""

    def __init__(
        self, replayer: Replayer, native: Outcome, reference: Outcome, is_scaled: bool
    ) -> None:
        self.replayer, self.step, self.is_scaled = replayer, replayer.step, is_scaled
        self.measured = harm.measure(self.step, native)
        self.exact = harm.measure(self.step, reference)
        self.errors = self._finite_errors(self.measured)

    def beyond_rounding(self) -> list[Finding]:
        limits = self._limits_above_noise(HARMFUL)
        if not limits:
            return []
        # Many models train well with their bias gradients summed in 16 bits, as CPUs do it.
        candidates = {node for node in self.step.halves if not _sums_a_bias(self.step, node)}
        # Faults can also hide in ops that each look fine beside their float32 twin.
        return self._blame(candidates & self.damage.keys(), limits, "error") or self._blame(
            candidates, limits, "warning"
        )

    def from_rounding(self) -> list[Finding]:
        harmed = {name: error for name, error in self.errors.items() if error > HARMFUL}
        harmed = _without_true_zeros(harmed, self.exact)
        if not any(self.noise.get(name, 0) * ABOVE_NOISE > HARMFUL for name in harmed):
            return []
        suspects = [node for node, damage in self.damage.items() if damage.kind in _MANTISSA_KINDS]
        opening = harm.describe_error(self.measured, harmed)
        findings = self._blame(suspects, dict.fromkeys(harmed, HARMFUL), "error")
        return findings or explain_cancellation(self.replayer, self.exact, harmed, opening)

    def lesser_harm(self) -> list[Finding]:
        limits = self._limits_above_noise(NOTICEABLE)
        return self._blame(self.damage, limits, "warning") if limits else []

    @cached_property
    def noise(self) -> dict[Quantity, float]:
        purpose = "measuring rounding noise"
        rounded = self.replayer.run(purpose, others=Precision.ROUNDED, update=False)
        return self._finite_errors(harm.measure(self.step, rounded))

    @cached_property
    def damage(self) -> dict[Node, Damage]:
        return inspect(self.replayer, update=False)

    def _finite_errors(self, measures: Measures) -> dict[Quantity, float]:
        return {n: e for n, e in harm.errors(measures, self.exact).items() if math.isfinite(e)}

    def _limits_above_noise(self, floor: float) -> dict[Quantity, float]:
        """The limit of each quantity that is over its limit."""
        limits = {
            name: max(floor, ABOVE_NOISE * self.noise.get(name, 0))
            for name, error in self.errors.items()
            if error > floor
        }
        return {name: limit for name, limit in limits.items() if self.errors[name] > limit}

    def _blame(
        self, candidates: Iterable[Node], limits: dict[Quantity, float], severity: Severity
    ) -> list[Finding]:
        harmed_by: dict[frozenset[Node], list[Quantity]] = {}

        def causes_harm(nodes: Collection[Node]) -> bool:
            outcome = self.replayer.run("narrowing down the cause", nodes, update=False)
            errors = harm.errors(harm.measure(self.step, outcome), self.exact)
            harmed = [name for name, limit in limits.items() if errors.get(name, 0) > limit]
            harmed_by[frozenset(nodes)] = harmed
            return bool(harmed)

        culprits = find_culprits(candidates, causes_harm, self.damage)
        if not culprits:
            return []
        harmed = {name: self.errors[name] for name in harmed_by.get(frozenset(culprits)) or limits}
        opening = harm.describe_error(self.measured, harmed)
        finding = accuse(
            self.step, culprits, self.damage, opening, severity=severity, is_scaled=self.is_scaled
        )
        return [finding]


def _sums_a_bias(step: Step, node: Node) -> bool:
    forward = forward_of(step, node)
    is_sum = node.origin.backward and node.type in ("BiasAddGrad", "Sum")
    operands = (source(value, ["Reshape", "Squeeze"]).node.type for value in forward.inputs)
    return is_sum and forward.type in ("BiasAdd", "AddV2") and "ReadVariableOp" in operands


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
    writers = [node for node in step.program.nodes if not node.bodies and _may_write(node)]
    feeding = upstream(value for node in writers for value in node.inputs)
    later = {*writers, *(value.node for value in feeding)} & step.halves
    later -= {value.node for value in step.behind_gradients}
    if not later:
        return []
    earlier = step.halves - later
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


def _may_write(node: Node) -> bool:
    return writes_variables(node) and not node.is_recording


def _blame_update(
    replayer: Replayer,
    earlier: frozenset[Node],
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
    damage = inspect(replayer)

    def causes_harm(nodes: Collection[Node]) -> bool:
        outcome = replayer.run("narrowing down the cause", earlier.union(nodes))
        now = harm.errors(harm.measure_updates(replayer, outcome, variables), exact)
        return any(now[name] > limit for name in harmed)

    later = step.halves - earlier
    culprits = find_culprits(later & damage.keys(), causes_harm, damage)
    culprits = culprits or find_culprits(later, causes_harm)
    if not culprits:
        return []
    opening = harm.describe_error(measured, harmed)
    return [accuse(step, culprits, damage, opening, severity="error" if lost else "warning")]
