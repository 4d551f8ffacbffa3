"""Trace what no real step was seen to do, in a copy of the process, and bring the trace back."""

from __future__ import annotations

import dataclasses
import functools
import gc
import io
import pickle
import tempfile
import traceback
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from probe._core.weak import live_instances
from probe._tf.private import functions, tracing
from probe._tf.private.forks import ForkError, in_a_copy
from probe._tf.private.transcript import Transcript
from probe._tf.private.witness import GraphNotes
from probe._tf.replay.capture import Trace, capture
from probe._tf.replay.kept import Kept

_SENT = (tracing.__name__, Trace.__module__, tracing.Origin.__module__)


def capture_apart(step: Any, batch: Sequence[Any], *, training: bool) -> Trace:
    """As `capture` does. Raises `ForkError` if the step cannot be traced to its end there."""
    with tempfile.TemporaryDirectory(prefix="probe-") as scratch:

        def work() -> bytes:
            tempfile.tempdir = scratch  # for AutoGraph
            functions.name_functions_apart()
            return _pack(capture(step, batch, training=training))

        return _unpack(in_a_copy(work, scratch))


class _Packer(pickle.Pickler):
    """An op goes by its name, and an object of the user's by its id, which a fork keeps."""

    def __init__(self, file: io.BytesIO, main: Any) -> None:
        super().__init__(file)
        self._main, self.objects = main, set[int]()

    def persistent_id(self, item: Any) -> Any:
        if isinstance(item, tf.Operation):
            return "op", "" if item.graph is self._main else item.graph.name, item.name
        if tf.is_symbolic_tensor(item):
            return "tensor", item.op, item.value_index
        if isinstance(item, tf.IndexedSlices):
            return "rows", item.values, item.indices
        if isinstance(item, tf.Tensor) and item.dtype == tf.resource:
            return "handle", item._id
        if isinstance(item, tf.Tensor):
            return "value", item.numpy(), item.dtype.name
        module = type(item).__module__.partition(".")[0]
        is_data = module in ("builtins", "numpy", "ml_dtypes", "traceback")
        if is_data or type(item).__module__ in _SENT:
            return None
        self.objects.add(id(item))
        return "object", id(item), type(item).__qualname__


def _pack(trace: Trace) -> bytes:
    if trace.error:
        raise trace.error
    graph, file = trace.function.graph, io.BytesIO()
    frames = {
        op: [traceback.FrameSummary(f.filename, f.lineno, f.name, lookup_line=False) for f in made]
        for op in trace.notes.origins
        if (made := tracing.frames_of(op))
    }
    packer = _Packer(file, graph)
    sent = dataclasses.replace(trace, function=None, again=None)
    packer.dump((sent, frames, graph.inputs, trace.function.captured_inputs))
    return pickle.dumps((graph.as_graph_def().SerializeToString(), packer.objects, file.getvalue()))


class _Unpacker(pickle.Unpickler):
    def __init__(self, data: bytes) -> None:
        definition, ids, body = pickle.loads(data)
        super().__init__(io.BytesIO(body))
        self.graph = functions.imported_graph(definition)
        self._objects = {id(item): item for item in gc.get_objects() if id(item) in ids}
        self._handles = _live_handles()
        self._body = functools.cache(functools.partial(functions.rebuilt_body, self.graph))

    def persistent_load(self, key: Any) -> Any:
        match key:
            case "op", graph, name:
                return self._op(graph, name)
            case "tensor", op, index:
                return op and op.outputs[index]
            case "rows", values, indices:
                return tf.IndexedSlices(values, indices)
            case "value", array, dtype:
                return tf.constant(array, dtype)
            case "handle", number if number in self._handles:
                return self._handles[number]
            case "object", number, kind if type(self._objects.get(number)).__qualname__ == kind:
                return self._objects[number]
            case "object", _, _:
                return None
        raise ForkError("the step makes variables as it is traced")

    def _op(self, graph: str, name: str) -> Any:
        """None for one that the step does not use in the end."""
        if graph and not functions.has_function(self.graph, graph):
            return None
        try:
            return (self._body(graph) if graph else self.graph).get_operation_by_name(name)
        except KeyError:
            return None


def _live_handles() -> dict[int, Any]:
    """Of variables and tables."""
    owners = live_instances(tf.Variable, tf.saved_model.experimental.TrackableResource)
    found = (vars(each).get("_handle", vars(each).get("_resource_handle")) for each in owners)
    return {h._id: h for h in found if isinstance(h, tf.__internal__.EagerTensor)}


def _unpack(data: bytes) -> Trace:
    unpacker = _Unpacker(data)
    trace, frames, inputs, captured = unpacker.load()
    graph, notes = unpacker.graph, trace.notes
    for op, made in frames.items():
        if op is not None:
            op._probe_frames = made
    notes.origins.pop(None, None)
    notes.layer_calls = [call for call in notes.layer_calls if call.layer is not None]
    offered = [tensor for _, tensors in trace.offered_losses for tensor in tensors]
    graph.inputs, graph.outputs = inputs, [*trace.returned, *offered]
    graph._probe_notes = GraphNotes(tracing.Origin(), notes)

    def step(*placeholders: Any) -> None:
        transcript = Transcript()
        given = [*placeholders, *map(transcript.capture, captured)]
        results = iter(transcript.inline(graph, given, tracing.Origin()))
        trace.notes, trace.returned = transcript.notes, [next(results) for _ in trace.returned]
        trace.offered_losses = [(n, [next(results) for _ in ts]) for n, ts in trace.offered_losses]

    trace.function = tf.function(step, autograph=False).get_concrete_function(*trace.arguments)
    trace.kept = Kept()
    return trace
