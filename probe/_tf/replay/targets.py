"""The values from the batch that an op or a loss takes only within a range."""

from __future__ import annotations

import math
from collections.abc import Iterator

from probe._explain.program.graph import Node, constant_in, downstream, in_order
from probe._explain.program.step import Bounded, Step

_SHARES, _COUNTS = (0.0, 1.0), (0.0, math.inf)
_DOMAINS = {
    "binary_crossentropy": _SHARES,
    "binary_focal_crossentropy": _SHARES,
    "sigmoid_cross_entropy_with_logits": _SHARES,
    "categorical_crossentropy": _COUNTS,
    "categorical_focal_crossentropy": _COUNTS,
    "poisson": _COUNTS,
}


def bounded_values(step: Step) -> list[Bounded]:
    found = [*filter(None, (_index(step, node) for node in step.nodes)), *_targets(step)]
    return [b for b in found if b.value in step.from_batch and b.value not in step.learned]


def _index(step: Step, node: Node) -> Bounded | None:
    if node.origin.backward or node.origin.optimizer:
        return None
    if node.name == "SparseSoftmaxCrossEntropyWithLogits":
        shape, axis = node.inputs[0].shape, -1
    elif node.name == "ResourceGather" and (table := step.variable_in(node.inputs[0])):
        shape, axis = tuple(table.start.shape), node.op.get_attr("batch_dims")
    elif node.name == "GatherV2" and (given := constant_in(node.inputs[2])) is not None:
        shape, axis = node.inputs[0].shape, int(given)
    else:
        return None
    count = shape and shape[axis]
    return (
        Bounded("id" if "Gather" in node.name else "label", node, node.inputs[1], 0, count - 1)
        if count
        else None
    )


def _targets(step: Step) -> Iterator[Bounded]:
    def loss_of(node: Node) -> str:
        is_logistic = "logistic_loss" in node.op.name
        return step.framework.loss_of(node) or "sigmoid_cross_entropy_with_logits" * is_logistic

    losses = {node: loss_of(node) for node in in_order(step.in_loss)}
    predicted = downstream(step.model_outputs)
    for node, loss in losses.items():
        for value in node.inputs if loss in _DOMAINS else ():
            if losses.get(value.node) != loss and value not in predicted and value.dtype != "bool":
                yield Bounded("target", node, value, *_DOMAINS[loss])
