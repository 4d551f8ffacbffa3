"""Counting the multiplications in a model's matrix products and convolutions."""

from __future__ import annotations

import collections
import contextlib
import math

from probe._explain.engine.replayer import Event
from probe._explain.program.graph import Node
from probe._tf.plan.trial import Trial

_MATMULS = {"MatMul": "transpose_a"} | {f"BatchMatMul{v}": "adj_x" for v in ("", "V2", "V3")}


class _ForwardPassEnded(Exception):
    pass


def matrix_work(trial: Trial) -> collections.Counter[Node]:
    """For each op of the forward pass. The backward pass does twice as much, in the same dtype."""
    work: collections.Counter[Node] = collections.Counter()

    last = max(loss.node.order for loss in trial.step.losses)

    def count(event: Event) -> None:
        if event.node.order > last and event.node.origin.backward:
            raise _ForwardPassEnded
        if not event.node.origin.backward and (products := _multiplications(event)):
            work[event.node] += products

    with contextlib.suppress(_ForwardPassEnded):
        trial.replayer(1.0).run("counting matrix work", observers=[count], until="gradients")
    return work


def _multiplications(event: Event) -> int:
    node = event.node
    shapes = [tuple(tensor.shape) for tensor in event.inputs]
    results = math.prod(event.results[0].shape) if event.results else 0
    if node.name in _MATMULS:
        return results * shapes[0][-2 if node.op.get_attr(_MATMULS[node.name]) else -1]
    if node.name in ("Conv", "Conv2D", "Conv3D"):
        return results * math.prod(shapes[1][:-1])
    if node.name == "DepthwiseConv2dNative":
        return results * math.prod(shapes[1][:2])
    if node.name in ("Conv2DBackpropInput", "Conv3DBackpropInputV2"):  # transposed convolutions
        return math.prod(shapes[2]) * math.prod(shapes[1][:-1])
    if node.name.startswith("CudnnRNN"):
        return math.prod(shapes[0][:2]) * math.prod(shapes[3])
    if node.name == "Einsum" and len(shapes) == 2:
        operands, _, kept = node.op.get_attr("equation").decode().partition("->")
        before, _, after = operands.partition(",")[0].partition("...")
        sizes = dict(zip(before, shapes[0], strict=False))
        sizes |= dict(zip(after[::-1], shapes[0][::-1], strict=False))
        return results * math.prod(size for axis, size in sizes.items() if axis not in kept)
    return 0
