"""The parts of a traced step that matter to training: variables, losses and gradients."""

from __future__ import annotations

import collections
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import tensorflow as tf

from probe._explain.trace.program import Node, Program, Value, downstream, source, upstream
from probe._keras.keras_parts import variable_path
from probe._tf.private import tracing
from probe._tf.private.loss_scales import loss_scale_of
from probe._tf.private.variables import (
    handles_of,
    optimizer_variables,
    variable_dtype,
)
from probe._tf.replay.capture import Trace


@dataclass(eq=False)
class Variable:
    """`parameter` is the step's input that carries the handle. `start` is the value as found."""

    name: str
    parameter: Value
    start: Any
    trainable: bool
    owner: str  # "layer", "optimizer", "metric" or ""

    @property
    def is_statistic(self) -> bool:
        """Whether it is state that a layer keeps for inference, such as a moving mean."""
        return not self.trainable and (self.owner == "layer" or "moving_" in self.name)

    @property
    def group(self) -> str:
        """Variables are judged a layer at a time: some biases have a true gradient of zero."""
        return self.name.rpartition("/")[0] or self.name


@dataclass(eq=False)
class Gradient:
    """`values` is None where there is no gradient; `indices` is None where it is dense."""

    variable: Variable
    values: Value | None
    indices: Value | None

    @property
    def parts(self) -> list[Value]:
        return [value for value in (self.values, self.indices) if value]


@dataclass(frozen=True)
class Factor:
    """A scalar that multiplies or divides the loss on its way to the tape."""

    node: Node
    value: Value
    divides: bool


@dataclass(eq=False)
class Objective:
    """What one `tape.gradient` differentiates: `target`, which is `loss` times the `factors`."""

    target: Value
    loss: Value
    factors: list[Factor]
    is_returned: bool
    is_seeded: bool
    gradients: list[Gradient]


