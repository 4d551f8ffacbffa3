"""Copying what a real step did into the graph being traced, with its functions inlined."""

from __future__ import annotations

import dataclasses
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from probe._core.private import imported
from probe._tf.private import graphs
from probe._tf.private.call_log import CallLog, EagerOp, Exchange, FunctionCall, Span
from probe._tf.private.functions import CALLS, called_graphs, running_order
from probe._tf.private.tracing import Equivalent, Notes, Origin, frames_of
from probe._tf.private.witness import GraphNotes, notes_on

op_def_library = imported("tensorflow.python.framework.op_def_library")
op_def_registry = imported("tensorflow.python.framework.op_def_registry")
handle_data_util = imported("tensorflow.python.ops.handle_data_util")

Given = Callable[[Any, bool], Any]
"""Takes an eager tensor, and whether it is a function's argument.

Gives the placeholder of the batch's array that it was converted from, if any.
"""


def traced_span(log: CallLog) -> Span | None:
    """The step inside a Keras train function."""
    called = (event.function.graph for event in log.events if isinstance(event, FunctionCall))
    noted = (notes_on(graph) for outer in called for graph in called_graphs(outer))
    return next((each.span for each in noted if each and each.span), None)


class Transcript:
    def __init__(self) -> None:
        self.notes = Notes()
        self.exchanges: dict[str, list[Exchange]] = {}
        """Of eager ops, by their copy's token if it has one, and otherwise by its name."""
        self.lacks_notes = False
        """Whether a function was traced before there was a witness."""
        self.graph = tf.compat.v1.get_default_graph()
        self.copies: dict[Any, Any] = {}  # the latest of each op

    def of_log(self, log: CallLog, span: Span, batch: Sequence[Any], given: Given) -> list[Any]:
        """Gives what the step returned."""
        tensors = {i: t for i, t in zip(span.batch, batch, strict=True) if i is not None}
        equivalents = {each.result: each for each in log.notes.equivalents}

        def tensor(item: Any, event: EagerOp | FunctionCall) -> Any:
            key = item if isinstance(item, int) else item._id
            if (found := equivalents.pop(key, None)) and tensors.keys() >= set(found.inputs):
                tensors[key] = self.instead(found, tensors.__getitem__, event.origin)
            elif key not in tensors:
                tensors[key] = self._outsider(item, event, log, given)
            return tensors[key]

        for event in span.events:
            inputs = [tensor(item, event) for item in event.inputs]
            if isinstance(event, FunctionCall):
                origin = _compiled_if(event.function.cached_definition.attr, event.origin)
                outputs = self.inline(event.function.graph, inputs, origin)
            else:
                outputs = self._copy_eager(event, inputs)
            tensors.update(zip(event.outputs, outputs, strict=False))
        self.notes.take_over(
            _within(log.notes, tensors.__contains__), lambda i: tensors.get(i, i), tuple
        )
        return [tensors[i] for i in span.returned if i in tensors]

    def of_span(self, span: Span, batch: Sequence[Any], caller: Origin) -> list[Any]:
        graph = span.events[0].graph
        copier = _GraphCopier(self, graph, caller, notes_on(graph))
        copier.bind(span.batch, batch)
        inside = set(span.events)
        copier.copy([op for op in running_order(graph) if op in inside])
        return [copier.tensor(tensor) for tensor in span.returned]

    def inline(self, graph: Any, inputs: Sequence[Any], caller: Origin) -> list[Any]:
        noted = notes_on(graph)
        self.lacks_notes |= noted is None
        copier = _GraphCopier(self, graph, caller, noted)
        copier.bind(graph.inputs, inputs)
        copier.copy(running_order(graph))
        return [copier.tensor(tensor) for tensor in graph.outputs]

    def capture(self, tensor: Any) -> Any:
        if (variable := getattr(tensor, "_parent_trackable", lambda: None)()) is not None:
            self.graph.watch_variable(variable)  # for its name
        return self.graph.capture(tensor)

    def instead(self, equivalent: Equivalent, tensor: Callable[[Any], Any], origin: Origin) -> Any:
        inputs, start = list(map(tensor, equivalent.inputs)), len(self.graph.get_operations())
        result = equivalent.compute(inputs)
        self.notes.origins |= dict.fromkeys(self.graph.get_operations()[start:], origin)
        return result

    def add(self, original: Any, name: str, inputs: list[Any], attrs: Any, origin: Origin) -> Any:
        op = self.graph._create_op_internal(original.type, inputs, name=name, attrs=attrs)
        self.copies[original], self.notes.origins[op] = op, self.followed(origin)
        return op

    def followed(self, origin: Origin) -> Origin:
        """A backward op is of its forward op's latest copy, and in that one's layer."""
        if (forward := self.copies.get(origin.forward)) is None:
            return origin
        layers = self.notes.origins[forward].layers
        return dataclasses.replace(origin, forward=forward, layers=layers)

    def _copy_eager(self, event: EagerOp, inputs: list[Any]) -> list[Any]:
        op = self.add(event, event.type, inputs, _attr_values(event), event.origin)
        op._probe_frames = _summaries(event)
        if event.exchange:
            has_token = "token" in op.node_def.attr
            self.exchanges[op.get_attr("token").decode() if has_token else op.name] = [
                event.exchange
            ]
        return list(op.outputs)

    def _outsider(
        self, item: Any, event: EagerOp | FunctionCall, log: CallLog, given: Given
    ) -> Any:
        """A tensor that no op of the step made."""
        literal, origin = log.constants.get(item._id, (None, event.origin))
        if (placeholder := given(item, isinstance(event, FunctionCall))) is not None:
            if placeholder.dtype == item.dtype:
                return placeholder
            copy, literal = tf.cast(placeholder, item.dtype), None
        elif item._id in log.constants and (literal is not None or origin.backward):
            copy = tf.constant(item.numpy(), item.dtype)
        else:
            copy = self.capture(item)
        if copy.op.type != "Placeholder":
            self.notes.origins[copy.op] = self.followed(origin)
            copy.op._probe_frames = _summaries(event) if isinstance(event, EagerOp) else None
        if literal is not None:
            self.notes.literals[copy.op] = literal
        return copy


