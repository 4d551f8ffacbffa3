"""Which ops would run in float32 if some layers did, without tracing the step again."""

from __future__ import annotations

from collections.abc import Set
from typing import Any

from probe._explain.trace.location import forward_of
from probe._explain.trace.program import Node, Value, is_half
from probe._explain.trace.step import Step
from probe._tf.private.tracing import frames_of


def ops_in_float32(step: Step, paths: Set[str]) -> set[Node] | None:
    """A layer's float32 result stays so, until it is cast, as a 16-bit layer casts its input.

    None if it would meet a 16-bit tensor on the way, which TensorFlow refuses.
    """
    wide: set[Node] = set()
    narrowing = {call.path for call in step.trace.notes.layer_calls if _narrows(call.layer)}

    def reaches(producer: Node, layers: tuple[str, ...]) -> bool:
        outers = (layers[: i + 1] for i in range(len(layers)))
        entered = (path for path in outers if producer.origin.layers[: len(path)] != path)
        return producer in wide and narrowing.isdisjoint(entered)

    for node in step.program.nodes:
        if node not in step.halves or node.origin.backward or node.origin.optimizer:
            continue
        layers = node.origin.layers
        if any("/".join(layers[: i + 1]) in paths for i in range(len(layers))):
            wide.add(node)
            continue
        operands = [_producer(value) for value in node.inputs if is_half(value.dtype)]
        is_narrowed = node.type == "Cast" and is_half(node.outputs[0].dtype)
        if not is_narrowed and any(reaches(operand, layers) for operand in operands):
            constants = {n for n in operands if n.type == "Const"}
            if not _promotes(node) and not (wide | constants).issuperset(operands):
                return None
            wide |= {node, *constants}
    # A model narrows its input on behalf of the layer that takes it.
    casts = (n for n in step.halves if n.type == "Cast" and not n.origin.backward)
    wide |= {n for n in casts if (users := _users(n.outputs[0])) and users <= wide}
    return wide | {node for node in step.halves if forward_of(step, node) in wide}


def _narrows(layer: Any) -> bool:
    casts = getattr(layer, "autocast", getattr(layer, "_autocast", True))
    return casts and layer.compute_dtype in ("float16", "bfloat16")


def _producer(value: Value) -> Node:
    while value.node.type in ("Placeholder", "IdentityN") and value.parents:
        value = value.parents[0]
    return value.node


def _users(value: Value) -> set[Node]:
    return {child.node for child in value.children if not child.node.origin.backward}


def _promotes(node: Node) -> bool:
    """Keras 3's own ops take the wider of two dtypes."""
    files = (frame.filename.replace("\\", "/") for frame in frames_of(node.op))
    return any(file.endswith("keras/src/backend/tensorflow/numpy.py") for file in files)
