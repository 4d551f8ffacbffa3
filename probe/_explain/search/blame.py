"""Find the ops whose precision is enough to cause a harm."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Collection, Iterable, Mapping

from probe._explain.search.suspects import Damage
from probe._explain.trace.program import Node
from probe._explain.trace.step import Step

MAX_CULPRITS = 3
_GUESSES = 2

Test = Callable[[Collection[Node]], bool]
"""Whether the harm appears with these ops as written, and all others in float32."""


def blame(step: Step, damage: Mapping[Node, Damage], causes_harm: Test) -> list[Node]:
    """Look among the ops that damage their own result, and then among all."""
    return find_culprits(damage, causes_harm, damage) or find_culprits(step.halves, causes_harm)


def find_culprits(
    candidates: Iterable[Node],
    causes_harm: Test,
    damage: Mapping[Node, Damage] | None = None,
) -> list[Node]:
    """The earliest candidate that does harm with the rest in float32, then any that it needs."""
    remaining = sorted(candidates, key=lambda node: node.order)
    # The first op to wreck its own result is usually the cause; trying it saves a bisection.
    wrecking = [n for n in damage or () if damage and damage[n].is_severe and n in remaining]
    for node in wrecking[:_GUESSES]:
        if damage and causes_harm([node]):
            before = list(damage)[: list(damage).index(node)]
            earlier = [n for n in before if n in remaining and damage[n].kind != "rounding"]
            return find_culprits(earlier, causes_harm) or [node]
    if not remaining or not causes_harm(remaining):
        return []
    culprits: list[Node] = []
    while True:
        last = bisect.bisect_left(
            range(len(remaining) - 1),
            True,
            key=lambda i: causes_harm(culprits + remaining[: i + 1]),
        )
        culprits.append(remaining[last])
        del remaining[last:]
        if not remaining or len(culprits) == MAX_CULPRITS or causes_harm(culprits):
            return culprits
