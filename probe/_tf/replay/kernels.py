"""Run one op, in its own precision or in float32."""

from __future__ import annotations

import contextlib
import enum
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from probe._explain.trace.program import Node, is_half
from probe._tf.private import functions
from probe._tf.private.functions import PYTHON_CALLS, read_only_array, run_op
from probe._tf.private.variables import scratch_variable

VARIABLE_READERS = {"ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VariableShape"}
# In float32 these would compute something else.
_FIXED_FORMAT = {"Bitcast", "DecodeRaw", "ParseTensor", "XlaCallModule", *PYTHON_CALLS}
# These accumulate in float32 on any device, and their 16-bit CPU kernels are very slow.
_CONTRACTIONS = ("MatMul", "BatchMatMul", "Einsum", "Conv", "DepthwiseConv")
# XLA accumulates these in float32, where TensorFlow's own kernels may not.
_REDUCTIONS = {"Sum", "Mean", "BiasAddGrad", "Softmax", "LogSoftmax", "AvgPool", "L2Loss"}
_FLOAT16_SPARE_BITS = 13
_SMALL_DRAW = 2.0**-12


class Precision(enum.Enum):
    NATIVE = enum.auto()
    FLOAT32 = enum.auto()
    # The format's mantissa with float32's range and accumulators: what rounding alone costs.
    ROUNDED = enum.auto()


@contextlib.contextmanager
def true_float32() -> Iterator[None]:
    """By default a GPU multiplies float32 as TF32, which has only float16's mantissa."""
    was_enabled = tf.config.experimental.tensor_float_32_execution_enabled()
    tf.config.experimental.enable_tensor_float_32_execution(False)
    try:
        yield
    finally:
        tf.config.experimental.enable_tensor_float_32_execution(was_enabled)


def cast(tensor: Any, dtype: Any) -> Any:
    if tensor.dtype is dtype:
        return tensor
    attrs = ("SrcT", tensor.dtype, "DstT", dtype, "Truncate", False)
    return run_op("Cast", 1, [tensor], attrs)[0]


def widened(dtype: Any) -> Any:
    return tf.float32 if is_half(dtype) else dtype


def to_numpy(tensor: Any) -> np.ndarray:
    """In at least float32. Do not change it: it may be the tensor's own memory."""
    return read_only_array(cast(tensor, widened(tensor.dtype)))


def is_finite(array: np.ndarray) -> bool:
    return bool(np.isfinite(array).all())


def is_random(node: Node) -> bool:
    return functions.is_random(node.type)


def without_zeros(uniform: Any) -> Any:
    """A 16-bit uniform draw is exactly 0 once in 128 or 1,024 times; a float32 one hardly ever."""
    return tf.maximum(cast(uniform, tf.float32), _SMALL_DRAW)


def writes_variables(node: Node) -> bool:
    has_handle = any(value.dtype is tf.resource for value in node.inputs)
    return has_handle and node.type not in VARIABLE_READERS


def is_repeatable(node: Node) -> bool:
    """Whether running the op again in float32 gives a result to compare with."""
    containers = any(value.dtype is tf.variant for value in (*node.inputs, *node.outputs))
    return not (containers or is_random(node) or node.type in _FIXED_FORMAT)


