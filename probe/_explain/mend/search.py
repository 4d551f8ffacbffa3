"""Find few parts of a model whose wider format is enough, for a fix and for a plan."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import TypeVar

Part = TypeVar("Part", bound=Hashable)
Fault = TypeVar("Fault")


def must_stay_wide(
    candidates: Sequence[Part], wide: Collection[Part], fault: Callable[[frozenset[Part]], Fault]
) -> dict[Part, Fault] | None:
    """The parts to add to `wide`, each with the fault that it mends. None if no choice is enough.

    `fault` tells what goes wrong with some parts wide and the others narrow; it is false if nothing
    does. Earlier candidates have the better claim to stay narrow: a part is blamed only if the
    fault shows with it and those before it narrow, and not without it.
    """
    remaining = [part for part in candidates if part not in wide]
    culprits: dict[Part, Fault] = {}

    def fault_with(count: int) -> Fault:
        return fault(frozenset([*wide, *culprits, *remaining[count:]]))

    sound = 0
    while fault_with(len(remaining)):
        if not remaining or (not culprits and fault_with(0)):
            return None
        counts = range(len(remaining))
        first = bisect.bisect_left(counts, True, sound + 1, key=lambda n: bool(fault_with(n)))
        reason, sound = fault_with(first), first - 1
        culprits[remaining.pop(sound)] = reason
    return culprits
