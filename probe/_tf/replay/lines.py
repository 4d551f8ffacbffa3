"""The user's source line behind an op."""

from __future__ import annotations

import ast
import linecache
import math
import os
import sysconfig
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from probe._tf.private.tracing import frames_of

_HERE = Path(__file__).absolute()
_PROBE = f"{_HERE.parents[2]}{os.sep}"
# What lies beyond these only called the step.
_CALLERS = (str(_HERE.with_name("capture.py")), os.path.join(_PROBE, "_attach", "catching"))
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_PACKAGE_FOLDERS = {"site-packages", "dist-packages"}
_FRAMEWORKS = {"tensorflow", "keras", "tf_keras", "optree", "wrapt", "numpy"}


def user_line(frames: Iterable[Any]) -> str:
    """The innermost line outside the frameworks; if that is a library's, the user's own too."""
    lines: list[str] = []
    for frame in reversed(list(frames)):
        if frame.filename.startswith(_CALLERS):
            break
        package = _package_of(frame.filename)
        is_standard = not package and frame.filename.startswith((_STANDARD_LIBRARY, "<frozen"))
        is_made = (
            "__autograph_generated_file" in frame.filename
        )  # from code that it does not map back
        if is_standard or is_made or package in _FRAMEWORKS or frame.filename.startswith(_PROBE):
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
