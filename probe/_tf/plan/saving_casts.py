"""The layers that go to float32 only to save casts."""

from __future__ import annotations

import collections
from collections.abc import Collection, Sequence

from probe._tf.plan.boundaries import Boundaries
from probe._tf.plan.calls import Call
from probe._tf.plan.tree import OUTSIDE


def between_wide(
    boundaries: Boundaries, calls: Sequence[Call], wide: Collection[int], working: Collection[int]
) -> set[int]:
    """Groups with no matrix work whose neighbours are all float32: 16 bits would only add casts."""
    tree, leaders = boundaries.tree, boundaries.leaders
    neighbours: dict[int, set[int]] = collections.defaultdict(set)

    def link(a: int, b: int) -> None:
        if OUTSIDE not in (a, b) and leaders[a] != leaders[b]:
            neighbours[leaders[a]].add(leaders[b])
            neighbours[leaders[b]].add(leaders[a])

    in_graphs = [c for c in calls if tree.is_graph(c.caller) and not tree.is_graph(c.layer)]
    makers = {id(tensor): call.layer for call in in_graphs for tensor in call.outputs}
    for call in in_graphs:
        for tensor in call.inputs:
            link(call.layer, makers.get(id(tensor), OUTSIDE))
    for call in calls:
        if not tree.is_graph(call.caller):
            link(call.layer, call.caller)
    narrow = set(boundaries.groups) - set(wide)
    free = {g for g in narrow - set(working) if g in neighbours and not tree.is_graph(g)}
    while touching := {group for group in free if neighbours[group] & (narrow - free)}:
        free -= touching
    reached = set(wide)
    while joined := {group for group in free - reached if neighbours[group] & reached}:
        reached |= joined
    return reached - set(wide)
