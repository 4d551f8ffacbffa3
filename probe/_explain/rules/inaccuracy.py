"""Explain a loss, gradient or update that is finite, but far from what a wider format gives."""

from __future__ import annotations

import math
from collections.abc import Collection
from functools import cached_property

from probe._explain.engine import measures
from probe._explain.engine.framework import Precision
from probe._explain.engine.measures import LOSS, Quantity
from probe._explain.engine.replayer import Result
from probe._explain.evidence.blame import blame, blame_suspects, first_to_harm
from probe._explain.evidence.cancellation import find_cancellation
from probe._explain.evidence.damage import inspect
from probe._explain.evidence.examination import Examination, Replays
from probe._explain.limits import ABOVE_NOISE, CONVERGED_LOSS, HARMFUL, MOSTLY_LOST, NOTICEABLE
from probe._explain.mend.judging import sums_a_bias
from probe._explain.mend.remedies import best_of
from probe._explain.program.graph import FORMATS, HALVES, Node, upstream
from probe._explain.program.traits import Does
from probe._explain.rules.diagnosis import Diagnosis, Seen, advice, seen_error
from probe._explain.rules.precision import accuse, softened_if_hidden, widen
from probe._explain.rules.root_causes import stable_forms
from probe._explain.wording.phrase import say
from probe._findings.kinds import Severity

# Rounding alone does these, so the noise that rounding gives is no excuse for them.
_OF_MANTISSA = ("integers-merged", "constant-lost")


def inaccurate_in_16_bits(exam: Examination) -> list[Diagnosis]:
    if not exam.step.halves or exam.is_broken or exam.is_accurate:
        return []
    inquiry = _Inquiry(exam, exam)
    found = (
        inquiry.beyond_rounding() or inquiry.from_rounding(_OF_MANTISSA) or inquiry.lesser_harm()
    )
    return softened_if_hidden(exam, found)


def inaccurate_in_float32(exam: Examination) -> list[Diagnosis]:
    """What float32 gets wrong too shows only against float64."""
    if exam.is_broken or exam.is_accurate:
        return []
    if exam.reference.missing or exam.finer.reference.missing:
        return []
    if exam.step.is_scored and measures.norm(exam.finer.exact.get(LOSS, [])) < CONVERGED_LOSS:
        return []
    found = _Inquiry(exam, exam.finer).from_rounding((*_OF_MANTISSA, "accumulation", "underflow"))
    return [each for each in found if each.severity != "note"]


