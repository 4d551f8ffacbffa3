"""Making a plan: judge the policy as it is, choose float32 layers, and run the result."""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import tensorflow as tf

from probe._core.formats import TARGETS
from probe._core.progress import Progress
from probe._explain.engine.replayer import Replayer
from probe._explain.evidence.examination import Examination
from probe._explain.mend.search import must_stay_wide
from probe._explain.wording.writer import findings_of
from probe._findings.finding import Findings
from probe._keras import keras_parts
from probe._tf.plan.agreement import Errors, Reference
from probe._tf.plan.boundaries import Boundaries
from probe._tf.plan.contents import POLICIES, SAVES_CASTS, Contents
from probe._tf.plan.layout import Layout, install, under_policy
from probe._tf.plan.ranges import Ranges
from probe._tf.plan.result import Plan
from probe._tf.plan.saving_casts import between_wide
from probe._tf.plan.task import Task, make_task
from probe._tf.plan.tree import OUTSIDE, Tree
from probe._tf.plan.trial import RunError, Trial
from probe._tf.plan.work import matrix_work
from probe._tf.private.names import PLANS
from probe._tf.replay.capture import capture
from probe._tf.replay.errors import summary
from probe._tf.replay.kernels import true_float32
from probe._tf.replay.traced import Traced


def plan(
    model: Any,
    *batch: Any,
    loss: Callable[..., Any] | None = None,
    policy: Any = "mixed_float16",
    progress: bool | None = None,
) -> Plan:
    """Say whether `policy` is safe for a Keras model, and if not, which layers need float32.

    `loss` is a function of the batch that calls the model and gives a scalar. Without it the
    compiled loss is used, with `batch` as `x, y` and optionally `sample_weight`. With neither, the
    outputs are compared. The model may be built in any policy, and is left unchanged.

    `progress` shows each stage on stderr. By default that starts once the call is slow.
    """
    keras_parts.require_keras_layer(model)
    PLANS.require()
    name = getattr(policy, "name", policy)
    if name not in POLICIES:
        raise ValueError(f"policy must be {' or '.join(map(repr, POLICIES))}, not {name!r}")
    if not tf.executing_eagerly():
        raise RuntimeError("A plan cannot be made inside a tf.function; call this outside it.")
    task = make_task(model, batch, loss)
    with Progress("probe.plan", progress) as shown, np.errstate(all="ignore"), true_float32():
        try:
            return Plan(_Planner(task, name, shown).make())
        except RunError as error:
            raise ValueError(f"The model does not run on this batch. {error}") from error


