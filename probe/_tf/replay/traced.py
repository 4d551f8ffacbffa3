"""A trace as a `Step`, and what a replay of it asks of TensorFlow."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

import tensorflow as tf

from probe._explain.engine.replayer import Replayer, Result
from probe._explain.program.graph import Node, Origin, Value
from probe._explain.program.step import Bounded, Gradient, Scaler, Step, Tape, Variable
from probe._explain.program.traits import Traits
from probe._explain.wording.phrase import read_phrases
from probe._keras.keras_parts import optimizer_name, variable_path
from probe._tf.private.loss_scales import LossScale, loss_scale_of
from probe._tf.private.tracing import frames_of
from probe._tf.private.variables import handles_of, optimizer_variables, variable_dtype
from probe._tf.replay import lines
from probe._tf.replay.capture import Trace
from probe._tf.replay.errors import raised_at, summary
from probe._tf.replay.kernels import Kernels
from probe._tf.replay.layer_paths import LayerPaths
from probe._tf.replay.program import Program
from probe._tf.replay.rebuild import NotRebuildableError, rebuild
from probe._tf.replay.recorded import with_kept
from probe._tf.replay.targets import bounded_values


class Traced:
    """It is the `Framework` of its `step`."""

    def __init__(self, trace: Trace) -> None:
        self.trace, self.program, self.kernels = trace, Program(trace), Kernels(trace.kept)
        self.line_of = functools.cache(lambda node: lines.user_line(frames_of(node.op)))
        notes, values, error = trace.notes, self.program.values, trace.error
        given = [*trace.arguments, *trace.function.captured_inputs]
        inputs = dict(zip(self.program.main.parameters, given, strict=True))
        self._by_handle = _find_variables(trace, inputs)
        optimizers = [getattr(each, "inner_optimizer", each) for each in notes.optimizers.values()]
        counts = [self.variable(each.iterations) for each in optimizers]
        self.step = Step(
            framework=self,
            main=self.program.main,
            nodes=self.program.nodes,
            inputs=inputs,
            batch=dict(zip(inputs, trace.argument_names, strict=False)),
            variables=list(self._by_handle.values()),
            returned=[value for value in values(trace.returned) if value.is_floating],
            tapes=[
                Tape(target, gradients, any(seed is not None for seed in call.seeds))
                for call in notes.gradient_calls
                for gradients in [self._gradients(zip(call.gradients, call.variables, strict=True))]
                for target in values(call.targets)
            ],
            applied=[gradient for gradient in self._gradients(notes.applied) if gradient.values],
            layer_calls=[(call.path, values(call.outputs)) for call in notes.layer_calls],
            scalers=[self._scaler(s) for s in map(loss_scale_of, notes.optimizers.values()) if s],
            optimizers=list(dict.fromkeys(map(optimizer_name, optimizers))),
            offered_losses=[(name, values(tensors)) for name, tensors in trace.offered_losses],
            taken_losses=values(notes.extra_losses),
            is_inference=trace.is_inference,
            is_compiled=trace.compiled,
            is_first=bool(counts) and all(count and not int(count.start) for count in counts),
            cut_short=(summary(error), raised_at(error)) if error else None,
        )

    @property
    def phrases(self) -> dict[str, str]:
        return read_phrases(Path(__file__).with_name("phrases.ini"))

    @functools.cached_property
    def bounded(self) -> list[Bounded]:
        return bounded_values(self.step)

    def variable(self, live: Any) -> Variable | None:
        """The record of a Keras or TensorFlow variable, if the step uses it."""
        return next(filter(None, (self._by_handle.get(id(h)) for h in handles_of(live))), None)

    def loss_of(self, node: Node) -> str:
        return lines.keras_loss(node.op)

    def name_of(self, node: Node) -> str:
        return node.op.name

    def run_whole(self, replayer: Replayer, fetch: Sequence[Value]) -> Result | None:
        if any(value.node.op.graph is not self.trace.function.graph for value in fetch):
            return None
        replayer.progress.stage("running the step as one graph")
        try:
            return Result(
                dict(zip(fetch, rebuild(self.trace, replayer, fetch=fetch)(), strict=True))
            )
        except (NotRebuildableError, tf.errors.OpError, ValueError):
            return None

    def with_twins(self, paths: Collection[str]) -> list[str]:
        return LayerPaths(self.trace).with_twins(paths)

    def with_float32(self, paths: Collection[str]) -> tuple[Step, set[Node]] | None:
        """The step is traced again with the layers' dtype changed, as the user would change it.
        Where its Python may not run, the change is followed through its graph.
        """
        layers, step, trace = LayerPaths(self.trace), self.step, self.trace
        named = {path for path in paths if path in layers}
        inside = layers.ops_in_float32(step, named) if named and not trace.again else set()
        if named and trace.again:
            with layers.in_float32(named):
                again = trace.again()
            if again.error and not trace.error:
                return None
            step = Traced(with_kept(again, trace.kept) if trace.kept else again).step
        rest = set(paths) - named
        outside = (n for n in step.halves if "/".join(n.forward.origin.layers) in rest)
        return (
            None
            if inside is None
            else (step, inside | {n for n in outside if not n.origin.optimizer})
        )

    def _scaler(self, scale: LossScale) -> Scaler:
        name = optimizer_name(getattr(scale.optimizer, "inner_optimizer", scale.optimizer))
        return Scaler(
            name,
            scale.initial,
            self.variable(scale.variable),
            scale.unscales_itself,
            scale.is_measured,
        )

    def _gradients(self, pairs: Iterable[tuple[Any, Any]]) -> list[Gradient]:
        gradients = []
        for gradient, live in pairs:
            is_sparse = isinstance(gradient, tf.IndexedSlices)
            values = self.program.value(gradient.values if is_sparse else gradient)
            indices = self.program.value(gradient.indices) if is_sparse else None
            variable = self.variable(live)
            if variable is None and gradient is None:  # the step never reads it
                unused = Value(Node(None, "", Traits(), Origin(), -1, []), "handle", None)
                variable = Variable(variable_path(live), unused, None, "", True, "")
            if variable and (gradient is None or (values and values.is_floating)):
                gradients.append(Gradient(variable, values, indices))
        return gradients


def _find_variables(trace: Trace, inputs: dict[Value, Any]) -> dict[int, Variable]:
    notes = trace.notes
    # A loaded model has no layers, and in inference all its variables are theirs.
    known = [(live, "layer" * trace.is_inference) for live in trace.function.graph.variables]
    for call in notes.layer_calls:
        known += [(live, "layer") for live in call.layer.weights if len(call.path) == 1]
    for optimizer in notes.optimizers.values():
        known += [(live, "optimizer") for live in optimizer_variables(optimizer)]
    described: dict[int, Any] = {id(h): pair for pair in known for h in handles_of(pair[0])}
    trained = [live for call in notes.gradient_calls for live in call.variables]
    trained += [live for _, live in notes.applied]
    trained = trained or [live for live, owner in known if owner != "optimizer" and live.trainable]
    trained_handles = {id(handle) for live in trained for handle in handles_of(live)}
    variables = {}
    for parameter, handle in inputs.items():
        if parameter.dtype != "handle" or (dtype := variable_dtype(handle)) is None:
            continue
        try:
            start = tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype)
        except tf.errors.OpError:
            continue  # Another kind of resource that also declares a dtype.
        live, owner = described.get(id(handle), (None, ""))
        name = "a variable" if live is None else variable_path(live)
        is_trained = id(handle) in trained_handles
        variables[id(handle)] = Variable(name, parameter, start, dtype.name, is_trained, owner)
    return variables
