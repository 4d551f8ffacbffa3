"""The replays of one step that the rules share. Each is made when it is first asked for."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

from probe._explain.replay import measures
from probe._explain.replay.measures import Quantity
from probe._explain.replay.replayer import Replayer, Result, Until
from probe._explain.search.breakage import Breakage, find_breakage
from probe._explain.search.scales import Scale, Settled, back_off, find_scales, restart_collapsed
from probe._explain.search.sizes import Sizes
from probe._explain.search.stand_ins import stand_ins
from probe._explain.search.targets import bounded_values
from probe._explain.trace.program import Value, downstream, upstream
from probe._explain.trace.step import Variable
from probe._storage.run_data import RunData
from probe._tf.peaks import peaks_of
from probe._tf.replay.kernels import is_finite


class Examination:
    """`history` is the run that the step belongs to, as its step `at_step`, if that is known."""

    def __init__(
        self,
        replayer: Replayer,
        history: RunData | None = None,
        at_step: int = 0,
        until: Until = "nan or end",
    ) -> None:
        step = self.step = replayer.step
        self.history, self.at_step = history, at_step
        self.has_plan: Callable[[], bool] | None = None
        """Whether `probe.plan` mends the step. None where a plan would not judge the same step."""
        self.stand_ins = stand_ins(step)
        self.restarted, self.fallen_scales = restart_collapsed(replayer.changed(self.stand_ins))
        outputs = step.layer_outputs.keys() & step.learned
        self.layer_sizes = Sizes(upstream(outputs, lambda v: v.node.type.startswith("Identity")))
        self.bounded = bounded_values(step)
        watch = [*step.model_outputs, *(bounded.value for bounded in self.bounded)]
        self.as_written = self.restarted.run(
            "replaying the step",
            step.halves,
            observer=self.layer_sizes,
            watch=watch,
            until=until,
            keep_state=False,
        )
        """At the step's own loss scale."""

    @cached_property
    def scales(self) -> list[Scale]:
        is_half = any(f.node.half for o in self.step.objectives for f in o.factors)
        # A scale in 16 bits may itself have overflowed.
        exact = is_half and self.restarted.run("replaying it in float32", until="loss")
        return find_scales(self.restarted, exact or self.as_written)

    @property
    def is_scaled(self) -> bool:
        return self.is_scale_measured or any(scale.value > 1 for scale in self.scales)

    @property
    def is_scale_measured(self) -> bool:
        return any(peaks_of(scaler.optimizer) for scaler in self.step.scalers)

    @cached_property
    def settled(self) -> Settled:
        spoiled = measures.non_finite(measures.measure(self.step, self.as_written))
        if spoiled and measures.LOSS not in spoiled and self.scales:
            return back_off(self.restarted, self.scales)
        return Settled(self.restarted, self.as_written)

    @property
    def replayer(self) -> Replayer:
        """At a loss scale that is not itself the trouble."""
        return self.settled.replayer

    @property
    def native(self) -> Result:
        return self.settled.native

    @cached_property
    def reference(self) -> Result:
        return self.replayer.run("replaying it in float32", until="gradients")

    @cached_property
    def spoiled(self) -> list[Quantity]:
        """The loss and the gradients that are not finite."""
        return measures.non_finite(measures.measure(self.step, self.native))

    @cached_property
    def is_broken(self) -> bool:
        """A loss that overflows does no harm while it is unread, and its gradients are right."""
        step = self.step
        has_gradients = any(self.native.get(g.values) is not None for g in step.gradients)
        if self.spoiled != [measures.LOSS] or not has_gradients:
            return bool(self.spoiled)
        is_read = not downstream(step.losses).isdisjoint(step.returned)
        return is_read or measures.is_spoiled(step, self.reference)

    @cached_property
    def ruined(self) -> list[Variable]:
        """The variables that the step turns inf or NaN."""
        return measures.newly_non_finite(self.replayer, self.native)

    @cached_property
    def breakage(self) -> Breakage:
        """What makes the loss non-finite; failing that a gradient; failing that a variable."""
        step, replayer = self.step, self.replayer

        def among(values: list[Value], result: Result) -> list[Any]:
            tensors = (tensor for tensor in map(result.get, values) if tensor is not None)
            return [tensor for tensor in tensors if not is_finite(measures.scored(step, tensor))]

        def in_state(result: Result) -> list[Any]:
            return [result.state[v] for v in measures.newly_non_finite(replayer, result)]

        if measures.LOSS in self.spoiled:
            return find_breakage(replayer, partial(among, step.losses), "loss")
        if self.spoiled:
            parts = [value for gradient in step.gradients for value in gradient.parts]
            return find_breakage(replayer, partial(among, parts), "gradients")
        return find_breakage(replayer, in_state, "end")
