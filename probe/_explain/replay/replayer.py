"""Interpret a step on copies of its variables, with any subset of its ops in float32."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import math
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import tensorflow as tf

from probe._core.progress import Progress
from probe._explain.trace.program import CALLS, CONDS, HALVES, LOOPS, Body, Node, Value
from probe._explain.trace.step import Step, Variable
from probe._tf.private.call_log import Exchange
from probe._tf.private.functions import PYTHON_CALLS
from probe._tf.replay.kept import Kept, answer, turn_with
from probe._tf.replay.kernels import (
    VARIABLE_READERS,
    Kernels,
    Precision,
    cast,
    is_finite,
    is_random,
    to_numpy,
    widened,
    without_zeros,
)

# A loop that waits for convergence may never end in another precision.
MAX_ITERATIONS = 100_000
_SMALL_VARIABLE = 4096
SIDE_EFFECTS = {"NoOp", "Assert", "PrintV2", "VarIsInitializedOp", "DisableCopyOnRead"}
_PASS_THROUGH = {"Identity", "IdentityN", "StopGradient", "PreventGradient", "Snapshot", "Print"}
_PASS_THROUGH |= {"CheckNumerics", "CheckNumericsV2", "EnsureShape", "DebugIdentityV2"}
TABLE_READERS = {"LookupTableFindV2", "LookupTableSizeV2", "LookupTableExportV2"}
NOT_CALLED_AGAIN = "its Python is not called again, and had other values than this replay"
_VARIABLE_WRITERS = ("Assign", "Resource", "RngReadAndSkip", "RngSkip", "Stateful")


@dataclass(frozen=True)
class Missing:
    """Stands in for a value that `node` could not give, and for everything computed from it."""

    node: Node
    reason: str


@dataclass(frozen=True)
class Event:
    """One run of one op. `results` may be changed in place. Variables appear as their values."""

    node: Node
    inputs: list[Any]
    dtypes: list[Any]
    results: list[Any]
    written: list[Variable]


Observer = Callable[[Event], None]
Until = Literal["loss", "gradients", "end", "nan or end"]
"""How far a replay goes. Past a NaN loss there is only more NaN to see."""


@dataclass
class Result:
    """The watched values, and the variables that were written."""

    values: dict[Value, Any] = field(default_factory=dict)
    state: dict[Variable, Any] = field(default_factory=dict)
    forgotten: set[Variable] = field(default_factory=set)
    raised: Missing | None = None

    def get(self, value: Value | None) -> Any:
        """A watched tensor; None if its branch was not taken or it could not be computed."""
        tensor = self.values.get(value) if value else None
        return None if isinstance(tensor, Missing) else tensor


@dataclass(frozen=True)
class Replayer:
    """Replays from the state as found, except for `starts` (variables) and `forced` (values).

    The `widened` ops run in float32, whatever a replay asks.
    """

    step: Step
    progress: Progress
    starts: dict[Variable, Any] = field(default_factory=dict)
    forced: dict[Value, Any] = field(default_factory=dict)
    widened: frozenset[Node] = frozenset()
    kernels: Kernels = field(default_factory=Kernels)
    draws: dict[tuple[Node, int], list[Any]] = field(default_factory=dict)

    def start_of(self, variable: Variable) -> Any:
        return self.starts.get(variable, variable.start)

    def changed(
        self, starts: dict[Variable, Any] | None = None, forced: dict[Value, Any] | None = None
    ) -> Replayer:
        return dataclasses.replace(
            self, starts=self.starts | (starts or {}), forced=self.forced | (forced or {})
        )

    def run(
        self,
        purpose: str,
        native: Collection[Node] = (),
        *,
        others: Precision = Precision.FLOAT32,
        observer: Observer | None = None,
        watch: Collection[Value] = (),
        until: Until = "end",
        keep_state: bool = True,
    ) -> Result:
        """Replay with the `native` ops as written, until `watch` is known too.

        Without `keep_state`, large variables are left out of the result unless they are not finite.
        """
        self.progress.stage(purpose)
        return _Replay(
            self, frozenset(native) - self.widened, others, observer, watch, until, keep_state
        ).run()


class _Finished(Exception):
    """Everything asked for is known."""


class _Unknown(Exception):
    """Only the user's Python could tell."""


