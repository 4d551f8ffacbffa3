"""Find what makes a result inf or NaN: the ops to blame, and the values that they were given."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection
from typing import NamedTuple

import numpy as np

from probe._explain.engine.measures import is_finite
from probe._explain.engine.replayer import Event, Replayer, Result, Until
from probe._explain.evidence.blame import blame
from probe._explain.evidence.damage import Damage, Inspector, inspect
from probe._explain.evidence.growth import Growth, Sizes, find_growth
from probe._explain.evidence.lineage import Offence, find_offence
from probe._explain.program.graph import FORMATS, Node, Tensor, Value


class Taint(NamedTuple):
    """`made` gave the first non-finite value, and `nan` the first NaN.

    `given` is an input of `made` that was non-finite before the step.
    """

    made: Event
    given: Value | None
    nan: Event | None = None


class _Tracker:
    """An observer. Infinities that come to nothing, such as a mask's, are never asked about."""

    def __init__(self) -> None:
        self._taints: dict[int, tuple[weakref.ref[Tensor], Taint]] = {}

    def of(self, tensor: Tensor) -> Taint | None:
        reference, taint = self._taints.get(id(tensor), (None, None))
        return taint if reference and reference() is tensor else None

    def __call__(self, event: Event) -> None:
        taints = [taint for taint in map(self.of, event.inputs) if taint]
        inherited = max(taints, key=lambda taint: taint.nan is not None, default=None)
        for result, dtype in event.typed_results():
            taint = inherited if dtype == "container" else None
            if dtype in FORMATS and not is_finite(array := event.array(result)):
                given = (event.node.inputs[i] for i, x in event.operands() if not is_finite(x))
                taint = inherited or Taint(event, next(given, None))
                if taint.nan is None and np.isnan(array).any():
                    taint = taint._replace(nan=event)
            if taint:
                self._taints[id(result)] = (weakref.ref(result), taint)


class Breakage(NamedTuple):
    """`culprits` is empty where float32 breaks too."""

    culprits: list[Node]
    damage: dict[Node, Damage]
    taint: Taint | None
    offence: Offence | None = None
    growth: Growth | None = None

    @property
    def is_overflow(self) -> bool:
        return any(self.damage[n].kind == "overflow" for n in self.damage.keys() & self.culprits)

    @property
    def is_only_size(self) -> bool:
        """Whether values are too large, with no one op, loop or sample to answer for it."""
        if self.growth:
            return self.growth.kind in ("weights", "input", "depth") and not self.growth.outliers
        return self.is_overflow


def find_breakage(
    replayer: Replayer, spoiled: Callable[[Result], list[Tensor]], until: Until
) -> Breakage:
    """`spoiled` gives those of a replay's results that should be finite and are not."""

    def harms(nodes: Collection[Node]) -> bool:
        result = replayer.run("narrowing down the cause", nodes, until=until, keep_state=False)
        return bool(spoiled(result))

    culprits: list[Node] = []
    damage: dict[Node, Damage] = {}
    if replayer.narrow and not harms(()):
        damage = inspect(replayer, until)
        culprits = blame(replayer.narrow, damage, harms)
    # With all else wide, a culprit may meet values that the step as written never reached.
    observers = tracker, sizes, inspector = _Tracker(), Sizes(), Inspector(replayer, culprits)
    result = replayer.run(
        "following inf and NaN", culprits, observers=observers, until=until, keep_state=False
    )
    taint = next(filter(None, map(tracker.of, spoiled(result))), None)
    found = Breakage(culprits, damage | inspector.damage, taint)
    if not taint or taint.given:
        return found
    if offence := find_offence(replayer, culprits, taint.made, until):
        return found._replace(offence=offence)
    is_too_large = not culprits or taint.made.node in culprits
    return found._replace(
        growth=find_growth(replayer.step, sizes, taint.made.node) if is_too_large else None
    )