class Kernels:
    """Runs ops as pure functions: a variable goes in as its value, and comes out after the outputs.

    Tensors may arrive in either precision; `dtypes` says what the graph has for each input.
    """

    def __init__(self) -> None:
        self._attrs: dict[tuple[Node, bool], tuple[Any, ...]] = {}
        self._constants: dict[tuple[Node, bool], Any] = {}
        self._on_cpu = not tf.config.list_logical_devices("GPU")

    def run(
        self, node: Node, inputs: Sequence[Any], dtypes: Sequence[Any], precision: Precision
    ) -> list[Any]:
        if not node.half or is_random(node) or node.type in _FIXED_FORMAT:
            return self._run(node, inputs, dtypes, wide=False)
        if not is_repeatable(node):
            # Lists and optionals always hold float32, so that either precision can use them.
            return self._run(node, inputs, dtypes, wide=True)
        if precision is Precision.NATIVE:
            return self._run_native(node, inputs, dtypes)
        try:
            results = self._run(node, inputs, dtypes, wide=True)
        except tf.errors.NotFoundError:
            return self._run(node, inputs, dtypes, wide=False)
        if precision is Precision.FLOAT32:
            return results
        pairs = zip(results, _result_dtypes(node, dtypes), strict=True)
        return [_round_mantissa(result, dtype) for result, dtype in pairs]

    def _run_native(self, node: Node, inputs: Sequence[Any], dtypes: Sequence[Any]) -> list[Any]:
        accumulates_wide = (self._on_cpu and node.type.startswith(_CONTRACTIONS)) or (
            node.origin.compiled and node.type in _REDUCTIONS
        )
        if not accumulates_wide:
            try:
                return self._run(node, inputs, dtypes, wide=False)
            except (tf.errors.NotFoundError, tf.errors.UnimplementedError):
                pass  # Only XLA has a kernel for this format.
        results = self._run(node, list(map(cast, inputs, dtypes)), dtypes, wide=True)
        return list(map(cast, results, _result_dtypes(node, dtypes)))

    def _run(
        self, node: Node, inputs: Sequence[Any], dtypes: Sequence[Any], *, wide: bool
    ) -> list[Any]:
        if node.type == "Const":
            return [self._constant(node, wide)]
        inputs = [
            cast(tensor, tf.float32 if wide else dtype) if is_half(dtype) else tensor
            for tensor, dtype in zip(inputs, dtypes, strict=True)
        ]
        if node.type == "ReadVariableOp":
            return inputs
        if node.type == "AssignVariableOp":
            return inputs[1:]
        if node.type == "BatchMatMulV2" and (product := _as_one_product(node, *inputs)) is not None:
            return [product]
        copies = {}
        for i, value in enumerate(node.inputs):
            if value.dtype is tf.resource and inputs[i].dtype is not tf.resource:
                copies[i] = (scratch_variable(inputs[i]), inputs[i].dtype)
                inputs[i] = copies[i][0]
        if (node, wide) not in self._attrs:
            self._attrs[node, wide] = _attrs_of(node, wide)
        results = list(run_op(node.type, len(node.outputs), inputs, self._attrs[node, wide]))
        if copies and writes_variables(node):
            for handle, dtype in copies.values():
                results += run_op("ReadVariableOp", 1, [handle], ("dtype", dtype))
        return results

    def _constant(self, node: Node, wide: bool) -> Any:
        if (node, wide) not in self._constants:
            if wide and node.literal is not None:
                tensor = tf.constant(node.literal)
            else:
                tensor = tf.constant(tf.make_ndarray(node.op.get_attr("value")))
                tensor = cast(tensor, tf.float32 if wide else node.outputs[0].dtype)
            self._constants[node, wide] = tensor
        return self._constants[node, wide]


def _as_one_product(node: Node, x: Any, y: Any) -> Any:
    """A CPU multiplies a batch by one matrix many times faster as a single product."""
    if (
        y.shape[:-2].num_elements() != 1
        or x.shape.rank < max(y.shape.rank, 3)
        or node.op.get_attr("adj_x")
        or not x.shape.num_elements()
    ):
        return None
    rows, matrix = tf.reshape(x, [-1, x.shape[-1]]), tf.reshape(y, y.shape[-2:])
    product = tf.matmul(rows, matrix, adjoint_b=node.op.get_attr("adj_y"))
    return tf.reshape(product, [*x.shape[:-1], product.shape[-1]])


def _result_dtypes(node: Node, dtypes: Sequence[Any]) -> list[Any]:
    pairs = zip(node.inputs, dtypes, strict=True)
    written = [dtype for value, dtype in pairs if value.dtype is tf.resource]
    return [value.dtype for value in node.outputs] + written * writes_variables(node)


def _round_mantissa(tensor: Any, dtype: Any) -> Any:
    if dtype != tf.float16:
        return cast(tensor, dtype)
    unit = 1 << _FLOAT16_SPARE_BITS
    bits = tf.bitcast(tensor, tf.int32)
    return tf.bitcast(tf.bitwise.bitwise_and(bits + unit // 2, -unit), tf.float32)


_private_seeds = itertools.count(1 << 40)


def _attrs_of(node: Node, wide: bool) -> tuple[Any, ...]:
    def convert(kind: str, value: Any) -> Any:
        if kind.startswith("list("):
            return [convert(kind[5:-1], item) for item in value]
        if kind == "type":
            return (widened(value) if wide else value).as_datatype_enum
        if kind == "shape":
            return tf.TensorShape(value)
        return value.name if kind == "func" else value

    attrs = {a.name: convert(a.type, node.op.get_attr(a.name)) for a in node.op.op_def.attr}
    if "seed2" in attrs:
        # Eager kernels with equal seeds share a generator, and the user's must not advance.
        attrs["seed2"] = next(_private_seeds)
    return tuple(item for pair in attrs.items() for item in pair)