class Step:
    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.program = Program(trace)
        notes = trace.notes
        inputs = [*trace.arguments, *trace.function.captured_inputs]
        self.inputs = dict(zip(self.program.main.parameters, inputs, strict=True))
        self.batch = dict(zip(self.inputs, trace.argument_names, strict=False))
        """The name of each input that is part of the batch."""
        self._by_handle = _find_variables(trace, self.inputs)
        self.variables = list(self._by_handle.values())
        self.returned = [v for v in self.program.values(trace.returned) if v.dtype.is_floating]
        self.applied = [g for g in self._gradients(notes.applied) if g.values]
        self.objectives = [o for call in notes.gradient_calls for o in self._objectives(call)]
        taped = dict.fromkeys(g for objective in self.objectives for g in objective.gradients)
        self.gradients = [g for g in taped if g.values] or self.applied
        self.losses = [objective.loss for objective in self.objectives] or self.returned
        if trace.error and not self.losses:
            self.losses = self.model_outputs
        self.scalers = [s for s in map(loss_scale_of, notes.optimizers.values()) if s]
        self.halves = frozenset(node for node in self.program.nodes if node.half)
        self.by_parameter = {variable.parameter: variable for variable in self.variables}
        for variable in self.variables:
            if (
                not variable.trainable
                and variable.owner != "optimizer"
                and self._is_a_tally(variable)
            ):
                variable.owner = "metric"

    def variable(self, live: Any) -> Variable | None:
        """The record of a Keras or TensorFlow variable, if the step uses it."""
        found = (self._by_handle.get(id(handle)) for handle in handles_of(live))
        return next(filter(None, found), None)

    @property
    def applied_values(self) -> list[Value]:
        return [value for gradient in self.applied for value in gradient.parts]

    @cached_property
    def learned(self) -> set[Value]:
        """Every value that depends on a trainable variable."""
        return downstream(variable.parameter for variable in self.variables if variable.trainable)

    @cached_property
    def from_batch(self) -> set[Value]:
        return downstream(self.batch)

    @cached_property
    def is_scored(self) -> bool:
        """Whether `losses` are losses, and not the outputs of a model."""
        return bool(self.objectives) or all(value.shape.rank == 0 for value in self.losses)

    @cached_property
    def behind_loss(self) -> set[Value]:
        return upstream(self.losses)

    @cached_property
    def behind_gradients(self) -> set[Value]:
        return upstream([*self.losses, *(v for g in self.gradients for v in g.parts)])

    @cached_property
    def layer_outputs(self) -> dict[Value, tuple[str, ...]]:
        """Each value that a layer returned, with the path of the innermost such layer."""
        calls = reversed(self.trace.notes.layer_calls)
        return {v: call.path for call in calls for v in self.program.values(call.outputs)}

    @cached_property
    def model_outputs(self) -> list[Value]:
        """What outermost layers returned and no other layer took."""
        calls = [call for call in self.trace.notes.layer_calls if len(call.path) == 1]
        outputs = [value for call in calls for value in self.program.values(call.outputs)]
        inner = upstream(parent for value in outputs for parent in value.parents)
        return [value for value in outputs if value not in inner and value.dtype.is_floating]

    @cached_property
    def last_users(self) -> dict[Variable, Node]:
        """The last op to read or write each variable. Empty if some handle cannot be followed."""
        users = {}
        for node in self.program.nodes:
            handles = [source(value) for value in node.inputs if value.dtype is tf.resource]
            if node.bodies or node.is_recording or node.type.startswith("Identity"):
                continue
            if any(handle.parents for handle in handles):
                return {}
            users.update({self.by_parameter[h]: node for h in handles if h in self.by_parameter})
        return users

    @cached_property
    def _writers(self) -> dict[Value, list[Node]]:
        writers = collections.defaultdict(list)
        for node in self.program.nodes:
            if node.type.startswith("Assign"):
                writers[source(node.inputs[0])].append(node)
        return writers

    def _is_a_tally(self, variable: Variable) -> bool:
        """The step only adds to it, and learns nothing from it: as with a metric's total."""

        def added(writer: Node) -> list[Value]:
            total = source(writer.inputs[1])
            if writer.type == "AssignAddVariableOp":
                return [total]
            terms = total.node.inputs if total.node.type == "AddV2" else []
            others = [v for v in terms if source(v, ["ReadVariableOp"]) is not variable.parameter]
            return others if len(others) == 1 else []

        terms = [added(writer) for writer in self._writers.get(variable.parameter, ())]
        if not terms or not all(terms):
            return False
        taught = self.behind_gradients if self.objectives else upstream(self.model_outputs)
        gradients = {source(gradient.values) for gradient in self.gradients if gradient.values}
        reached = downstream([variable.parameter])
        return variable.parameter not in taught and not any(
            term in reached or source(term) in gradients for (term,) in terms
        )

    def _gradients(self, pairs: Any) -> list[Gradient]:
        gradients = []
        for gradient, live in pairs:
            is_sparse = isinstance(gradient, tf.IndexedSlices)
            values = self.program.value(gradient.values if is_sparse else gradient)
            indices = self.program.value(gradient.indices) if is_sparse else None
            variable = self.variable(live)
            if variable is None and gradient is None:
                variable = Variable(variable_path(live), _unused(), None, True, "")
            if variable and (gradient is None or (values and values.dtype.is_floating)):
                gradients.append(Gradient(variable, values, indices))
        return gradients

    def _objectives(self, call: tracing.GradientCall) -> list[Objective]:
        gradients = self._gradients(zip(call.gradients, call.variables, strict=True))
        is_seeded = any(seed is not None for seed in call.seeds)
        returned = {source(value) for value in self.returned}
        objectives = []
        for target in self.program.values(call.targets):
            loss, factors = source(target), []
            while loss not in returned and (split := self._split_product(loss)):
                loss = source(split[0])
                factors.append(split[1])
            objectives.append(
                Objective(target, loss, factors, loss in returned, is_seeded, gradients)
            )
        return objectives

    def _split_product(self, value: Value) -> tuple[Value, Factor] | None:
        node = value.node
        if node.type not in ("Mul", "RealDiv"):
            return None
        for rest, scalar in [node.inputs, node.inputs[::-1]][: 2 if node.type == "Mul" else 1]:
            is_scalar = scalar.shape.num_elements() == 1
            # What is worked out from the data, such as a count of labels, is part of the loss.
            is_data = scalar in self.from_batch and source(scalar) not in self.batch
            if is_data and rest.shape.num_elements() == 1:
                continue
            if is_scalar and scalar not in self.learned and rest in self.learned:
                return rest, Factor(node, scalar, divides=node.type == "RealDiv")
        return None


def _unused() -> Value:
    """Stands in for the handle of a variable that the step never reads."""
    return Value(Node(None, "Placeholder", tracing.Origin(), -1, []), tf.resource, None)


def _find_variables(trace: Trace, inputs: dict[Value, Any]) -> dict[int, Variable]:
    notes = trace.notes
    known = [(live, "") for live in trace.function.graph.variables]
    for call in notes.layer_calls:
        known += [(live, "layer") for live in call.layer.weights if len(call.path) == 1]
    for optimizer in notes.optimizers.values():
        known += [(live, "optimizer") for live in optimizer_variables(optimizer)]
    described = {id(h): pair for pair in known for h in handles_of(pair[0])}
    trained = [live for call in notes.gradient_calls for live in call.variables]
    trained += [live for _, live in notes.applied]
    trained = trained or [live for live, owner in known if owner != "optimizer" and live.trainable]
    trained_handles = {id(handle) for live in trained for handle in handles_of(live)}

    variables = {}
    for parameter, handle in inputs.items():
        dtype = variable_dtype(handle) if parameter.dtype == tf.resource else None
        if dtype is None:
            continue
        live, owner = described.get(id(handle), (None, ""))
        name = "a variable" if live is None else variable_path(live)
        try:
            start = tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype)
        except tf.errors.OpError:
            continue  # Another kind of resource that also declares a dtype.
        variables[id(handle)] = Variable(
            name, parameter, start, id(handle) in trained_handles, owner
        )
    return variables
