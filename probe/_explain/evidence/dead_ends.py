"""Find the op at which a gradient is lost, where it is so in float32 too."""

from __future__ import annotations

import collections
import math
from typing import Literal, NamedTuple

import numpy as np

from probe._explain.engine import measures
from probe._explain.engine.replayer import Event, Replayer
from probe._explain.evidence.growth import Sizes, role_of
from probe._explain.limits import CLOSED, NEARLY_ALL, RUNAWAY_ROUNDS
from probe._explain.program.graph import Node, Value, downstream, in_order, upstream
from probe._explain.program.step import Gradient, Variable
from probe._explain.program.traits import Does

Why = Literal[
    "off", "saturated", "clipped", "stepped", "lone", "zeros", "fading", "matrix", "unknown"
]


class DeadEnd(NamedTuple):
    """The first of `nodes` is nearest the loss. Together they let `passed` of the gradient by."""

    nodes: list[Node]
    passed: float
    why: Why
    given: float = 0  # the size of its operand
    variable: Variable | None = None
    event: Event | None = None


def find_dead_end(replayer: Replayer, starved: Gradient) -> DeadEnd | None:
    """Go back along the strongest path from the gradient to the loss, adding up each op's toll."""
    step, sizes = replayer.step, Sizes()
    flat: dict[Node, float] = {}
    lone: set[Node] = set()
    matrices: dict[Node, Event] = {}

    def look(event: Event) -> None:
        node = event.node
        if node.traits.limits and event.result().size:
            distance = np.abs(event.result()[..., None] - node.traits.limits).min(axis=-1)
            flat[node] = float(np.mean(distance < CLOSED))
        elif node.does(Does.AVERAGES) and math.prod(event.inputs[0].shape) == event.result().size:
            lone.add(node)
        elif node.traits.domain and node.traits.domain.matrix:
            matrices[node] = event

    result = replayer.run("following the gradient", observers=[sizes, look], until="gradients")
    seeds = [
        node.outputs[0] for node in step.nodes if node.is_seed and sizes.peaks.get(node.outputs[0])
    ]
    carried = downstream(seeds, lambda v: v.is_floating or v.dtype == "container")
    tolls: dict[object, dict[Node, float]] = collections.defaultdict(dict)
    path: list[Value] = []
    feeding = sizes.feeding(starved.parts[:1])
    while fresh := [v for v in feeding if v in carried and v in sizes.peaks and v not in path]:
        value = max(fresh, key=sizes.peaks.__getitem__)
        if path and (before := sizes.peaks[value]):
            node, after = path[-1].node.forward, sizes.peaks[path[-1]]
            each = tolls[role_of(step, node)]
            each[node] = each.pop(node, 1) * after / before
        path.append(value)
        feeding = sizes.feeding(value.node.inputs)
    if not tolls:  # some op's gradient is a constant 0
        steps = [n.forward for n in in_order(upstream(starved.parts)) if n.origin.backward]
        return next((DeadEnd([n], 0, "stepped") for n in steps if n.does(Does.ROUNDS)), None)
    worst = min(tolls.values(), key=lambda each: math.prod(each.values()))
    nodes, passed = list(worst)[::-1], math.prod(worst.values())
    node = min(nodes, key=worst.__getitem__)
    given = max((sizes.peaks.get(v, 0) for v in sizes.feeding(node.inputs[:1])), default=0)
    found = DeadEnd([node], worst[node], "unknown", given)
    # A value less its own mean is 0, whichever op the gradient's two halves cancel at.
    on_the_way = {value.node.forward for value in path} | {v.node for v in upstream(node.outputs)}
    for mean in sorted(lone & on_the_way, key=lambda node: node.order):
        if mean.origin.layers and starved.variable.parameter in upstream(mean.inputs):
            return DeadEnd([mean], passed, "lone")
    if passed > CLOSED:
        return found
    if node in matrices:
        return found._replace(why="matrix", event=matrices[node])
    if flat.get(node, 0) > NEARLY_ALL:
        return found._replace(why="saturated")
    if worst[node] == 0 and node.does(Does.RECTIFIES | Does.CLAMPS):
        return found._replace(why="off" if node.does(Does.RECTIFIES) else "clipped")
    if passed and len(nodes) >= RUNAWAY_ROUNDS:
        return DeadEnd(nodes, passed, "fading")
    # Weights that start at zero stop a gradient only until their own has moved them.
    for gradient in step.gradients:
        is_factor = any(step.variable_in(value) is gradient.variable for value in node.inputs)
        if is_factor and not replayer.kernels.array(gradient.variable.start).any():
            own = measures.dense(step, result, gradient)
            if own is not None and not own.any():
                return found._replace(why="zeros", variable=gradient.variable)
    return found
