"""The parts of a traced step that matter to training: variables, losses and gradients."""

from __future__ import annotations

import collections
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Literal, NamedTuple

from probe._explain.program.graph import (
    HALVES,
    Body,
    Node,
    Tensor,
    Value,
    downstream,
    source,
    upstream,
)
from probe._explain.program.traits import Does

if TYPE_CHECKING:
    from probe._explain.engine.framework import Framework


@dataclass(eq=False)
class Variable:
    """`parameter` is the step's input that carries the handle. `start` is the value as found."""

    name: str
    parameter: Value
    start: Tensor
    dtype: str
    trainable: bool
    owner: Literal["layer", "optimizer", "metric", ""]

    @property
    def is_statistic(self) -> bool:
        """Whether it is state that a layer keeps for inference, such as a moving mean."""
        return not self.trainable and self.owner == "layer"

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


class Tape(NamedTuple):
    """One target of one request for gradients."""

    target: Value
    gradients: list[Gradient]
    is_seeded: bool


class Factor(NamedTuple):
    """A scalar that multiplies or divides the loss on its way to the tape."""

    node: Node
    value: Value


@dataclass(eq=False)
class Objective:
    """What a tape differentiates: `target`, which is `loss` times the `factors`."""

    target: Value
    gradients: list[Gradient]
    is_seeded: bool
    loss: Value
    factors: list[Factor]
    is_returned: bool


class Scaler(NamedTuple):
    """An optimizer's loss scale. A fixed one has no `variable`."""

    optimizer: str
    initial: float
    variable: Variable | None
    unscales_itself: bool
    is_measured: bool  # from the gradients, so that a poor scale lasts only a few steps


class Bounded(NamedTuple):
    """`node` takes `value` only from `low` to `high`."""

    role: Literal["label", "id", "target"]
    node: Node
    value: Value
    low: float
    high: float


