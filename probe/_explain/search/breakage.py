"""Find what makes a result inf or NaN: the ops to blame, and the values that they were given."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from probe._explain.replay.replayer import Event, Replayer, Result, Until
from probe._explain.search.blame import blame
from probe._explain.search.sizes import Sizes, Spring, find_spring
from probe._explain.search.suspects import Damage, Inspector, inspect
from probe._explain.search.taint import Taint, Tracker
from probe._explain.trace.program import Node


class Breakage(NamedTuple):
    """`culprits` is empty where float32 breaks too."""

    culprits: list[Node]
    damage: dict[Node, Damage]
    taint: Taint | None
    spring: Spring | None

    @property
    def is_overflow(self) -> bool:
        return any(
            self.damage[node].kind == "overflow" for node in self.culprits if node in self.damage
        )

    @property
    def is_only_size(self) -> bool:
        """Whether values are too large, with no one op, loop or sample to answer for it."""
        if self.spring:
            return self.spring.kind in ("weights", "input") and not self.spring.outliers
        return self.is_overflow


def find_breakage(
    replayer: Replayer, spoiled: Callable[[Result], list[Any]], until: Until
) -> Breakage:
    """`spoiled` gives those of a replay's results that should be finite and are not."""
    step = replayer.step

    def causes_harm(nodes: Collection[Node]) -> bool:
        return bool(
            spoiled(replayer.run("narrowing down the cause", nodes, until=until, keep_state=False))
        )

    culprits: list[Node] = []
    damage: dict[Node, Damage] = {}
    if step.halves and not causes_harm(()):
        damage = inspect(replayer, until=until)
        culprits = blame(step, damage, causes_harm)

    # With all else in float32, a culprit may meet values that the step as written never reached.
    tracker, sizes, inspector = Tracker(), Sizes(), Inspector(replayer, culprits)

    def follow(event: Event) -> None:
        tracker(event)
        sizes(event)
        inspector(event)

    result = replayer.run(
        "following inf and NaN", culprits, observer=follow, until=until, keep_state=False
    )
    taint = next(filter(None, map(tracker.of, spoiled(result))), None)
    is_too_large = taint and not taint.given and (not culprits or taint.made.node in culprits)
    spring = find_spring(step, sizes, taint.made.node) if taint and is_too_large else None
    return Breakage(culprits, damage | inspector.damage, taint, spring)
