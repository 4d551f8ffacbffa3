"""Run one of TensorFlow's ops, in its own precision or in a wider one."""

from __future__ import annotations

import contextlib
import functools
import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from probe._explain.engine.framework import NotRunnable, OpFailed, Precision
from probe._explain.program.changes import Change
from probe._explain.program.graph import HALVES, Node, Value
from probe._explain.program.traits import Does
from probe._explain.wording.phrase import say
from probe._tf.private.call_log import Exchange
from probe._tf.private.functions import read_only_array, run_op
from probe._tf.private.variables import scratch_variable
from probe._tf.replay import forms
from probe._tf.replay.kept import Kept, answer, turn_with

TABLE_READERS = {"LookupTableFindV2", "LookupTableSizeV2", "LookupTableExportV2"}
_WORLD_CHANGERS = ("Write", "Save", "MergeV2Checkpoints", "Abort", "Collective", "Nccl")
# In another format these would compute something else.
_FIXED_FORMAT = {"Bitcast", "DecodeRaw", "ParseTensor", "XlaCallModule"}
# XLA accumulates these in float32, where TensorFlow's own kernels may not.
_FUSED_SUMS = {"Sum", "Mean", "BiasAddGrad", "Softmax", "LogSoftmax", "AvgPool", "L2Loss"}
_FLOAT16_SPARE_BITS = 13
_SMALL_DRAW = 2.0**-12

# What each precision makes of the graph's dtypes. It is an index into this.
_AS_WRITTEN, _FLOAT32, _FLOAT64 = range(3)
_DTYPES = (
    {name: tf.as_dtype(name) for name in (*HALVES, "float32", "float64")},
    dict.fromkeys((*HALVES, "float32"), tf.float32) | {"float64": tf.float64},
    dict.fromkeys((*HALVES, "float32", "float64"), tf.float64),
)


@contextlib.contextmanager
def true_float32() -> Iterator[None]:
    """By default a GPU multiplies float32 as TF32, which has only float16's mantissa."""
    was_enabled = tf.config.experimental.tensor_float_32_execution_enabled()
    tf.config.experimental.enable_tensor_float_32_execution(False)
    try:
        yield
    finally:
        tf.config.experimental.enable_tensor_float_32_execution(was_enabled)


@contextlib.contextmanager
def _as_op_failed() -> Iterator[None]:
    """A form may not suit a value's shape or dtype, and an op may have no gradient."""
    try:
        yield
    except (tf.errors.OpError, ValueError, TypeError, LookupError) as error:
        raise OpFailed(str(error)) from error


def cast(tensor: Any, dtype: Any) -> Any:
    if tensor.dtype is dtype:
        return tensor
    return run_op("Cast", 1, [tensor], ("SrcT", tensor.dtype, "DstT", dtype, "Truncate", False))[0]


def widened(tensor: Any) -> Any:
    """There is one object for each dtype, and `==` on them is slow."""
    is_half = tensor.dtype is tf.float16 or tensor.dtype is tf.bfloat16
    return cast(tensor, tf.float32) if is_half else tensor


