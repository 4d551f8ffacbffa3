"""What a rule finds, before it is put into words."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from probe._explain.engine import measures
from probe._explain.engine.measures import LOSS, Measures
from probe._explain.evidence.examination import Replays
from probe._explain.limits import HARMFUL
from probe._explain.mend.judging import Harmed
from probe._explain.mend.remedies import Fix
from probe._explain.program.graph import Node
from probe._explain.wording.phrase import Phrase, say
from probe._findings.kinds import Severity
from probe._findings.parts import Cause, Harm


class Seen(NamedTuple):
    """The harm. `measured` is what a run's history could not tell of it."""

    harm: Harm
    opening: Phrase | None = None
    measured: Phrase | None = None


class Diagnosis(NamedTuple):
    """The fault arises `at` an op. `broken`, `magnified_by` and `then` tell where it goes on to."""

    severity: Severity
    kind: str
    at: Node | Cause
    why: Sequence[Phrase | None]
    fix: Fix
    seen: Seen | None = None
    broken: Node | None = None
    input: str = ""
    variables: tuple[str, ...] = ()
    then: Phrase | None = None
    magnified_by: Node | None = None

    def adding(self, *why: Phrase | None) -> Diagnosis:
        return self._replace(why=[*self.why, *why])


def advice(key: str, /, **facts: object) -> Fix:
    """A fix that cannot be tried."""
    return Fix(say(key, **facts))


def seen_non_finite(replays: Replays) -> Seen:
    if LOSS in replays.spoiled:
        is_nan = any(np.isnan(array).any() for array in replays.measured[LOSS])
        return Seen(Harm.NON_FINITE, say("loss_nan" if is_nan else "loss_inf", what=LOSS))
    first, *others = replays.spoiled
    more = say("nor_in_more", count=len(others)) if others else None
    return Seen(Harm.NON_FINITE, say("gradient_not_finite", what=first, more=more))


def seen_error(measured: Measures, exact: Measures, harmed: Harmed, wide: str) -> Seen:
    sizes = measures.gradient_norms(measured)
    if sizes and not any(sizes.values()):
        return Seen(Harm.SMALL_GRADIENTS, say("all_zero"))
    worst = max(harmed, key=lambda name: (name != LOSS, harmed[name]))
    size, others = measures.norm(measured[worst]), sum(n.kind == worst.kind for n in harmed) - 1
    is_small = size < (1 - HARMFUL) * measures.norm(exact[worst])
    harm = Harm.SMALL_GRADIENTS if is_small else Harm.WRONG_GRADIENTS
    more = say(f"more_{worst.kind}s", count=others) if others else None
    account = say(
        "is_off" if size else "is_zero", what=worst, error=harmed[worst], wide=wide, more=more
    )
    return Seen(Harm.LOST_UPDATES if worst.kind == "update" else harm, None, account)