@dataclass(eq=False, repr=False)
class Step:
    framework: Framework
    main: Body
    nodes: list[Node]
    inputs: dict[Value, Tensor]
    batch: dict[Value, str]  # the name of each input that is part of the batch
    variables: list[Variable]
    returned: list[Value]
    tapes: list[Tape]
    applied: list[Gradient]
    layer_calls: list[tuple[tuple[str, ...], list[Value]]]  # each one's path and outputs
    scalers: list[Scaler]
    optimizers: list[str]
    offered_losses: list[tuple[str, list[Value]]]  # what each model asks to have added to the loss
    taken_losses: list[Value]
    is_inference: bool
    is_compiled: bool
    is_first: bool  # its optimizers have made no update yet
    cut_short: tuple[str, str] | None  # the error that ended the trace, and its line

    def __post_init__(self) -> None:
        self.by_parameter = {variable.parameter: variable for variable in self.variables}
        self.halves = frozenset(node for node in self.nodes if node.is_half)
        self.objectives = list(map(self._objective, self.tapes))
        taped = dict.fromkeys(g for tape in self.tapes for g in tape.gradients)
        self.gradients = [g for g in taped if g.values] or self.applied
        self.losses = [objective.loss for objective in self.objectives] or self.returned
        if self.cut_short and not self.losses:
            self.losses = self.model_outputs
        for variable in self.variables:
            if not variable.trainable and variable.owner != "optimizer" and self._tallies(variable):
                variable.owner = "metric"

    @property
    def gradient_parts(self) -> list[Value]:
        return [value for gradient in self.gradients for value in gradient.parts]

    @cached_property
    def singles(self) -> frozenset[Node]:
        """The ops that compute in float32 or less."""
        return frozenset(node for node in self.nodes if node.narrowest in (*HALVES, "float32"))

    @cached_property
    def learned(self) -> set[Value]:
        """Every value that depends on a trainable variable."""
        return downstream(variable.parameter for variable in self.variables if variable.trainable)

    @cached_property
    def from_batch(self) -> set[Value]:
        return downstream(self.batch)

    @cached_property
    def samples(self) -> int | None:
        shapes = (self.inputs[value].shape for value in self.batch)
        return next((int(shape[0]) for shape in shapes if len(shape)), None)

    @cached_property
    def is_scored(self) -> bool:
        """Whether `losses` are losses, and not the outputs of a model."""
        return bool(self.objectives) or all(value.shape == () for value in self.losses)

    @cached_property
    def behind_loss(self) -> set[Value]:
        return upstream(self.losses)

    @cached_property
    def in_loss(self) -> set[Value]:
        """What lies between the model and the loss."""
        return self.behind_loss - upstream(self.model_outputs)

    @cached_property
    def behind_gradients(self) -> set[Value]:
        return upstream([*self.losses, *self.gradient_parts])

    @cached_property
    def layer_outputs(self) -> dict[Value, tuple[str, ...]]:
        """Each value that a layer returned, with the path of the innermost such layer."""
        return {value: path for path, outputs in reversed(self.layer_calls) for value in outputs}

    @cached_property
    def model_outputs(self) -> list[Value]:
        """What outermost layers returned and no other layer took."""
        outputs = [value for path, values in self.layer_calls if len(path) == 1 for value in values]
        inner = upstream(parent for value in outputs for parent in value.parents)
        return [value for value in outputs if value not in inner and value.is_floating]

    @cached_property
    def last_users(self) -> dict[Variable, Node]:
        """The last op to read or write each variable. Empty if some handle cannot be followed."""
        users = {}
        for node in self.nodes:
            if not (node.bodies or node.is_recording or node.does(Does.COPIES)):
                handles = [source(value) for value in node.inputs if value.dtype == "handle"]
                if any(handle.parents for handle in handles):
                    return {}
                users.update(
                    {self.by_parameter[h]: node for h in handles if h in self.by_parameter}
                )
        return users

    @cached_property
    def writers(self) -> dict[Variable, list[Node]]:
        writers = collections.defaultdict(list)
        for node in self.nodes:
            if node.does(Does.WRITES) and source(node.inputs[0]) in self.by_parameter:
                writers[self.by_parameter[source(node.inputs[0])]].append(node)
        return writers

    def variable_in(self, value: Value) -> Variable | None:
        """The variable that a value is a part or a copy of."""
        return self.by_parameter.get(source(value, Does.READS | Does.REARRANGES))

    def _tallies(self, variable: Variable) -> bool:
        """The step only adds to it, and learns nothing from it: as with a metric's total."""

        def added(writer: Node) -> list[Value]:
            total = source(writer.inputs[-1])
            if writer.does(Does.ADDS):
                return [total]
            terms = total.node.inputs if total.node.does(Does.ADDS) else []
            others = [value for value in terms if self.variable_in(value) is not variable]
            return others if len(others) == 1 else []

        terms = [added(writer) for writer in self.writers.get(variable, ())]
        if not terms or not all(terms):
            return False
        taught = self.behind_gradients if self.objectives else upstream(self.model_outputs)
        gradients = {source(gradient.values) for gradient in self.gradients if gradient.values}
        reached = downstream([variable.parameter])
        return variable.parameter not in taught and not any(
            term in reached or source(term) in gradients for (term,) in terms
        )

    def _objective(self, tape: Tape) -> Objective:
        returned = {source(value) for value in self.returned}
        loss, factors = source(tape.target), []
        while loss not in returned and (split := self._split_product(loss.node)):
            loss = source(split[0])
            factors.append(split[1])
        return Objective(*tape, loss, factors, loss in returned)

    def _split_product(self, node: Node) -> tuple[Value, Factor] | None:
        if not node.does(Does.MULTIPLIES | Does.DIVIDES):
            return None
        for rest, scalar in [node.inputs, node.inputs[::-1]][: 1 + node.does(Does.MULTIPLIES)]:
            # What is worked out from the data, such as a count of labels, is part of the loss.
            is_data = scalar in self.from_batch and source(scalar) not in self.batch
            is_factor = scalar.size == 1 and not (is_data and rest.size == 1)
            if is_factor and scalar not in self.learned and rest in self.learned:
                return rest, Factor(node, scalar)
        return None