class Kernels:
    """`kept` has the results of the ops that must not be run again."""

    def __init__(self, kept: Kept | None, narrow: int = _AS_WRITTEN) -> None:
        self._kept, self._narrow = kept, narrow
        self._attrs: dict[tuple[Node, int], tuple[Any, ...]] = {}
        self._constants: dict[tuple[Node, int], Any] = {}
        self._draws: dict[tuple[Node, int], list[Any]] = {}
        self._on_cpu = not tf.config.list_logical_devices("GPU")

    @functools.cached_property
    def finer(self) -> Kernels:
        twin = Kernels(self._kept, _FLOAT32)
        twin._draws = self._draws
        return twin

    def array(self, tensor: Any) -> np.ndarray:
        return np.asarray(read_only_array(widened(tensor)))

    def tensor(self, array: np.ndarray | float, dtype: str) -> Any:
        return tf.cast(tf.constant(np.asarray(array)), dtype)

    def changed(self, change: Change, tensor: Any, seen: Mapping[Value, Any]) -> Any:
        with _as_op_failed():
            return forms.changed(change, tensor, seen)

    @contextlib.contextmanager
    def differentiating(self, sources: Sequence[Any]) -> Iterator[Callable[..., list[Any]]]:
        def differentiate(target: Any, wanted: Sequence[Any]) -> list[Any]:
            with tape.stop_recording(), _as_op_failed():
                found = tape.gradient(target, wanted, unconnected_gradients="zero")
                return list(map(tf.convert_to_tensor, found))

        with tf.GradientTape(persistent=True) as tape:
            tape.watch(sources)
            yield differentiate

    def run(
        self,
        node: Node,
        inputs: Sequence[Any],
        dtypes: Sequence[str],
        precision: Precision,
        turn: int = 0,
    ) -> list[Any]:
        # A handle that is still here is not that of a variable.
        if node.name not in TABLE_READERS and (
            "handle" in dtypes or node.name.startswith(_WORLD_CHANGERS)
        ):
            raise NotRunnable(say("not_copyable"))
        level = self._narrow + (precision is not Precision.NARROW)
        try:
            if precision is Precision.UNWRAPPED:
                return self._unwrapped(node, inputs)
            if node.does(Does.CALLS_OUT):
                return self._call_python(node, inputs, dtypes, level, turn)
            if node.does(Does.DRAWS):
                return self._draw(node, inputs, dtypes, level, turn)
            results = self._at(level, node, inputs, dtypes)
        except tf.errors.OpError as error:
            if isinstance(error, tf.errors.ResourceExhaustedError):
                raise
            raise OpFailed(re.sub(r"\{\{.*?\}\} *", "", error.message).split("\n")[0]) from None
        if precision is Precision.ROUNDED and node.is_half:
            return list(map(_round_mantissa, results, _result_dtypes(node, dtypes)))
        return results

    def _at(
        self, level: int, node: Node, inputs: Sequence[Any], dtypes: Sequence[str]
    ) -> list[Any]:
        if node.name in _FIXED_FORMAT:
            return self._run(_AS_WRITTEN, node, inputs, dtypes)
        if "container" in dtypes or any(value.dtype == "container" for value in node.outputs):
            # Lists and optionals always hold the wide format, so that both precisions can use it.
            return self._run(self._narrow + 1, node, inputs, dtypes)
        if level == _FLOAT64 and node.does(Does.CONVOLVES):  # very slow in float64
            level = _FLOAT32
        if level:
            try:
                return self._run(level, node, inputs, dtypes)
            except (
                tf.errors.NotFoundError,
                tf.errors.InvalidArgumentError,
                tf.errors.UnimplementedError,
            ):
                return (
                    self._at(level - 1, node, inputs, dtypes)
                    if level == _FLOAT64
                    else self._run(0, node, inputs, dtypes)
                )
        # Products accumulate in float32 on any device, and their 16-bit CPU kernels are very slow.
        is_product = self._on_cpu and node.does(Does.CONTRACTS | Does.CONVOLVES)
        if not (
            node.is_half and (is_product or (node.origin.compiled and node.name in _FUSED_SUMS))
        ):
            try:
                return self._run(_AS_WRITTEN, node, inputs, dtypes)
            except (tf.errors.NotFoundError, tf.errors.UnimplementedError):
                if not node.is_half:  # else only XLA has a kernel for this format
                    raise
        results = self._run(_FLOAT32, node, _converted(_AS_WRITTEN, inputs, dtypes), dtypes)
        return _converted(_AS_WRITTEN, results, _result_dtypes(node, dtypes))

    def _run(
        self, level: int, node: Node, inputs: Sequence[Any], dtypes: Sequence[str]
    ) -> list[Any]:
        if node.constant:
            if (node, level) not in self._constants:
                dtype = _DTYPES[level].get(node.outputs[0].dtype)
                tensor = tf.constant(
                    node.constant()
                    if level and dtype
                    else tf.make_ndarray(node.op.get_attr("value"))
                )
                self._constants[node, level] = cast(tensor, dtype or tensor.dtype)
            return [self._constants[node, level]]
        inputs = _converted(level, inputs, dtypes)
        if node.name in ("ReadVariableOp", "AssignVariableOp"):
            return inputs[-1:]
        if node.name == "ResourceGather":
            return [tf.gather(*inputs, batch_dims=node.op.get_attr("batch_dims"))]
        if node.name == "BatchMatMulV2" and (product := _as_one_product(node, *inputs)) is not None:
            return [product]
        copies = []
        for i, value in enumerate(node.inputs):
            if value.dtype == "handle" and dtypes[i] != "handle":
                copies.append((scratch_variable(inputs[i]), inputs[i].dtype))
                inputs[i] = copies[-1][0]
        if (node, level) not in self._attrs:
            self._attrs[node, level] = _attrs_of(node, _DTYPES[level])
        results = list(run_op(node.name, len(node.outputs), inputs, self._attrs[node, level]))
        for handle, dtype in copies if _writes(node) else ():
            results += run_op("ReadVariableOp", 1, [handle], ("dtype", dtype))
        return results

    def _unwrapped(self, node: Node, inputs: Sequence[Any]) -> list[Any]:
        if node.does(Does.CASTS):
            return [cast(inputs[0], tf.float64)]
        if node.does(Does.WRITES):
            return [cast(inputs[0], tf.float64) + cast(inputs[1], tf.float64)]
        kinds = [argument.type_attr for argument in node.op.op_def.input_arg]
        wide = [
            cast(x, tf.float64) if kinds[min(i, len(kinds) - 1)] == "T" else x
            for i, x in enumerate(inputs)
        ]
        attrs = list(_attrs_of(node, {}))
        attrs[attrs.index("T") + 1] = tf.float64.as_datatype_enum
        return run_op(node.name, 1, wide, tuple(attrs))

    def _draw(
        self, node: Node, inputs: Sequence[Any], dtypes: Sequence[str], level: int, turn: int
    ) -> list[Any]:
        drawn: Any
        if self._kept and node.op.name in self._kept.exchanges:
            drawn = self._kept.exchanges[node.op.name][0].outputs
        elif (drawn := self._draws.get((node, turn))) is None:
            drawn = self._run(_AS_WRITTEN, node, inputs, dtypes)
            if not node.name.startswith("Stateless"):  # whose seed is an input
                self._draws[node, turn] = drawn
        if level and node.does(Does.DRAWS_UNIFORM) and node.outputs[0].dtype in HALVES:
            # A 16-bit draw is exactly 0 once in 128 or 1,024 times; a float32 one hardly ever.
            return [tf.maximum(widened(drawn[0]), _SMALL_DRAW)]
        return list(drawn)

    def _call_python(
        self, node: Node, inputs: Sequence[Any], dtypes: Sequence[str], level: int, turn: int
    ) -> list[Any]:
        if self._kept is None:
            return self._run(_AS_WRITTEN, node, inputs, dtypes)
        exchanges = self._kept.exchanges.setdefault(node.op.get_attr("token").decode(), [])
        is_new, is_pure = turn == len(exchanges), node.name == "PyFuncStateless"
        if self._kept.may_call and (is_new or is_pure):
            results = self._run(_AS_WRITTEN, node, inputs, dtypes)
            exchanges += [Exchange(_converted(_AS_WRITTEN, inputs, dtypes), list(results))] * is_new
            return results
        turn = turn_with(exchanges, inputs, turn) if is_pure else turn
        is_linear = node.origin.backward and node.name == "EagerPyFunc"
        given = answer(exchanges[turn], inputs, is_linear) if turn < len(exchanges) else None
        if given is None:
            raise NotRunnable(say("not_called_again"))
        wanted = (_DTYPES[level].get(v.dtype) or tf.as_dtype(v.dtype) for v in node.outputs)
        return [
            cast(tf.convert_to_tensor(output, tf.string if dtype == tf.string else None), dtype)
            for output, dtype in zip(given, wanted, strict=False)
        ]


