"""Interpret a step on copies of its variables, with any subset of its ops in a wider format."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

from probe._core.formats import Format
from probe._core.progress import Progress
from probe._explain.engine.framework import Kernels, NotRunnable, OpFailed, Precision
from probe._explain.limits import MOST_ROUNDS
from probe._explain.program.changes import Change
from probe._explain.program.graph import FLOAT32, FORMATS, HALVES, Body, Node, Tensor, Value
from probe._explain.program.step import Gradient, Step, Variable
from probe._explain.program.traits import Does
from probe._explain.wording.phrase import Phrase, say

_SMALL_VARIABLE = 4096


class Event(NamedTuple):
    """One run of one op. `results` may be changed in place. Variables appear as their values."""

    node: Node
    inputs: list[Tensor]
    dtypes: list[str]
    results: list[Tensor]
    written: list[Variable]
    array: Callable[[Tensor], np.ndarray]

    def operand(self, index: int | None = None) -> np.ndarray:
        return self.array(self.inputs[self.node.traits.operand if index is None else index])

    def result(self) -> np.ndarray:
        return self.array(self.results[0])

    def operands(self) -> Iterator[tuple[int, np.ndarray]]:
        """Those in floating point."""
        return ((i, self.operand(i)) for i, dtype in enumerate(self.dtypes) if dtype in FORMATS)

    def typed_results(self) -> Iterator[tuple[Tensor, str]]:
        dtypes = [*(v.dtype for v in self.node.outputs), *(v.dtype for v in self.written)]
        return zip(self.results, dtypes, strict=True)


class Missing(NamedTuple):
    """Stands in for a value that `node` could not give, and for everything computed from it."""

    node: Node
    reason: Phrase
    event: Event | None = None


Observer = Callable[[Event], None]
Until = Literal["loss", "gradients", "end", "nan or end"]
"""How far a replay goes. Past a NaN loss there is only more NaN to see."""


@dataclass
class Result:
    """The watched values, and the variables that were written."""

    values: dict[Value, Any] = field(default_factory=dict)
    state: dict[Variable, Tensor] = field(default_factory=dict)
    forgotten: set[Variable] = field(default_factory=set)
    raised: Missing | None = None
    gradients: dict[Gradient, Tensor] = field(default_factory=dict)
    """Of a step with changes, whose traced backward pass no longer holds."""

    def get(self, value: Value | None) -> Tensor:
        """A watched tensor; None if its branch was not taken or it could not be computed."""
        tensor = self.values.get(value) if value else None
        return None if isinstance(tensor, Missing) else tensor

    @property
    def missing(self) -> Missing | None:
        return next((x for x in self.values.values() if isinstance(x, Missing)), None)


@dataclass(frozen=True)
class Replayer:
    """Replays from the state as found, except for `starts` (variables) and `forced` (values).

    It tells 16 bits from float32, or if it `is_finer`, float32 from float64. The `widened` ops run
    in the wider format, whatever a replay asks.
    """

    step: Step
    progress: Progress
    starts: dict[Variable, Tensor] = field(default_factory=dict)
    forced: dict[Value, Tensor] = field(default_factory=dict)
    widened: frozenset[Node] = frozenset()
    changes: tuple[Change, ...] = ()
    is_finer: bool = False

    @property
    def kernels(self) -> Kernels:
        kernels = self.step.framework.kernels
        return kernels.finer if self.is_finer else kernels

    @property
    def narrow(self) -> frozenset[Node]:
        """The ops that it can run either way."""
        return self.step.singles if self.is_finer else self.step.halves

    @property
    def wide_name(self) -> str:
        return "float64" if self.is_finer else "float32"

    def narrow_format(self, dtype: str) -> Format | None:
        if self.is_finer:
            return FLOAT32 if dtype in (*HALVES, "float32") else None
        return FORMATS[dtype] if dtype in HALVES else None

    def start_of(self, variable: Variable) -> Tensor:
        return self.starts.get(variable, variable.start)

    def but(self, **fields: Any) -> Replayer:
        """`starts` and `forced` add to those that it has."""
        for name in fields.keys() & {"starts", "forced"}:
            fields[name] = getattr(self, name) | fields[name]
        return dataclasses.replace(self, **fields)

    def run(
        self,
        purpose: str,
        narrow: Collection[Node] = (),
        *,
        others: Precision = Precision.WIDE,
        observers: Sequence[Observer] = (),
        watch: Collection[Value] = (),
        until: Until = "end",
        keep_state: bool = True,
    ) -> Result:
        """Replay with the `narrow` ops as written, until `watch` is known too.

        Without `keep_state`, large variables are left out of the result unless they are not finite.
        """
        self.progress.stage(purpose)
        native = frozenset(narrow) - self.widened
        return _Replay(self, native, others, observers, watch, until, keep_state).run()

    def run_wide(self, until: Until = "gradients", **options: Any) -> Result:
        return self.run(f"replaying it in {self.wide_name}", until=until, **options)


class _Finished(Exception):
    """Everything asked for is known."""


class _Replay:
    def __init__(
        self,
        replayer: Replayer,
        narrow: frozenset[Node],
        others: Precision,
        observers: Sequence[Observer],
        watch: Collection[Value],
        until: Until,
        keep_state: bool,
    ) -> None:
        step = self.step = replayer.step
        self.replayer, self.kernels = replayer, replayer.kernels
        self.narrow, self.others, self.observers = narrow, others, observers
        self.changes = {(change.value, change.user): change for change in replayer.changes}
        self.seen: dict[Value, Tensor] = {}
        self.outcome = Result()
        self.watched = {*watch, *step.losses}
        self.watched |= {f.value for objective in step.objectives for f in objective.factors}
        if self.changes:
            self.watched |= {objective.target for objective in step.objectives}
        elif until != "loss":
            self.watched.update(step.gradient_parts)
        last = max((value.node.ends_at for value in self.watched), default=0)
        self.last = last if self.changes or until in ("loss", "gradients") else math.inf
        self.stops_at_nan = set(step.losses if until == "nan or end" else ())
        self.forward_ends = max((v.node.ends_at for v in (*step.losses, *watch)), default=0)
        self.last_users = {} if keep_state else step.last_users
        self.loops = 0
        self.turns: collections.Counter[Node] = collections.Counter()

    def run(self) -> Result:
        if not self.changes:
            return self._run_main()
        starts = {g: self.replayer.start_of(g.variable) for g in self.step.gradients}
        with self.kernels.differentiating(list(starts.values())) as differentiate:
            outcome = self._run_main()
            for objective in self.step.objectives:
                wanted = [gradient for gradient in objective.gradients if gradient.values]
                if (target := outcome.get(objective.target)) is not None:
                    found = differentiate(target, [starts[gradient] for gradient in wanted])
                    outcome.gradients.update(zip(wanted, found, strict=True))
        return outcome

    def _run_main(self) -> Result:
        with contextlib.suppress(_Finished):
            self._run_body(
                self.step.main, list((self.step.inputs | self.step.by_parameter).values())
            )
        return self.outcome

    def _run_body(self, body: Body, arguments: Sequence[Any]) -> list[Any]:
        live: dict[Value, Any] = {}
        self._bind(live, body.parameters, arguments)
        for node in body.nodes:
            if node.order > self.last:
                raise _Finished
            self._bind(live, node.outputs, self._run_node(node, [live[v] for v in node.inputs]))
            for value in node.last_use_of:
                del live[value]
        return [live[value] for value in body.results]

    def _bind(self, live: dict[Value, Any], values: list[Value], tensors: Sequence[Any]) -> None:
        for value, tensor in zip(values, tensors, strict=True):
            tensor = self.replayer.forced.get(value, tensor)
            if self.changes:
                tensor = self.seen[value] = self._changed(value, None, tensor)
            live[value] = tensor
            if value in self.watched:
                self.outcome.values[value] = tensor
                may_stop = value in self.stops_at_nan and not self.loops
                if may_stop and not isinstance(tensor, Missing) and self._has(np.isnan, tensor):
                    self.last = self.forward_ends

    def _changed(self, value: Value, user: Node | None, tensor: Any) -> Any:
        change = None if isinstance(tensor, Missing) else self.changes.get((value, user))
        return self.kernels.changed(change, tensor, self.seen) if change else tensor

    def _has(self, test: Callable[[np.ndarray], np.ndarray], tensor: Tensor) -> bool:
        return bool(test(self.kernels.array(tensor)).any())

    def _run_node(self, node: Node, inputs: list[Any]) -> list[Any]:
        count = len(node.outputs)
        if node.bodies:
            return self._run_control_flow(node, inputs)
        if node.does(Does.PASSES_ON) and not (self.changes and node.does(Does.BLOCKS_GRADIENT)):
            return inputs[:count]
        is_logging = node.does(Does.CALLS_OUT) and not any(v.children for v in node.outputs)
        if node.does(Does.ONLY_ACTS) or is_logging or node.is_recording:
            return [Missing(node, say("only_acts"))] * count
        if missing := next((x for x in inputs if isinstance(x, Missing)), None):
            return [missing] * count
        if self.changes:
            inputs = [self._changed(v, node, x) for v, x in zip(node.inputs, inputs, strict=True)]
        return self._run_kernel(node, inputs)

    def _run_kernel(self, node: Node, inputs: list[Any]) -> list[Any]:
        count, dtypes, variables = len(node.outputs), [v.dtype for v in node.inputs], []
        for i, variable in enumerate(inputs):
            if isinstance(variable, Variable):
                variables.append(variable)
                inputs[i] = self.outcome.state.get(variable, self.replayer.start_of(variable))
                dtypes[i] = variable.dtype
        precision = Precision.NARROW if node in self.narrow else self.others
        self.turns[node] += 1
        try:
            results = self.kernels.run(node, inputs, dtypes, precision, self.turns[node] - 1)
        except NotRunnable as error:
            return [Missing(node, error.args[0])] * count
        except OpFailed as error:
            event = Event(node, inputs, dtypes, [], [], self.kernels.array)
            missing = Missing(node, say("quoted", text=str(error)), event)
            self.outcome.raised = self.outcome.raised or missing
            return [missing] * count
        written = variables if len(results) > count else []
        for observe in self.observers:
            observe(Event(node, inputs, dtypes, results, written, self.kernels.array))
        self.outcome.state.update(zip(written, results[count:], strict=True))
        for variable in variables:
            if self.last_users.get(variable) is node and not self.loops:
                self._forget(variable)
        return results[:count]

    def _forget(self, variable: Variable) -> None:
        """An optimizer's step would otherwise keep three more copies of the model."""
        tensor = self.outcome.state.get(variable)
        is_large = tensor is not None and math.prod(tensor.shape) > _SMALL_VARIABLE
        if is_large and not self._has(lambda array: ~np.isfinite(array), tensor):
            del self.outcome.state[variable]
            self.outcome.forgotten.add(variable)

    def _run_control_flow(self, node: Node, inputs: list[Any]) -> list[Any]:
        if node.does(Does.CALLS):
            return self._run_body(node.bodies[0], inputs)
        if node.does(Does.LOOPS):
            # Any round may change what is watched, so a loop always runs to its end.
            last, self.last = self.last, math.inf
            self.loops += 1
            results = self._run_loop(node, inputs)
            self.loops -= 1
            self.last = last
            return results
        if isinstance(inputs[0], Missing):
            return [inputs[0]] * len(node.outputs)
        choice = self.kernels.array(inputs[0])
        index = int(not choice.all()) if choice.dtype == bool else int(choice)
        return self._run_body(
            node.bodies[index if 0 <= index < len(node.bodies) else -1], inputs[1:]
        )

    def _run_loop(self, node: Node, state: list[Any]) -> list[Any]:
        condition, body = node.bodies
        for _ in range(MOST_ROUNDS):
            (proceed,) = self._run_body(condition, state)
            if isinstance(proceed, Missing):
                return [proceed] * len(state)
            if not self.kernels.array(proceed):
                return state
            state = self._run_body(body, state)
        return [Missing(node, say("endless", rounds=MOST_ROUNDS))] * len(state)
