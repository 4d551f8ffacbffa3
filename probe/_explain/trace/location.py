"""Name the layer, the op and the user's source line behind a node."""

from __future__ import annotations

import ast
import collections
import linecache
import math
import os
import sysconfig
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from probe._explain.trace.program import (
    HALVES,
    LINEAR,
    REARRANGING,
    Node,
    Value,
    downstream,
    source,
)
from probe._explain.trace.step import Step, Variable
from probe._findings.parts import Cause
from probe._tf.private.tracing import frames_of

_HERE = Path(__file__).absolute()
_PROBE = f"{_HERE.parents[2]}{os.sep}"
# What lies beyond these only called the step.
_CALLERS = (
    os.path.join(_PROBE, "_tf", "replay", "capture.py"),
    os.path.join(_PROBE, "_attach", "catching"),
)
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_PACKAGE_FOLDERS = {"site-packages", "dist-packages"}
_FRAMEWORKS = {"tensorflow", "keras", "tf_keras", "optree", "wrapt", "numpy"}


def locate(step: Step, node: Node, variable: Variable | None = None) -> Cause:
    forward = forward_of(step, node)
    return _owner(step, forward)._replace(
        variables=(variable.name,) if variable else (),
        loss=keras_loss(forward.op),
        op=op_name(step, node),
        line=source_line(forward.op),
    )


def made_by(step: Step, value: Value) -> str:
    """The input, the layer or the op that a value is a part or a copy of."""
    value = source(value, REARRANGING)
    while (
        value.node.type in ("Mul", "RealDiv", "AddV2")
        and source(value.node.inputs[1]).node.type == "Const"
    ):
        value = source(value.node.inputs[0], REARRANGING)
    if value in step.batch:
        return f"the batch's input {step.batch[value]}"
    if variable := step.by_parameter.get(source(value, ["ReadVariableOp"])):
        return f"variable {variable.name}"
    is_layers = value.node.type in LINEAR or (
        value.node.type == "AddV2" and adds_a_variable(value.node)
    )
    layer = "/".join(value.node.origin.layers)
    return f"layer {layer}" if layer and is_layers else value.node.type


def adds_a_variable(node: Node) -> bool:
    return any(source(value, REARRANGING).node.type == "ReadVariableOp" for value in node.inputs)


def forward_of(step: Step, node: Node) -> Node:
    """The op that a backward op differentiates; any other op is its own."""
    origin = node.origin
    if origin.backward and origin.forward is None and node.type == "AddN":
        return forward_of(step, node.inputs[0].node)  # The tape's own sum of gradients.
    return step.program.node(origin.forward) or node


def op_name(step: Step, node: Node) -> str:
    forward = forward_of(step, node)
    if node.type == "Const" and (users := _first_user(node.outputs[0])):
        return f"{op_name(step, users[0].node)}'s constant"
    if forward is not node:
        return f"{node.type} (gradient of {forward.type})"
    return f"{node.type} (backward)" if node.origin.backward else node.type


def source_line(op: Any) -> str:
    return user_line(frames_of(op))


def user_line(frames: Iterable[Any]) -> str:
    """The innermost line outside the frameworks; if that is a library's, the user's own too."""
    lines: list[str] = []
    for frame in reversed(list(frames)):
        if frame.filename.startswith(_CALLERS):
            break
        package = _package_of(frame.filename)
        is_standard = not package and frame.filename.startswith((_STANDARD_LIBRARY, "<frozen"))
        if is_standard or package in _FRAMEWORKS or frame.filename.startswith(_PROBE):
            continue
        if not (package and lines):
            lines.append(f"{_function_name(frame)} at {_shortened(frame.filename)}:{frame.lineno}")
        if not package:
            break
    return ", called from ".join(lines)


def _function_name(frame: Any) -> str:
    """For a lambda or a comprehension: the name that it is given, or the function around it."""
    if (frame.name and not frame.name.startswith("<")) or frame.name == "<module>":
        return frame.name
    try:
        tree = ast.parse("".join(linecache.getlines(frame.filename)))
    except SyntaxError:
        return "lambda"
    name, is_lambda = "<module>", False
    for node in ast.walk(tree):  # from the outside in
        if not getattr(node, "lineno", math.inf) <= frame.lineno <= getattr(node, "end_lineno", 0):
            continue
        if isinstance(node, ast.Assign) and isinstance(node.value, ast.Lambda):
            return ast.unparse(node.targets[0])
        if isinstance(node, ast.FunctionDef):
            name = node.name
        is_lambda |= isinstance(node, ast.Lambda)
    return f"lambda in {name}" if is_lambda else name


def keras_loss(op: Any) -> str:
    for frame in frames_of(op):
        is_keras = _package_of(frame.filename) in ("keras", "tf_keras")
        is_loss = is_keras and os.path.basename(frame.filename) == "losses.py"
        if is_loss and frame.name != "call" and not frame.name.startswith("_"):
            return frame.name
    return ""


def _package_of(filename: str) -> str:
    parts = filename.split(os.sep)
    return next((parts[i + 1] for i, part in enumerate(parts[:-1]) if part in _PACKAGE_FOLDERS), "")


def _shortened(filename: str) -> str:
    if package := _package_of(filename):
        return filename[filename.index(f"-packages{os.sep}{package}") :].partition(os.sep)[2]
    return filename.removeprefix(os.getcwd() + os.sep)


def _owner(step: Step, node: Node) -> Cause:
    if node.origin.optimizer:
        return Cause(optimizer=node.origin.optimizer)
    path = node.origin.layers
    if node.type in ("Cast", "Const"):
        # A cast on a boundary belongs to the layer on its 16-bit side.
        is_narrowing = node.outputs[0].dtype in HALVES
        beside = _first_user(node.outputs[0]) if is_narrowing else node.inputs[:1]
        for value in beside:
            if value.node.origin.layers[: len(path)] == path:
                path = value.node.origin.layers
    if path:
        return Cause(layer="/".join(path))
    return Cause(after_layer="/".join(_nearest_layer(step, node)))


def first_reader(variable: Variable) -> Node | None:
    """The first op to compute with a variable."""
    copies = {"ReadVariableOp", "Cast", "Identity", "Placeholder", *REARRANGING}
    reached = downstream([variable.parameter], lambda value: value.node.type in copies)
    readers = (value.node for value in reached if value.node.type not in copies)
    return min(readers, key=lambda node: node.order, default=None)


def _first_user(value: Value) -> list[Value]:
    while value.children:
        value = value.children[0]
        if value.node.type not in ("Identity", "Placeholder"):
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