class _Planner:
    def __init__(self, task: Task, policy: str, progress: Progress) -> None:
        self.task, self.policy, self.progress = task, policy, progress
        self.half = policy.removeprefix("mixed_")
        if not task.model.built:
            capture(task.compute, task.batch)
        self.tree = Tree(task.model)
        self.boundaries = Boundaries(self.tree, under_policy(self.tree, self.half), self.half)
        self.reasons: dict[int, str] = {}
        """The groups chosen for float32."""
        self._results: dict[Layout, Errors] = {}
        self._shares: dict[Layout, float | None] = {}

    def make(self) -> Contents:
        widest = self._trace_widest()
        self.boundaries = Boundaries(self.tree, self.boundaries.base, self.half, widest.calls.made)
        widest_layout = widest.layout
        try:
            self.reference = Reference(widest, TARGETS[self.half], self.task.has_loss)
        except RunError:
            if (refusal := self._no_plan(widest_layout, None)).findings:
                return refusal
            raise
        if not self.reference.is_finite:
            return self._no_plan(widest_layout, None)
        self.mistakes = Findings(widest.mistakes())
        del widest

        self.first = self._trace_narrowest()
        self.ranges = Ranges(self.first, self.boundaries, TARGETS[self.half])
        if self.reasons:
            before = Errors(math.inf, None, "the model raises an error")
        else:
            before = self._run(frozenset())
        self.reasons |= self.ranges.too_large() if before.fault else self.ranges.nearly_too_large()
        if not (before.fault or self.reasons):
            return self._verified(before)
        if not self._search() or self._run(frozenset(self.reasons)).fault:
            return self._no_plan(widest_layout, before)
        return self._verified(before)

    def _trace(self, layout: Layout, purpose: str) -> Trial:
        self.progress.stage(purpose)
        return Trial(self.task, self.tree, layout, self.progress)

    def _trace_widest(self) -> Trial:
        """All in float32, but for code that is written for 16 bits alone."""
        boundaries, first_error = self.boundaries, None
        wide = set(boundaries.groups)
        is_mixed = any(layer.compute_dtype in TARGETS for layer in self.tree.layers)
        while True:
            layout = boundaries.layout(wide, half_outputs=OUTSIDE not in wide)
            trial = self._trace(layout, "tracing the model in float32")
            if not trial.error:
                break
            first_error = first_error or trial.error
            culprit = boundaries.leaders[trial.calls.raised_in]
            if not is_mixed or culprit not in wide:
                message = f"The model cannot be traced on this batch. {summary(first_error)}"
                raise ValueError(message) from first_error
            wide.remove(culprit)
        if not trial.calls.made:
            raise ValueError(
                "loss never calls the model. It is a function of the batch, such as "
                "lambda x, y: loss_fn(y, model(x, training=True))"
            )
        if not trial.step.losses:
            raise ValueError("The model gives no floating-point output to compare. Pass loss=.")
        self.half_outputs = OUTSIDE not in wide
        self.stuck = {n for n in self.tree if boundaries.leaders[n] not in wide}
        return trial

    def _trace_narrowest(self) -> Trial:
        """The policy as it is, but for code that is written for float32 alone."""
        boundaries = self.boundaries
        while True:
            trial = self._trace(self._layout(self.reasons), f"tracing it under {self.policy}")
            if not trial.error:
                return trial
            number = trial.calls.raised_in
            suspects = [number, *self.tree.within(max(number, 0)), *self.tree]
            groups = (boundaries.leaders[suspect] for suspect in suspects)
            culprit = next((g for g in groups if g not in self.reasons), None)
            if culprit is None:
                raise RunError(summary(trial.error))
            self.reasons[culprit] = f"in {self.half} it raises {summary(trial.error)[:-1]}"

    def _layout(self, wide: Collection[int]) -> Layout:
        return self.boundaries.layout(wide, half_outputs=self.half_outputs)

    def _scale(self, wide: Collection[int]) -> float:
        return self.ranges.loss_scale(self.boundaries.closed(wide))

    def _run(self, wide: frozenset[int]) -> Errors:
        """Give the model itself this plan, and run it."""
        layout = self._layout(wide)
        if layout not in self._results:
            trial = self.first
            if layout != trial.layout:
                trial = self._trace(layout, "tracing the planned model")
            try:
                if trial.error:
                    raise RunError(summary(trial.error)[:-1])
                purpose = "running the planned model" if wide else f"running it under {self.policy}"
                errors = self.reference.judge(trial.run(purpose, self._scale(wide)))
            except RunError as error:
                errors = Errors(math.inf, None, f"the model raises {error}")
            self._results[layout] = errors
            if not errors.fault:
                work = matrix_work(trial)
                narrow = sum(count for node, count in work.items() if node.is_half)
                self._shares[layout] = narrow / work.total() if work else None
        return self._results[layout]

    def _rehearse(self, wide: frozenset[int]) -> str:
        """As `_run`, from the one trace. It is much quicker, and misses the casts at boundaries."""
        closed = self.boundaries.closed(wide)
        native = [n for group, ns in self.ranges.nodes.items() if group not in closed for n in ns]
        try:
            found = self.first.replay("narrowing down the layers", self._scale(wide), native)
        except RunError as error:
            return f"the model raises {error}"
        return self.reference.judge(found).fault

    def _search(self) -> bool:
        boundaries = self.boundaries
        work: collections.Counter[int] = collections.Counter()
        for node, count in matrix_work(self.first).items():
            work[boundaries.leaders[self.first.owner(node)]] += count
        stuck = {boundaries.leaders[number] for number in self.stuck}
        stuck |= {OUTSIDE} if self.half_outputs else set()
        self.reasons = {g: why for g, why in self.reasons.items() if g not in stuck}
        candidates = sorted(set(boundaries.groups) - stuck, key=lambda g: (-work[g], g))

        def completed(wide: Collection[int]) -> frozenset[int]:
            closed = boundaries.closed(wide)
            free = between_wide(boundaries, self.first.calls.made, closed, {*work, *stuck})
            return frozenset(closed | free)

        def extend(fault: Callable[[frozenset[int]], str]) -> bool:
            culprits = must_stay_wide(candidates, self.reasons, fault)
            for group, harm in (culprits or {}).items():
                self.reasons[group] = f"with it in {self.half}, {harm}"
            return culprits is not None

        extend(functools.cache(self._rehearse))
        if not extend(lambda wide: self._run(completed(wide)).fault):
            return False
        closed = boundaries.closed(self.reasons)
        for group in completed(closed) - self.reasons.keys():
            is_needed = group in closed
            self.reasons[group] = "it holds a float32 layer" if is_needed else SAVES_CASTS
        return True

    def _verified(self, before: Errors) -> Contents:
        wide, boundaries = frozenset(self.reasons), self.boundaries
        layout = self._layout(wide)
        chosen = [
            number
            for number in self.tree
            if number in boundaries.callers and boundaries.base[number].dtype == self.half
        ]
        return Contents(
            policy=self.policy,
            layers=tuple(self.tree.descriptions),
            layout=layout,
            reasons={
                number: self.reasons[boundaries.leaders[number]]
                for number in [*chosen, OUTSIDE]
                if boundaries.leaders[number] in wide
            },
            has_loss=self.task.has_loss,
            before=before,
            after=self._run(wide),
            loss_scale=self._scale(wide) if self.task.has_loss else None,
            half_share=self._shares[layout],
            findings=self.mistakes,
        )

    def _no_plan(self, widest: Layout, before: Errors | None) -> Contents:
        """`before` is None where float32 fails too."""
        self.progress.stage("explaining why no plan can help")
        with install(self.tree, widest):
            step = Traced(capture(self.task.unscaled_step(), self.task.batch)).step
            found = findings_of(Examination(Replayer(step, self.progress)))
        # What does measured harm goes before any other mistake.
        harms = [finding for finding in found if finding.symptom]
        others = [f for f in found if not f.symptom and f.kind != "not-replayed"]
        if before is None:
            obstacle = "float32 fails too"
        elif harms and harms[0].cause and not harms[0].cause.layer:
            obstacle = "the fault is in the loss function"
        else:
            obstacle = "the fault stays with every layer in float32"
        return Contents(
            policy=self.policy,
            layers=tuple(self.tree.descriptions),
            layout=self.boundaries.base,
            reasons={},
            has_loss=self.task.has_loss,
            before=before,
            obstacle=obstacle,
            findings=Findings(harms + others),
        )
