"""The replays of one step that the rules share. Each is made when it is first asked for."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property, partial

import numpy as np

from probe._explain.engine import measures
from probe._explain.engine.measures import LOSS, Measures, Quantity
from probe._explain.engine.replayer import Replayer, Result, Until
from probe._explain.engine.scales import Scale, Settled, at_sound_scale, back_off, find_scales
from probe._explain.evidence.breakage import Breakage, find_breakage
from probe._explain.evidence.damage import Damage, inspect
from probe._explain.evidence.growth import Sizes
from probe._explain.evidence.wraps import Wraps
from probe._explain.limits import LARGE_STEP, NOTICEABLE
from probe._explain.program.graph import FORMATS, Node, Tensor, Value, downstream, upstream
from probe._explain.program.step import Step, Variable
from probe._explain.program.traits import Does
from probe._storage.run_data import RunData

_STAND_IN_STDDEV = 0.05


class Replays:
    """`as_written` is at the scale that `given` has. The rest is at one that does not overflow."""

    def __init__(
        self, given: Replayer, as_written: Result | None = None, until: Until = "gradients"
    ) -> None:
        self.step, self.given, self.until = given.step, given, until
        self.as_written = as_written or given.run(
            "trying a fix",
            given.narrow,
            until="loss" if until == "loss" else "nan or end",
            keep_state=False,
        )

    @property
    def is_large(self) -> bool:
        return len(self.step.nodes) > LARGE_STEP

    @cached_property
    def scales(self) -> list[Scale]:
        is_half = any(f.node.is_half for o in self.step.objectives for f in o.factors)
        # A scale in 16 bits may itself have overflowed.
        return find_scales(self.given, self.given.run_wide("loss") if is_half else self.as_written)

    @cached_property
    def settled(self) -> Settled:
        spoiled = measures.non_finite(measures.measure(self.step, self.as_written))
        if spoiled and LOSS not in spoiled and self.scales:
            return back_off(self.given, self.scales)
        return Settled(self.given, self.as_written)

    @property
    def scale(self) -> float:
        return self.settled.safe or max((scale.value for scale in self.scales), default=1.0)

    @property
    def replayer(self) -> Replayer:
        return self.settled.replayer

    @property
    def native(self) -> Result:
        return self.settled.native

    @cached_property
    def reference(self) -> Result:
        return self.replayer.run_wide(self.until) if self.replayer.narrow else self.native

    @cached_property
    def finer(self) -> Replays:
        """Of float32 against float64."""
        return Replays(
            self.replayer.but(is_finer=True, widened=frozenset()), self.reference, self.until
        )

    @cached_property
    def measured(self) -> Measures:
        return measures.measure(self.step, self.native)

    @cached_property
    def exact(self) -> Measures:
        return measures.measure(self.step, self.reference)

    @cached_property
    def errors(self) -> dict[Quantity, float]:
        return measures.errors(self.measured, self.exact)

    @cached_property
    def spoiled(self) -> list[Quantity]:
        """The loss and the gradients that are not finite."""
        return measures.non_finite(self.measured)

    @cached_property
    def is_broken(self) -> bool:
        """A loss that overflows does no harm while it is unread, and its gradients are right."""
        if self.spoiled != [LOSS] or len(self.measured) == 1:
            return bool(self.spoiled)
        is_read = not downstream(self.step.losses).isdisjoint(self.step.returned)
        return is_read or bool(measures.non_finite(self.exact))

    @cached_property
    def ruined(self) -> list[Variable]:
        """The variables that the step turns inf or NaN."""
        return measures.newly_non_finite(self.replayer, self.native)

    @cached_property
    def damage(self) -> dict[Node, Damage]:
        return inspect(
            self.replayer, "loss" if LOSS in self.spoiled and self.is_broken else self.until
        )

    @cached_property
    def breakage(self) -> Breakage:
        """What makes the loss non-finite; failing that a gradient; failing that a variable."""
        step, replayer = self.step, self.replayer

        def among(values: list[Value], result: Result) -> list[Tensor]:
            tensors = (tensor for tensor in map(result.get, values) if tensor is not None)
            return [x for x in tensors if not measures.is_finite(measures.scored(step, x))]

        def in_state(result: Result) -> list[Tensor]:
            return [result.state[v] for v in measures.newly_non_finite(replayer, result)]

        if LOSS in self.spoiled:
            return find_breakage(replayer, partial(among, step.losses), "loss")
        if self.spoiled:
            return find_breakage(replayer, partial(among, step.gradient_parts), "gradients")
        return find_breakage(replayer, in_state, "end")


class Examination(Replays):
    """`history` is the run that the step belongs to, as its step `at_step`, if that is known.

    `has_plan` tells whether `probe.plan` mends the step, where a plan would judge the same step.
    """

    def __init__(
        self,
        replayer: Replayer,
        history: RunData | None = None,
        at_step: int = 0,
        has_plan: Callable[[], bool] | None = None,
    ) -> None:
        step = replayer.step
        self.history, self.at_step, self.has_plan = history, at_step, has_plan
        self.stand_ins = _stand_ins(step)
        given = at_sound_scale(replayer.but(starts=self.stand_ins))
        outputs = step.layer_outputs.keys() & step.learned
        self.layer_sizes = Sizes(upstream(outputs, lambda value: value.node.does(Does.COPIES)))
        self.wraps = Wraps(given)
        as_written = given.run(
            "replaying the step",
            step.halves,
            observers=[self.layer_sizes, self.wraps],
            watch=[*step.model_outputs, *(bounded.value for bounded in step.framework.bounded)],
            until="nan or end",
            keep_state=False,
        )
        super().__init__(given, as_written)

    @cached_property
    def is_accurate(self) -> bool:
        """One replay, with every op a format wider, spares a healthy step the others."""
        finer = self.replayer.but(is_finer=True)
        wider = finer.run("replaying it in wider formats", self.step.halves, until="gradients")
        errors = measures.errors(self.measured, measures.measure(self.step, wider))
        return not wider.missing and max(errors.values(), default=0) <= NOTICEABLE


def freed_of_the_past(replayer: Replayer) -> Replayer:
    return at_sound_scale(replayer.but(starts=_stand_ins(replayer.step)))


def spoiled_values(step: Step, variable: Variable) -> np.ndarray:
    """A mask holds -inf on purpose, and a running minimum or maximum starts at inf."""
    array = step.framework.kernels.array(variable.start)
    if measures.is_finite(array) or not variable.is_statistic:
        return ~np.isfinite(array)
    reached = downstream([variable.parameter], lambda v: v.node.does(Does.MOVES | Does.CASTS))
    if any(value.node.does(Does.CLAMPS) for value in reached):
        return np.isnan(array)
    return ~np.isfinite(array) & ((variable in step.writers) | (array != -np.inf))


def _stand_ins(step: Step) -> dict[Variable, Tensor]:
    """Variables that are already inf or NaN would hide the cause."""
    rng, kernels, starts = np.random.default_rng(0), step.framework.kernels, {}
    for variable in step.variables:
        is_known = (variable.trainable or variable.owner) and variable.dtype in FORMATS
        if is_known and (spoiled := spoiled_values(step, variable)).any():
            small = rng.normal(0, _STAND_IN_STDDEV, spoiled.shape)
            stand_in = small if variable.trainable else variable.is_statistic
            repaired = np.where(spoiled, stand_in, kernels.array(variable.start))
            starts[variable] = kernels.tensor(repaired, variable.dtype)
    return starts
