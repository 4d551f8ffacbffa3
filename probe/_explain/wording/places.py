"""Name the layer, the op and the user's source line behind a node."""

from __future__ import annotations

import collections

from probe._explain.program.graph import HALVES, Node, Value, adds_a_variable, before_constants
from probe._explain.program.step import Step
from probe._explain.program.traits import Does
from probe._findings.parts import Cause


def locate(step: Step, node: Node) -> Cause:
    forward, layer = node.forward, layer_of(node)
    is_between = not layer and not forward.origin.optimizer
    return Cause(
        layer=layer,
        after_layer="/".join(_nearest_layer(step, forward)) if is_between else "",
        optimizer=forward.origin.optimizer,
        loss=step.framework.loss_of(forward),
        op=op_name(node),
        line=step.framework.line_of(forward),
    )


def layer_of(node: Node) -> str:
    node = node.forward
    path = node.origin.layers
    if node.does(Does.CASTS | Does.HOLDS):
        # A cast on a boundary belongs to the layer on its 16-bit side.
        is_narrowing = node.outputs[0].dtype in HALVES
        for value in _first_user(node.outputs[0]) if is_narrowing else node.inputs[:1]:
            if value.node.origin.layers[: len(path)] == path:
                path = value.node.origin.layers
    return "" if node.origin.optimizer else "/".join(path)


def op_name(node: Node) -> str:
    if node.does(Does.HOLDS) and (users := _first_user(node.outputs[0])):
        return f"{op_name(users[0].node)}'s constant"
    if node.forward is not node:
        return f"{node.name} (gradient of {node.forward.name})"
    return f"{node.name} (backward)" if node.origin.backward else node.name


def made_by(step: Step, value: Value) -> str:
    """The input, the layer or the op that a value is a part or a copy of."""
    value = before_constants(value, Does.REARRANGES)
    if value in step.batch:
        return f"the batch's input {step.batch[value]}"
    if variable := step.variable_in(value):
        return f"variable {variable.name}"
    node, layer = value.node, "/".join(value.node.origin.layers)
    has_weights = node.does(Does.CONTRACTS | Does.CONVOLVES) and any(
        map(step.variable_in, node.inputs)
    )
    return f"layer {layer}" if layer and (has_weights or adds_a_variable(node)) else node.name


def _first_user(value: Value) -> list[Value]:
    while value.children:
        value = value.children[0]
        if not value.node.does(Does.COPIES):
            return [value]
    return []


def _nearest_layer(step: Step, node: Node) -> tuple[str, ...]:
    pending = collections.deque(node.inputs or _first_user(node.outputs[0]) if node.outputs else [])
    seen = set(pending)
    while pending:
        value = pending.popleft()
        if value in step.layer_outputs:
            return step.layer_outputs[value]
        if not value.node.origin.backward:
            pending += (parent for parent in value.parents if parent not in seen)
            seen.update(value.parents)
    return ()
