"""Explain a loss, gradient or update that is finite but far from its float32 value."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable
from functools import cached_property

from probe._analysis.thresholds import ABOVE_NOISE, HARMFUL, MOSTLY_LOST, NOTICEABLE
from probe._explain.examination import Examination
from probe._explain.replay import measures
from probe._explain.replay.measures import Measures, Quantity
from probe._explain.rules.accusation import accuse
from probe._explain.rules.cancellation import explain_cancellation
from probe._explain.rules.compiled import soften_if_xla_hides
from probe._explain.search.blame import find_culprits
from probe._explain.search.nearness import sums_a_bias, without_true_zeros
from probe._explain.search.suspects import Damage, inspect
from probe._explain.trace.program import Node, is_half, upstream
from probe._explain.trace.step import Variable
from probe._findings.finding import Finding, Severity
from probe._tf.replay.kernels import Precision, writes_variables

# Rounding alone does these, so the noise that rounding gives is no excuse for them.
_MANTISSA_KINDS = ("integers-merged", "constant-lost")


def inaccurate_gradients(exam: Examination) -> list[Finding]:
    if not exam.step.halves or exam.is_broken:
        return []
    inquiry = _Inquiry(exam)
    found = inquiry.beyond_rounding() or inquiry.from_rounding() or inquiry.lesser_harm()
    return soften_if_xla_hides(exam, found)


class _Inquiry:
    """Each question replays only what the earlier ones have not."""

    def __init__(self, exam: Examination) -> None:
        self.exam, self.replayer, self.step = exam, exam.replayer, exam.step
        self.measured = measures.measure(self.step, exam.native)
        self.exact = measures.measure(self.step, exam.reference)
        self.errors = self._finite_errors(self.measured)

    def beyond_rounding(self) -> list[Finding]:
        limits = self._limits_above_noise(HARMFUL)
        if not limits:
            return []
        # Many models train well with their bias gradients summed in 16 bits, as CPUs do it.
        candidates = {node for node in self.step.halves if not sums_a_bias(self.step, node)}
        # Faults can also hide in ops that each look fine beside their float32 twin.
        return self._blame(candidates & self.damage.keys(), limits, "error") or self._blame(
            candidates, limits, "warning"
        )

    def from_rounding(self) -> list[Finding]:
        harmed = {name: error for name, error in self.errors.items() if error > HARMFUL}
        harmed = without_true_zeros(harmed, self.exact)
        if not any(self.noise.get(name, 0) * ABOVE_NOISE > HARMFUL for name in harmed):
            return []
        suspects = [node for node, damage in self.damage.items() if damage.kind in _MANTISSA_KINDS]
        findings = self._blame(suspects, dict.fromkeys(harmed, HARMFUL), "error")
        return findings or explain_cancellation(self.exam, self.measured, self.exact, harmed)

    def lesser_harm(self) -> list[Finding]:
        limits = self._limits_above_noise(NOTICEABLE)
        return self._blame(self.damage, limits, "warning") if limits else []

    @cached_property
    def noise(self) -> dict[Quantity, float]:
        purpose = "measuring rounding noise"
        rounded = self.replayer.run(purpose, others=Precision.ROUNDED, until="gradients")
        return self._finite_errors(measures.measure(self.step, rounded))

    @cached_property
    def damage(self) -> dict[Node, Damage]:
        return inspect(self.replayer, until="gradients")

    def _finite_errors(self, measured: Measures) -> dict[Quantity, float]:
        return {n: e for n, e in measures.errors(measured, self.exact).items() if math.isfinite(e)}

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
            outcome = self.replayer.run("narrowing down the cause", nodes, until="gradients")
            errors = measures.errors(measures.measure(self.step, outcome), self.exact)
            harmed = [name for name, limit in limits.items() if errors.get(name, 0) > limit]
            harmed_by[frozenset(nodes)] = harmed
            return bool(harmed)

        culprits = find_culprits(candidates, causes_harm, self.damage)
        if not culprits:
            return []
        harmed = {name: self.errors[name] for name in harmed_by.get(frozenset(culprits)) or limits}
        opening = measures.describe_error(self.step, self.measured, self.exact, harmed)
        finding = accuse(
            self.exam, culprits, self.damage, *opening, harmed=harmed, severity=severity
        )
        return [finding]


def lost_updates(exam: Examination) -> list[Finding]:
    """Keep the gradients as they are, and see what the ops after them lose."""
    step, replayer = exam.step, exam.replayer
    if exam.spoiled or exam.ruined:
        return []
    writers = [node for node in step.program.nodes if not node.bodies and _may_write(node)]
    feeding = upstream(value for node in writers for value in node.inputs)
    later = {*writers, *(value.node for value in feeding)} & step.halves
    later -= {value.node for value in step.behind_gradients}
    if all(node.type == "Cast" and not is_half(node.outputs[0].dtype) for node in later):
        return []
    earlier = step.halves - later
    native = replayer.run("replaying the update", step.halves)
    reference = replayer.run("replaying the update in float32", earlier)
    written = [v for v in reference.state if v.start.dtype.is_floating]
    written = [v for v in written if reference.state[v].shape == v.start.shape]
    for variables in ([v for v in written if v.trainable], [v for v in written if not v.trainable]):
        exact = measures.measure_updates(replayer, reference, variables)
        measured = measures.measure_updates(replayer, native, variables)
        harmed = {
            n: e for n, e in measures.errors(measured, exact).items() if HARMFUL < e < math.inf
        }
        if harmed:
            return _blame_update(exam, earlier, variables, measured, exact, harmed)
    return []


def _may_write(node: Node) -> bool:
    return writes_variables(node) and not node.is_recording


def _blame_update(
    exam: Examination,
    earlier: frozenset[Node],
    variables: list[Variable],
    measured: Measures,
    exact: Measures,
    harmed: dict[Quantity, float],
) -> list[Finding]:
    step, replayer = exam.step, exam.replayer
    # Metrics and optimizer slots matter only by what they do to the weights.
    weights = {v.name for v in variables if v.owner not in ("metric", "optimizer")}
    lost = {n: e for n, e in harmed.items() if e > MOSTLY_LOST and n.name in weights}
    limit, harmed = (MOSTLY_LOST, lost) if lost else (HARMFUL, harmed)
    damage = inspect(replayer)

    def causes_harm(nodes: Collection[Node]) -> bool:
        outcome = replayer.run("narrowing down the cause", earlier.union(nodes))
        now = measures.errors(measures.measure_updates(replayer, outcome, variables), exact)
        return any(now[name] > limit for name in harmed)

    later = step.halves - earlier
    culprits = find_culprits(later & damage.keys(), causes_harm, damage)
    culprits = culprits or find_culprits(later, causes_harm)
    if not culprits:
        return []
    opening = measures.describe_error(step, measured, exact, harmed)
    severity: Severity = "error" if lost else "warning"
    return [accuse(exam, culprits, damage, *opening, harmed=harmed, severity=severity)]
