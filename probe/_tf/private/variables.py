"""Variables' names, and the resource handles behind them."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from probe._core.private import imported
from probe._tf.private.functions import run_op

context = imported("tensorflow.python.eager.context")


def handles_of(variable: Any) -> list[Any]:
    """The resource handles behind a variable, one for each replica; none for anything else."""
    if not isinstance(variable, tf.Variable):
        variable = getattr(variable, "_value", None)  # Keras 3
    if not isinstance(variable, tf.Variable):
        return []
    variable = getattr(variable, "_variable", variable)  # Keras 2's AutoCastVariable
    return [part._handle for part in getattr(variable, "_values", [variable])]


def variable_dtype(handle: Any) -> Any:
    """The dtype behind a resource handle, or None for a resource that is not a variable."""
    data = getattr(handle, "_handle_data", None)
    if data is None or len(data.shape_and_type) != 1:
        return None
    return tf.as_dtype(data.shape_and_type[0].dtype)


def scratch_variable(value: Any) -> Any:
    """The handle of a new variable. It shares `value`'s buffer until the first write."""
    attrs = ("dtype", value.dtype, "shape", value.shape, "shared_name", context.anonymous_name())
    (handle,) = run_op("VarHandleOp", 1, [], attrs)
    run_op("AssignVariableOp", 0, [handle, value], ("dtype", value.dtype))
    return handle


def optimizer_variables(optimizer: Any) -> list[Any]:
    """A method in Keras 2's legacy optimizers, and a list in all others."""
    slots = optimizer.variables
    return slots if isinstance(slots, list) else slots()