class _Replay:
    def __init__(
        self,
        replayer: Replayer,
        native: frozenset[Node],
        others: Precision,
        observer: Observer | None,
        watch: Collection[Value],
        until: Until,
        keep_state: bool,
    ) -> None:
        step = replayer.step
        self.replayer, self.native, self.others, self.observer = replayer, native, others, observer
        self.outcome = Result()
        self.watched = {*watch, *step.losses}
        if until != "loss":
            self.watched |= {value for gradient in step.gradients for value in gradient.parts}
        self.watched |= {f.value for objective in step.objectives for f in objective.factors}
        last = max((value.node.ends_at for value in self.watched), default=0)
        self.last = last if until in ("loss", "gradients") else math.inf
        self.stops_at_nan = set(step.losses if until == "nan or end" else ())
        self.forward_ends = max((v.node.ends_at for v in (*step.losses, *watch)), default=0)
        self.last_users = {} if keep_state else step.last_users
        self.loops = 0
        self.draw_counts: collections.Counter[Node] = collections.Counter()

    def run(self) -> Result:
        step = self.replayer.step
        inputs = step.inputs | {variable.parameter: variable for variable in step.variables}
        with contextlib.suppress(_Finished):
            self._run_body(step.program.main, list(inputs.values()))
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
            live[value] = self.replayer.forced.get(value, tensor)
            if value in self.watched:
                self.outcome.values[value] = live[value]
                if value in self.stops_at_nan and self.loops == 0 and _has_nan(live[value]):
                    self.last = self.forward_ends

    def _run_node(self, node: Node, inputs: list[Any]) -> list[Any]:
        count = len(node.outputs)
        if node.bodies:
            return self._run_control_flow(node, inputs)
        if node.type in _PASS_THROUGH:
            return inputs[:count]
        is_only_logging = node.type in PYTHON_CALLS and not any(v.children for v in node.outputs)
        if node.type in SIDE_EFFECTS or is_only_logging or node.is_recording:
            return [Missing(node, "it is run only for its side effects")] * count
        missing = next((x for x in inputs if isinstance(x, Missing)), None)
        if missing or not _is_safe(node, inputs):
            reason = "it would change something that cannot be copied, such as an iterator"
            return [missing or Missing(node, reason)] * count
        try:
            return self._run_kernel(node, inputs)
        except _Unknown:
            return [Missing(node, NOT_CALLED_AGAIN)] * count
        except tf.errors.OpError as error:
            missing = Missing(node, re.sub(r"\{\{.*?\}\} *", "", error.message).split("\n")[0])
            self.outcome.raised = self.outcome.raised or missing
            return [missing] * count

    def _run_kernel(self, node: Node, arguments: list[Any]) -> list[Any]:
        inputs, dtypes, variables = [], [], []
        for value, argument in zip(node.inputs, arguments, strict=True):
            if isinstance(argument, Variable):
                variables.append(argument)
                inputs.append(self.outcome.state.get(argument, self.replayer.start_of(argument)))
                dtypes.append(argument.start.dtype)
            else:
                inputs.append(argument)
                dtypes.append(value.dtype)
        results = self._compute(node, inputs, dtypes)
        count = len(node.outputs)
        written = variables if len(results) > count else []
        if self.observer:
            self.observer(Event(node, inputs, dtypes, results, written))
        for variable, tensor in zip(written, results[count:], strict=True):
            self.outcome.state[variable] = tensor
        for variable in variables:
            if self.last_users.get(variable) is node and self.loops == 0:
                self._forget(variable)
        return results[:count]

    def _forget(self, variable: Variable) -> None:
        """An optimizer's step would otherwise keep three more copies of the model."""
        tensor = self.outcome.state.get(variable)
        if (
            tensor is not None
            and tensor.shape.num_elements() > _SMALL_VARIABLE
            and is_finite(to_numpy(tensor))
        ):
            del self.outcome.state[variable]
            self.outcome.forgotten.add(variable)

    def _compute(self, node: Node, inputs: list[Any], dtypes: list[Any]) -> list[Any]:
        kernels, draws = self.replayer.kernels, self.replayer.draws
        precision = Precision.NATIVE if node in self.native else self.others
        kept = self.replayer.step.trace.kept
        if kept and node.type in PYTHON_CALLS:
            return self._call_python(node, inputs, dtypes, kept)
        if not is_random(node):
            return kernels.run(node, inputs, dtypes, precision)
        # Every replay must see the same dropout mask.
        key = (node, self.draw_counts[node])
        self.draw_counts[node] += 1
        if node.type.startswith("Stateless"):
            drawn = kernels.run(node, inputs, dtypes, precision)
        elif kept and node.op.name in kept.exchanges:
            drawn = kept.exchanges[node.op.name][0].outputs
        else:
            drawn = draws[key] = draws.get(key) or kernels.run(node, inputs, dtypes, precision)
        is_coarse = "Uniform" in node.type and node.outputs[0].dtype in HALVES
        return [without_zeros(drawn[0])] if is_coarse and node not in self.native else list(drawn)

    def _call_python(self, node: Node, inputs: list[Any], dtypes: list[Any], kept: Kept) -> Any:
        exchanges = kept.exchanges.setdefault(node.op.get_attr("token").decode(), [])
        turn = self.draw_counts[node]
        self.draw_counts[node] += 1
        is_new = turn == len(exchanges)
        if kept.may_call and (is_new or node.type == "PyFuncStateless"):
            results = self.replayer.kernels.run(node, inputs, dtypes, Precision.NATIVE)
            exchanges += [Exchange(list(map(cast, inputs, dtypes)), list(results))] * is_new
            return results
        if node.type == "PyFuncStateless":
            turn = turn_with(exchanges, inputs, turn)
        is_linear = node.origin.backward and node.type == "EagerPyFunc"
        given = answer(exchanges[turn], inputs, is_linear) if turn < len(exchanges) else None
        if given is None:
            raise _Unknown
        is_native = node in self.native
        return [_as_output(*pair, is_native) for pair in zip(given, node.outputs, strict=False)]

    def _run_control_flow(self, node: Node, inputs: list[Any]) -> list[Any]:
        if node.type in CALLS:
            return self._run_body(node.bodies[0], inputs)
        if node.type in LOOPS:
            # Any round may change what is watched, so a loop always runs to its end.
            last, self.last = self.last, math.inf
            self.loops += 1
            results = self._run_loop(node, inputs)
            self.loops -= 1
            self.last = last
            return results
        choice, *arguments = inputs
        if isinstance(choice, Missing):
            return [choice] * len(node.outputs)
        index = int(not choice.numpy().all()) if node.type in CONDS else int(choice)
        is_listed = 0 <= index < len(node.bodies)
        return self._run_body(node.bodies[index if is_listed else -1], arguments)

    def _run_loop(self, node: Node, state: list[Any]) -> list[Any]:
        condition, body = node.bodies
        for _ in range(MAX_ITERATIONS):
            (proceed,) = self._run_body(condition, state)
            if isinstance(proceed, Missing):
                return [proceed] * len(state)
            if not proceed:
                return state
            state = self._run_body(body, state)
        return [Missing(node, f"it had not ended after {MAX_ITERATIONS:,} rounds")] * len(state)


def _as_output(given: Any, output: Value, is_native: bool) -> Any:
    dtype = output.dtype if is_native else widened(output.dtype)
    return cast(tf.convert_to_tensor(given, tf.string if dtype == tf.string else None), dtype)


def _has_nan(tensor: Any) -> bool:
    return not isinstance(tensor, Missing) and bool(np.isnan(to_numpy(tensor)).any())


def _is_safe(node: Node, inputs: list[Any]) -> bool:
    """Whether the op leaves the world outside the replay as it is."""
    resources = [x for x, v in zip(inputs, node.inputs, strict=True) if v.dtype is tf.resource]
    if not resources:
        return not node.type.startswith(
            ("Write", "Save", "MergeV2Checkpoints", "Abort", "Collective", "Nccl")
        )
    if all(isinstance(resource, Variable) for resource in resources):
        return node.type in VARIABLE_READERS or node.type.startswith(_VARIABLE_WRITERS)
    return node.type in TABLE_READERS