class _GraphCopier:
    """For one call of one graph. Its branches and loops are shared with the copy."""

    def __init__(
        self, transcript: Transcript, graph: Any, caller: Origin, noted: GraphNotes | None
    ) -> None:
        self._to, self._graph, self._caller = transcript, graph, caller
        self._noted = noted or GraphNotes(Origin())
        self._tensors: dict[Any, Any] = {}
        self._equivalents = {e.result.ref(): e for e in self._noted.notes.equivalents}

    def bind(self, originals: Sequence[Any], copies: Sequence[Any]) -> None:
        pairs = zip(originals, copies, strict=True)
        self._tensors |= {t.ref(): copy for t, copy in pairs if tf.is_symbolic_tensor(t)}

    def copy(self, ops: Sequence[Any]) -> None:
        for op in ops:
            if op.type not in ("Placeholder", "NoOp") and graphs.NAME_SCOPE not in op.name:
                self._copy_op(op)
        notes, into = self._noted.notes, self._to.notes
        for op, origin in notes.origins.items():
            if op.graph is not self._graph:
                into.origins[op] = self._to.followed(self._called(origin))
                if op in notes.literals:
                    into.literals[op] = notes.literals[op]

        def convert(item: Any) -> Any:
            return self._tensors.get(item.ref(), item) if tf.is_symbolic_tensor(item) else item

        def is_copied(item: Any) -> bool:
            return convert(item) is not item or getattr(item, "graph", None) is not self._graph

        into.take_over(_within(notes, is_copied), convert, self._layers)

    def tensor(self, original: Any) -> Any:
        """Of probe's own ops, and of those outside a span, only what is needed is copied."""
        if not tf.is_symbolic_tensor(original):
            return self._to.capture(original)
        key = original.ref()
        if key in self._tensors:
            pass
        elif key in self._equivalents:
            origin = self._called(self._noted.notes.origins[original.op])
            self._tensors[key] = self._to.instead(self._equivalents[key], self.tensor, origin)
        elif original.op.type == "Placeholder":
            self._tensors[key] = self._captured(original)
        else:
            self._copy_op(original.op)
        return self._tensors[key]

    def _captured(self, placeholder: Any) -> Any:
        for outer, inner in placeholder.graph.captures:
            if inner is placeholder:
                return self.tensor(outer)
        if graphs.NAME_SCOPE in placeholder.name:
            return tf.zeros(placeholder.shape, placeholder.dtype)
        for produce, inner in zip(
            placeholder.graph.deferred_external_captures,
            placeholder.graph.deferred_internal_captures,
            strict=True,
        ):
            if inner is placeholder:
                with tf.init_scope():
                    outer = produce()
                return self.tensor(outer)
        raise ValueError(f"the step uses {placeholder.name}, which is not of its batch")

    def _copy_op(self, op: Any) -> None:
        inputs, attrs = list(map(self.tensor, op.inputs)), dict(op.node_def.attr)
        origin = self._called(self._noted.notes.origins.get(op, self._noted.caller))
        if op.type in CALLS and graphs.NAME_SCOPE not in op.name:
            function = op.graph._get_function(attrs["f"].func.name)
            outputs = self._to.inline(function.graph, inputs, _compiled_if(attrs, origin))
        else:
            for attr in attrs.values():
                for named in [attr.func] if attr.HasField("func") else attr.list.func:
                    self._to.graph._add_function_recursive(op.graph._get_function(named.name))
            attrs.pop("_class", None)  # names the ops that it must be placed with
            copy = self._to.add(op, op.name, inputs, attrs, origin)
            copy._probe_frames, outputs = frames_of(op), copy.outputs
            if op in self._noted.notes.literals:
                self._to.notes.literals[copy] = self._noted.notes.literals[op]
            for original, output in zip(op.outputs, outputs, strict=True):
                output.set_shape(original.shape)
                handle_data_util.copy_handle_data(original, output)
        self._tensors.update(zip((t.ref() for t in op.outputs), outputs, strict=False))

    def _layers(self, path: tuple[str, ...]) -> tuple[str, ...]:
        return self._caller.layers + path[len(self._noted.caller.layers) :]

    def _called(self, origin: Origin) -> Origin:
        """As if the graph had been traced by this call."""
        caller = self._caller
        return Origin(
            self._layers(origin.layers),
            origin.optimizer or caller.optimizer,
            origin.scales_loss or caller.scales_loss,
            origin.unscales or caller.unscales,
            origin.compiled or caller.compiled,
            origin.backward or caller.backward,
            origin.forward or caller.forward,
        )


