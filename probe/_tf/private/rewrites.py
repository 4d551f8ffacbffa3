"""Letting Grappler rewrite a watched step just as it would the unwatched one.

It regroups a chain of sums or products, which changes their rounding, but only where nothing else
uses the results in between. So probe scans its own copy of such a result.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from probe._tf.private import graphs
from probe._tf.private.functions import CALLS

_SUMS = frozenset({"Add", "AddV2", "AddN", "Sub"})
_PRODUCTS = frozenset({"Mul", "Div", "RealDiv"})
_MERGES_INTO = dict.fromkeys(_SUMS, _SUMS) | dict.fromkeys(_PRODUCTS, _PRODUCTS)
_CONSTANTS = frozenset({"Const", "Fill"})
_MAY_DO_NOTHING = frozenset({"Identity", "StopGradient", "Reshape", "Sum"})
_COPY_MARK = {"_numerics_probe": tf.compat.v1.AttrValue(b=True)}  # or Grappler would remove copies


def keep_as_unwatched() -> None:
    """Call it where an op is added. It acts once the graph is built, and all uses are known."""
    if graphs.function_graph() is not None and not graphs.in_xla():
        graphs.when_built(graphs.current_graph(), _set_apart)


def _set_apart(graph: Any) -> None:
    copies: dict[str, tf.Tensor] = {}
    with graphs.untaped(), tf.control_dependencies(None):
        for op in graph.get_operations():
            if _is_probes(op):
                for index, tensor in enumerate(op.inputs):
                    if not _is_probes(tensor.op) and _may_merge(tensor):
                        op._update_input(index, _copy(tensor, copies))
            elif op.type == "Identity" and _waits_for_probe(op) and _is_in_the_way(op):
                with tf.control_dependencies(op.control_inputs):
                    graph.control_outputs.append(tf.no_op(graphs.NAME_SCOPE))
                op._remove_all_control_inputs()


def _is_probes(op: tf.Operation) -> bool:
    return graphs.NAME_SCOPE in op.name


def _waits_for_probe(op: tf.Operation) -> bool:
    return bool(op.control_inputs) and all(map(_is_probes, op.control_inputs))


def _is_in_the_way(identity: tf.Operation) -> bool:
    """One that waits is not removed. Grappler orders terms and factors by their names."""
    is_operand = any(op.type in _MERGES_INTO for op in _users(identity.outputs[0]))
    return is_operand or _may_merge(identity.inputs[0])


def _may_merge(tensor: tf.Tensor) -> bool:
    """A call may merge with it too, since calls are inlined first."""
    source = _source(tensor)
    uses = {op.type for op in _users(source)}
    if source.op.type in _SUMS:
        return not uses.isdisjoint(_SUMS | CALLS)
    if source.op.type not in _PRODUCTS or uses.isdisjoint(_PRODUCTS | CALLS):
        return False
    return not uses.isdisjoint(CALLS) or _is_uneven(source.op)


def _is_uneven(product: tf.Operation) -> bool:
    """Whether its chain has a constant, or factors of several shapes. No other is regrouped."""
    waiting, seen, shape = [product], {product}, product.outputs[0].shape
    while waiting:
        op = waiting.pop()
        makers = [_source(factor).op for factor in op.inputs]
        if any(x.shape != shape for x in op.inputs) or any(m.type in _CONSTANTS for m in makers):
            return True
        linked = {each for each in (*makers, *_users(op.outputs[0])) if each.type in _PRODUCTS}
        waiting += linked - seen
        seen |= linked
    return False


def _source(tensor: tf.Tensor) -> tf.Tensor:
    """What it is once the ops that do nothing have been removed."""
    source = earlier = tensor
    while earlier.op.type in _MAY_DO_NOTHING:
        earlier = earlier.op.inputs[0]
        if earlier.shape.is_compatible_with(tensor.shape):
            source = earlier
    return source


def _users(tensor: tf.Tensor) -> Iterator[tf.Operation]:
    """The user's ops that take it."""
    for op in tensor.consumers():
        if op.type in _MAY_DO_NOTHING and op.outputs[0].shape.is_compatible_with(tensor.shape):
            yield from _users(op.outputs[0])
        elif not _is_probes(op):
            yield op


def _copy(tensor: tf.Tensor, copies: dict[str, tf.Tensor]) -> tf.Tensor:
    """Of the whole chain that ends in it. Not by recursion, since a chain may be long."""
    wanted = [tensor]
    while wanted:
        op = wanted[-1].op
        chained = [each for each in op.inputs if _is_link(each, op)]
        if missing := [each for each in chained if each.name not in copies]:
            wanted += missing
        elif (name := wanted.pop().name) not in copies:
            links = {each.name: copies[each.name] for each in chained}
            copies[name] = _twin(op, [links.get(each.name, each) for each in op.inputs])
    return copies[tensor.name]


def _is_link(tensor: tf.Tensor, user: tf.Operation) -> bool:
    if user.type in _MAY_DO_NOTHING:
        return tensor is user.inputs[0] and _source(tensor).op.type in _MERGES_INTO
    return user.type in _MERGES_INTO.get(_source(tensor).op.type, ())


def _twin(op: Any, inputs: list[tf.Tensor]) -> tf.Tensor:
    # Grappler may keep it in place of the original, so its name must sort just as that one does.
    with op.graph.name_scope(None):
        name = op.graph.unique_name(f"{op.name}.{graphs.NAME_SCOPE}")
    twin = op.graph._create_op_internal(
        op.type,
        inputs,
        [output.dtype for output in op.outputs],
        name=f"{name}/",
        attrs={**op.node_def.attr, **_COPY_MARK},
    )
    twin._set_device(op.device)
    return twin.outputs[0]