class _Inquiry:
    """Each question replays only what the earlier ones have not."""

    def __init__(self, exam: Examination, replays: Replays) -> None:
        self.exam, self.replays, self.replayer = exam, replays, replays.replayer
        self.errors = {name: e for name, e in replays.errors.items() if math.isfinite(e)}

    def beyond_rounding(self) -> list[Diagnosis]:
        if not (limits := self._limits_above_noise(HARMFUL)):
            return []
        # Many models train well with their bias gradients summed in 16 bits, as CPUs do it.
        among = {node for node in self.replayer.narrow if not sums_a_bias(node)}
        # Faults can also hide in ops that each look fine beside their float32 twin.
        return self._blame(among, limits, "error") or self._blame(among, limits, "warning", True)

    def from_rounding(self, kinds: Collection[str]) -> list[Diagnosis]:
        harmed = {name: error for name, error in self.errors.items() if error > HARMFUL}
        harmed = measures.without_true_zeros(harmed, self.replays.exact)
        if not any(self._noise.get(name, 0) * ABOVE_NOISE > HARMFUL for name in harmed):
            return []
        among = {node for node, damage in self.replays.damage.items() if damage.kind in kinds}
        found = self._blame(among, dict.fromkeys(harmed, HARMFUL), "error")
        return found or self._cancellation(harmed)

    def lesser_harm(self) -> list[Diagnosis]:
        limits = self._limits_above_noise(NOTICEABLE)
        return self._blame(self.replayer.narrow, limits, "warning") if limits else []

    @cached_property
    def _noise(self) -> dict[Quantity, float]:
        """What the narrow mantissa alone costs. In float32 there is little else."""
        if self.replayer.is_finer:
            return self.errors
        rounded = self.replayer.run(
            "measuring rounding noise", others=Precision.ROUNDED, until="gradients"
        )
        return {
            name: error for name, error in self._errors_of(rounded).items() if math.isfinite(error)
        }

    def _errors_of(self, outcome: Result) -> dict[Quantity, float]:
        return measures.errors(measures.measure(self.exam.step, outcome), self.replays.exact)

    def _over(self, limits: dict[Quantity, float], outcome: Result) -> list[Quantity]:
        errors = self._errors_of(outcome)
        return [name for name, limit in limits.items() if errors.get(name, 0) > limit]

    def _seen(self, harmed: dict[Quantity, float]) -> Seen:
        return seen_error(
            self.replays.measured, self.replays.exact, harmed, self.replayer.wide_name
        )

    def _limits_above_noise(self, floor: float) -> dict[Quantity, float]:
        """The limit of each quantity that is over its limit."""
        over = (name for name, error in self.errors.items() if error > floor)
        limits = {name: max(floor, ABOVE_NOISE * self._noise.get(name, 0)) for name in over}
        return {name: limit for name, limit in limits.items() if self.errors[name] > limit}

    def _blame(
        self,
        among: set[Node] | frozenset[Node],
        limits: dict[Quantity, float],
        severity: Severity,
        any_op: bool = False,
    ) -> list[Diagnosis]:
        harmed_by: dict[frozenset[Node], list[Quantity]] = {}

        def harms(nodes: Collection[Node]) -> bool:
            outcome = self.replayer.run("narrowing down the cause", nodes, until="gradients")
            return bool(harmed_by.setdefault(frozenset(nodes), self._over(limits, outcome)))

        damage = self.replays.damage
        culprits = first_to_harm(among, harms) if any_op else blame_suspects(among, damage, harms)
        if not culprits:
            return []
        harmed = {name: self.errors[name] for name in harmed_by.get(frozenset(culprits)) or limits}
        is_finer = self.replayer.is_finer
        return [
            accuse(
                self.exam,
                culprits,
                damage,
                self._seen(harmed),
                harmed,
                severity=severity,
                is_finer=is_finer,
            )
        ]

    def _cancellation(self, harmed: dict[Quantity, float]) -> list[Diagnosis]:
        limits = dict.fromkeys(harmed, HARMFUL)
        found = find_cancellation(self.replayer, lambda outcome: bool(self._over(limits, outcome)))
        if not found:
            return []
        node, origin, seen = found.node, found.origin, self._seen(harmed)
        is_difference = (
            node.does(Does.ADDS | Does.SUBTRACTS) and found.result_size < found.operand_size
        )
        form = self.replayer.narrow_format(origin.narrowest or "float32")
        why = [say("cancels" if is_difference else "magnifies", found=found)]
        why += [say("first_lost", op=origin, form=form)] * (origin is not node)
        then = None if origin is node else node
        if found.is_converged:
            why = [say("converged"), *filter(None, [seen.measured]), *why]
            return [
                Diagnosis(
                    "note", "cancellation", origin, why, advice("wide_between"), magnified_by=then
                )
            ]
        fix = best_of(self.exam, stable_forms(node), harmed)
        if not fix or not fix.is_verified:
            subject = say("this_op" if origin is node else "the_first")
            fix = widen(self.exam, [origin, node], harmed, subject, is_finer=self.replayer.is_finer)
            fix = fix.adding(say("or_centre"))
        return [Diagnosis("error", "cancellation", origin, why, fix, seen, magnified_by=then)]


def lost_updates(exam: Examination) -> list[Diagnosis]:
    """Keep the gradients as they are, and see what the ops after them lose."""
    step, replayer = exam.step, exam.replayer
    writers = [node for nodes in step.writers.values() for node in nodes if not node.is_recording]
    feeding = upstream(value for node in writers for value in node.inputs)
    later = {*writers, *(value.node for value in feeding)} & step.halves
    later -= {value.node for value in step.behind_gradients}
    is_exact = all(node.does(Does.CASTS) and node.outputs[0].dtype not in HALVES for node in later)
    if is_exact or exam.spoiled or exam.ruined:
        return []
    earlier = step.halves - later
    native = replayer.run("replaying the update", step.halves)
    reference = replayer.run("replaying the update in float32", earlier)
    written = [
        v for v, x in reference.state.items() if v.dtype in FORMATS and x.shape == v.start.shape
    ]
    for variables in ([v for v in written if v.trainable], [v for v in written if not v.trainable]):
        measured, exact = (
            measures.measure_updates(replayer, r, variables) for r in (native, reference)
        )
        harmed = {
            n: e for n, e in measures.errors(measured, exact).items() if HARMFUL < e < math.inf
        }
        if harmed:
            break
    else:
        return []
    # Metrics and optimizer slots matter only by what they do to the weights.
    weights = {v.name for v in variables if v.owner not in ("metric", "optimizer")}
    lost = {name: e for name, e in harmed.items() if e > MOSTLY_LOST and name.name in weights}
    limit, harmed = (MOSTLY_LOST, lost) if lost else (HARMFUL, harmed)

    def harms(nodes: Collection[Node]) -> bool:
        outcome = replayer.run("narrowing down the cause", earlier.union(nodes))
        now = measures.errors(measures.measure_updates(replayer, outcome, variables), exact)
        return any(now[name] > limit for name in harmed)

    damage = inspect(replayer)
    culprits, seen = blame(later, damage, harms), seen_error(measured, exact, harmed, "float32")
    severity: Severity = "error" if lost else "warning"
    return [accuse(exam, culprits, damage, seen, harmed, severity=severity)] if culprits else []
