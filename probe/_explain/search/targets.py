"""The values from the batch that an op or a loss takes only within a range."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from probe._explain.trace.location import keras_loss
from probe._explain.trace.program import Node, Value, constant_of, downstream, source, upstream
from probe._explain.trace.step import Step

_SHARES, _COUNTS = (0.0, 1.0), (0.0, math.inf)
_DOMAINS = {
    "binary_crossentropy": _SHARES,
    "binary_focal_crossentropy": _SHARES,
    "sigmoid_cross_entropy_with_logits": _SHARES,
    "categorical_crossentropy": _COUNTS,
    "categorical_focal_crossentropy": _COUNTS,
    "poisson": _COUNTS,
}


class Bounded(NamedTuple):
    """`node` takes `value` from `low` to `high`. `role` is "label", "id" or "target"."""

    role: str
    node: Node
    value: Value
    low: float
    high: float


def bounded_values(step: Step) -> list[Bounded]:
    found = [*filter(None, (_index(step, node) for node in step.program.nodes)), *_targets(step)]
    return [b for b in found if b.value in step.from_batch and b.value not in step.learned]


def _index(step: Step, node: Node) -> Bounded | None:
    if node.origin.backward or node.origin.optimizer:
        return None
    if node.type == "SparseSoftmaxCrossEntropyWithLogits":
        role, shape, axis = "label", node.inputs[0].shape, -1
    elif node.type == "ResourceGather" and (table := step.by_parameter.get(source(node.inputs[0]))):
        role, shape, axis = "id", table.start.shape, node.op.get_attr("batch_dims")
    elif node.type == "GatherV2" and (given := source(node.inputs[2]).node).type == "Const":
        role, shape, axis = "id", node.inputs[0].shape, int(constant_of(given))
    else:
        return None
    return (
        Bounded(role, node, node.inputs[1], 0, shape[axis] - 1)
        if shape.rank and shape[axis]
        else None
    )


def _targets(step: Step) -> Iterator[Bounded]:
    nodes = {value.node for value in step.behind_loss - upstream(step.model_outputs)}
    losses = {node: _loss_of(node) for node in sorted(nodes, key=lambda node: node.order)}
    predicted = downstream(step.model_outputs)
    for node, loss in losses.items():
        for value in node.inputs if loss in _DOMAINS else ():
            if (
                losses.get(value.node) != loss
                and value not in predicted
                and not value.dtype.is_bool
            ):
                yield Bounded("target", node, value, *_DOMAINS[loss])


def _loss_of(node: Node) -> str:
    if node.op is None:
        return ""
    is_logistic = "logistic_loss" in node.op.name
    return keras_loss(node.op) or "sigmoid_cross_entropy_with_logits" * is_logistic