def _within(notes: Notes, is_copied: Callable[[Any], bool]) -> Notes:
    """Without the notes on other steps of the same call."""

    def has_any(items: Sequence[Any]) -> bool:
        return any(is_copied(getattr(item, "values", item)) for item in items)

    return dataclasses.replace(
        notes,
        layer_calls=[call for call in notes.layer_calls if has_any(call.outputs)],
        added_losses=[call for call in notes.added_losses if has_any(call.outputs)],
        gradient_calls=[call for call in notes.gradient_calls if has_any(call.targets)],
        applied=[pair for pair in notes.applied if pair[0] is None or has_any(pair[:1])],
        equivalents=[],
    )


def _compiled_if(attrs: Any, origin: Origin) -> Origin:
    is_compiled = "_XlaMustCompile" in attrs and attrs["_XlaMustCompile"].b
    return dataclasses.replace(origin, compiled=True) if is_compiled else origin


def _attr_values(event: EagerOp) -> dict[str, Any]:
    given, values = dict(zip(event.attrs[::2], event.attrs[1::2], strict=True)), {}
    for attr in op_def_registry.get(event.type).attr:
        value = given.get(attr.name)
        if value is not None or (attr.type == "shape" and attr.name in given):
            values[attr.name] = op_def_library.value_to_attr_value(value, attr.type, attr.name)
    return values


def _summaries(event: EagerOp) -> list[traceback.FrameSummary]:
    return [traceback.FrameSummary(*frame, lookup_line=False) for frame in reversed(event.frames)]
