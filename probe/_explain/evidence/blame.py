"""Find the ops whose precision is enough to cause a harm."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Collection, Iterable, Mapping

from probe._explain.evidence.damage import Damage
from probe._explain.program.graph import Node

_MOST_CULPRITS = 3
_GUESSES = 2

Test = Callable[[Collection[Node]], bool]
"""Whether the harm appears with these ops as written, and all others in the wider format."""


def blame(among: Collection[Node], damage: Mapping[Node, Damage], harms: Test) -> list[Node]:
    """Look among the ops that damage their own result, and then among all."""
    return blame_suspects(among, damage, harms) or first_to_harm(among, harms)


def blame_suspects(
    among: Collection[Node], damage: Mapping[Node, Damage], harms: Test
) -> list[Node]:
    suspects = [node for node in damage if node in among]
    # The first op to wreck its own result is usually the cause; trying it saves a bisection.
    for node in [node for node in suspects if damage[node].is_severe][:_GUESSES]:
        if harms([node]):
            earlier = [n for n in suspects[: suspects.index(node)] if damage[n].kind != "rounding"]
            return first_to_harm(earlier, harms) or [node]
    return first_to_harm(suspects, harms)


def first_to_harm(candidates: Iterable[Node], harms: Test) -> list[Node]:
    """The earliest candidate that does harm with the rest wide, and then any that it needs."""
    remaining = sorted(candidates, key=lambda node: node.order)
    if not remaining or not harms(remaining):
        return []
    culprits: list[Node] = []
    while True:
        counts = range(1, len(remaining))
        last = bisect.bisect_left(counts, True, key=lambda n: harms(culprits + remaining[:n]))
        culprits.append(remaining[last])
        del remaining[last:]
        if not remaining or len(culprits) == _MOST_CULPRITS or harms(culprits):
            return culprits