def _converted(level: int, tensors: Sequence[Any], dtypes: Sequence[str]) -> list[Any]:
    wanted = map(_DTYPES[level].get, dtypes)
    return [
        x if dtype is None else cast(x, dtype) for x, dtype in zip(tensors, wanted, strict=True)
    ]


def _writes(node: Node) -> bool:
    return not node.does(Does.GATHERS | Does.READS | Does.READS_SHAPE)


def _as_one_product(node: Node, x: Any, y: Any) -> Any:
    """A CPU multiplies a batch by one matrix many times faster as a single product."""
    is_one_matrix = y.shape[:-2].num_elements() == 1 and x.shape.rank >= max(y.shape.rank, 3)
    if not is_one_matrix or node.op.get_attr("adj_x") or not x.shape.num_elements():
        return None
    rows, matrix = tf.reshape(x, [-1, x.shape[-1]]), tf.reshape(y, y.shape[-2:])
    product = tf.matmul(rows, matrix, adjoint_b=node.op.get_attr("adj_y"))
    return tf.reshape(product, [*x.shape[:-1], product.shape[-1]])


def _result_dtypes(node: Node, dtypes: Sequence[str]) -> list[str]:
    written = [
        dtype for value, dtype in zip(node.inputs, dtypes, strict=True) if value.dtype == "handle"
    ]
    return [value.dtype for value in node.outputs] + written * _writes(node)


def _round_mantissa(tensor: Any, dtype: str) -> Any:
    if dtype != "float16" or tensor.dtype is not tf.float32:
        return cast(tensor, tf.bfloat16) if dtype == "bfloat16" else tensor
    unit, bits = 1 << _FLOAT16_SPARE_BITS, tf.bitcast(tensor, tf.int32)
    return tf.bitcast(tf.bitwise.bitwise_and(bits + unit // 2, -unit), tf.float32)


_private_seeds = itertools.count(1 << 40)


def _attrs_of(node: Node, dtypes: Mapping[str, Any]) -> tuple[Any, ...]:
    def convert(kind: str, value: Any) -> Any:
        if kind.startswith("list("):
            return [convert(kind[5:-1], item) for item in value]
        if kind == "type":
            return dtypes.get(value.name, value).as_datatype_enum
        if kind == "shape":
            return tf.TensorShape(value)
        return value.name if kind == "func" else value

    attrs = {a.name: convert(a.type, node.op.get_attr(a.name)) for a in node.op.op_def.attr}
    if "seed2" in attrs:
        # Eager kernels with equal seeds share a generator, and the user's must not advance.
        attrs["seed2"] = next(_private_seeds)
    return tuple(item for pair in attrs.items() for item in pair)
