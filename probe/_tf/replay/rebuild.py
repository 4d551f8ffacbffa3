"""Rebuild a traced step as a real `tf.function` on copies of its variables."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from probe._explain.engine.replayer import Replayer
from probe._explain.program.graph import HALVES, Node, Value, downstream
from probe._explain.program.step import Step
from probe._explain.program.traits import Does
from probe._tf.private import functions
from probe._tf.replay.capture import Trace
from probe._tf.replay.kernels import TABLE_READERS, cast, widened

_HALF_ENUMS = [tf.as_dtype(name).as_datatype_enum for name in HALVES]
_FLOAT32_ENUM = tf.float32.as_datatype_enum


class NotRebuildableError(Exception):
    def __init__(self, node: Node) -> None:
        super().__init__(f"{node.name} acts on something that cannot be copied")
        self.node = node


def rebuild(
    trace: Trace, replayer: Replayer, *, in_float32: bool = False, fetch: Sequence[Value] = ()
) -> Callable[[], list[Any]]:
    """A function that runs the step, compiled if the original is, and returns `fetch`."""
    step = replayer.step
    definition = definition_without(trace, unwanted_ops(step), in_float32)

    def prepare(tensor: Any) -> Any:
        return widened(tensor) if in_float32 else tensor

    copies = {v.parameter: tf.Variable(prepare(replayer.start_of(v))) for v in step.variables}
    inputs = {value: prepare(x) for value, x in step.inputs.items() if value not in copies}
    inputs |= {
        value: prepare(cast(x, tf.as_dtype(value.dtype))) for value, x in replayer.forced.items()
    }

    # The batch is an argument, so that the work on it is not folded into a constant.
    @tf.function(autograph=False, jit_compile=trace.compiled)
    def run(*tensors: Any) -> list[Any]:
        mapping = dict(zip(map(tensor_name, inputs), tensors, strict=True))
        mapping |= {tensor_name(v): tf.convert_to_tensor(copy.handle) for v, copy in copies.items()}
        names = [tensor_name(value) for value in fetch]
        return tf.graph_util.import_graph_def(definition, mapping, names, name="step") or []

    functions.register_functions(definition.library, run)
    # Calling it untraced would count toward TensorFlow's warning about retracing.
    run.get_concrete_function(*inputs.values())
    return lambda: run(*inputs.values())


def definition_without(trace: Trace, nodes: set[Node], in_float32: bool = False) -> Any:
    """The step's graph, ready to be imported."""
    definition = trace.function.graph.as_graph_def()
    _disable(definition, nodes)
    if in_float32:
        _widen(definition)
    _rename_functions(definition)
    _fill_placeholders(definition)
    return definition


def tensor_name(value: Value) -> str:
    return value.node.op.outputs[value.node.outputs.index(value)].name


def unwanted_ops(step: Step) -> set[Node]:
    """Recording, logging and the like. Raises if the step's results need such an op."""
    nodes = step.nodes
    copied = downstream((v.parameter for v in step.variables), lambda v: v.dtype == "handle")

    def is_unsafe(node: Node) -> bool:
        foreign = any(v.dtype == "handle" and v not in copied for v in node.inputs)
        is_harmless = node.bodies or node.name in {"Identity", *TABLE_READERS}
        return (foreign and not is_harmless) or node.does(Does.CALLS_OUT)

    unwanted = {n for n in nodes if n.is_recording or n.does(Does.ONLY_ACTS) or is_unsafe(n)}
    needed = {value for node in nodes for body in node.bodies for value in body.results}
    for node in reversed(nodes):
        if node in unwanted and needed.intersection(node.outputs):
            if is_unsafe(node):
                raise NotRebuildableError(node)
            unwanted.remove(node)
        if node not in unwanted and node.name != "Identity":
            needed.update(node.inputs)
        elif node.name == "Identity":
            if node.outputs[0] in needed:
                needed.update(node.inputs)
            elif node.inputs[0].node.is_recording or is_unsafe(node.inputs[0].node):
                unwanted.add(node)
    return {node for node in unwanted if node.name not in ("Placeholder", "NoOp")}


def _bodies(definition: Any) -> dict[str, Iterable[Any]]:
    functions = {f.signature.name: f.node_def for f in definition.library.function}
    return {"": definition.node, **functions}


def _disable(definition: Any, nodes: set[Node]) -> None:
    """Turn ops into NoOps, which keeps the control edges through them."""
    functions = {f.signature.name for f in definition.library.function}
    names = {(n.op.graph.name if n.op.graph.name in functions else "", n.op.name) for n in nodes}
    for body, members in _bodies(definition).items():
        for member in members:
            if (body, member.name) in names:
                member.op = "NoOp"
                member.input[:] = [name for name in member.input if name.startswith("^")]
                member.ClearField("attr")
                member.ClearField("experimental_type")


def _widen(definition: Any) -> None:
    for members in _bodies(definition).values():
        for member in members:
            member.ClearField("experimental_type")
            for attr in member.attr.values():
                _widen_attr(attr)
    for function in definition.library.function:
        function.ClearField("arg_attr")
        for argument in (*function.signature.input_arg, *function.signature.output_arg):
            argument.ClearField("handle_data")
            argument.ClearField("experimental_full_type")
            if argument.type in _HALF_ENUMS:
                argument.type = _FLOAT32_ENUM


def _widen_attr(attr: Any) -> None:
    if attr.type in _HALF_ENUMS:
        attr.type = _FLOAT32_ENUM
    elif attr.tensor.dtype in _HALF_ENUMS:
        attr.tensor.CopyFrom(tf.make_tensor_proto(tf.make_ndarray(attr.tensor).astype(np.float32)))
    elif attr.list.type:
        attr.list.type[:] = [_FLOAT32_ENUM if t in _HALF_ENUMS else t for t in attr.list.type]


def _fill_placeholders(definition: Any) -> None:
    """The import leaves them unused, but XLA in TensorFlow 2.16 refuses even an unused one."""
    for member in definition.node:
        if member.op == "Placeholder":
            member.op = "Const"
            member.ClearField("attr")
            member.attr["dtype"].type = _FLOAT32_ENUM
            member.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(0.0))


def _rename_functions(definition: Any) -> None:
    """TensorFlow holds one definition for each name, and the originals are still registered."""
    suffix = f"_{uuid.uuid4().hex[:8]}"
    for members in _bodies(definition).values():
        for member in members:
            for attr in member.attr.values():
                for function in [attr.func] if attr.HasField("func") else attr.list.func:
                    function.name += suffix
    for function in definition.library.function:
        function.signature.name += suffix
    definition.library.ClearField("gradient")
