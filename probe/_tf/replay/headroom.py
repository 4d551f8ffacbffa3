"""Measure how near each 16-bit op of the forward pass is to its format's limit."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from probe._explain.program.graph import FORMATS, HALVES, Node, Value, source
from probe._explain.program.step import Step
from probe._explain.program.traits import Does
from probe._explain.wording.places import locate
from probe._findings.parts import Cause
from probe._tf import snapshots
from probe._tf.private import accesses, functions
from probe._tf.private.variables import variable_dtype
from probe._tf.replay.capture import Trace
from probe._tf.replay.rebuild import definition_without, tensor_name, unwanted_ops
from probe._tf.replay.recorded import arguments_for
from probe._tf.replay.traced import Traced


class HeadroomMeter:
    """One graph of the forward pass, on the live variables. It writes nothing.

    `ops` has the place and the limit of each. Raises `NotRebuildableError` as `rebuild` does.
    """

    def __init__(self, trace: Trace) -> None:
        step = Traced(trace).step
        measured = dict(_measurable(step))
        self.ops: list[tuple[Cause, float]] = [
            (locate(step, value.node), FORMATS[value.dtype].max) for value in measured.values()
        ]
        writers = {node for node in step.nodes if node.does(Does.WRITES) and not node.outputs}
        definition = definition_without(trace, unwanted_ops(step) | writers)
        kept = _keep_only(definition, {value.node.op.name for value in measured})
        parameters = [value for value in step.inputs if value.node.op.name in kept]
        self._trace = Trace(arguments=trace.arguments)
        captured = [step.inputs[value] for value in parameters if value not in step.batch]
        variables = (handle for handle in captured if accesses.is_variable(handle))
        self._seeds = {id(h): h for h in variables if not variable_dtype(h).is_floating}
        places = [i for i, value in enumerate(step.batch) if value in parameters]
        given, names = list(map(tensor_name, parameters)), list(map(tensor_name, measured))
        dtypes = [value.dtype for value in measured.values()]

        @tf.function(autograph=False)
        def measure(*batch: Any) -> Any:
            tensors = map(tf.convert_to_tensor, [*(batch[i] for i in places), *captured])
            results = tf.graph_util.import_graph_def(
                definition, dict(zip(given, tensors, strict=True)), names
            )
            return tf.stack(list(map(_peak, results, dtypes)))

        functions.register_functions(definition.library, measure)
        self._measure = measure.get_concrete_function(*trace.arguments) if measured else None
        self._owner = measure  # of the graph's functions

    def __call__(self, batch: Mapping[str, Any]) -> np.ndarray:
        """The largest finite magnitude of each op. For a batch of other shapes, on the trace's."""
        if not self._measure:
            return np.zeros(0)
        arguments = arguments_for(self._trace, batch) or self._trace.arguments
        # A generator's state moves on with each draw.
        with snapshots.restoring(self._seeds, lambda: accesses.read_all(self._seeds)):
            return self._measure(*arguments).numpy()


def _measurable(step: Step) -> Iterator[tuple[Value, Value]]:
    """What to fetch, and the value that it holds. A loop lists those that its gradient needs."""

    def is_wanted(value: Value) -> bool:
        varies = value in step.learned or value in step.from_batch
        return (
            value.dtype in HALVES
            and varies
            and not value.node.does(Does.MOVES)
            and not value.node.bodies
        )

    for node in step.main.nodes:
        if not node.origin.backward and not step.behind_loss.isdisjoint(node.outputs):
            yield from ((value, value) for value in node.outputs if is_wanted(value))
            results = node.bodies[1].results if node.does(Does.LOOPS) else []
            for output, result in zip(node.outputs, results, strict=False):
                push: Node = source(result).node
                if push.name == "TensorListPushBack" and is_wanted(push.inputs[1]):
                    yield output, push.inputs[1]


def _peak(tensor: Any, dtype: str) -> Any:
    if tensor.dtype == tf.variant:
        tensor = tf.raw_ops.TensorListStack(
            input_handle=tensor, element_shape=-1, element_dtype=dtype
        )
    sizes = tf.abs(tf.cast(tensor, tf.float32))
    return tf.reduce_max(tf.where(sizes < np.inf, sizes, 0))


def _keep_only(definition: Any, wanted: set[str]) -> set[str]:
    """Gives the names of the ops that are left: those whose results these need."""
    members, pending, kept = {m.name: m for m in definition.node}, list(wanted), set(wanted)
    while pending:
        member = members[pending.pop()]
        member.input[:] = [name for name in member.input if not name.startswith("^")]
        member.attr.pop("_class", None)
        fresh = {name.partition(":")[0] for name in member.input} - kept
        kept |= fresh
        pending += fresh
    for index in reversed(range(len(definition.node))):
        if definition.node[index].name not in kept:
            del definition.node[index]
    return kept
