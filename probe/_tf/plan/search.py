"""Finding few and cheap groups of layers whose float32 is enough."""

from __future__ import annotations

import bisect
import collections
from collections.abc import Callable, Collection, Sequence

from probe._tf.plan.boundaries import Boundaries
from probe._tf.plan.calls import Call
from probe._tf.plan.tree import OUTSIDE

Fault = Callable[[frozenset[int]], str]
"""What goes wrong with these groups in float32 and the others in 16 bits; empty if nothing."""


def find_culprits(
    candidates: Sequence[int], wide: Collection[int], fault: Fault
) -> dict[int, str] | None:
    """The groups to add to `wide`, each with the fault that it mends. None if no choice is enough.

    Earlier candidates have the better claim to 16 bits: a group is blamed only if the fault shows
    with it and those before it in 16 bits, and not without it.
    """
    remaining = [group for group in candidates if group not in wide]
    culprits: dict[int, str] = {}

    def fault_with(count: int) -> str:
        return fault(frozenset([*wide, *culprits, *remaining[count:]]))

    sound = 0
    while fault_with(len(remaining)):
        if not culprits and fault_with(0):
            return None
        counts = range(len(remaining))
        first = bisect.bisect_left(counts, True, sound + 1, key=lambda n: bool(fault_with(n)))
        reason, sound = fault_with(first), first - 1
        culprits[remaining.pop(sound)] = reason
    return culprits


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
