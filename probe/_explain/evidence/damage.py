"""Compare each op with its wider twin, on the same inputs."""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from probe._core.formats import Format
from probe._explain.engine.framework import NotRunnable, OpFailed, Precision
from probe._explain.engine.measures import relative_error, share
from probe._explain.engine.replayer import Event, Replayer, Until
from probe._explain.limits import EPSILONS, FLUSHED_SHARE, HARMFUL
from probe._explain.program.graph import FORMATS, Node, source
from probe._explain.program.step import Variable
from probe._explain.program.traits import Does
from probe._explain.wording.phrase import Phrase, say

# Earlier kinds make the better headline when several ops share the blame.
KINDS = ["count-overflow", "constant-lost", "overflow", "integers-merged", "update-lost"]
KINDS += ["underflow", "accumulation", "rounding"]
_EXACT = Does.MOVES | Does.RECTIFIES | Does.NEGATES
_UNREPEATABLE = Does.DRAWS | Does.CALLS_OUT
_LARGEST_LITERAL = 16


class Damage(NamedTuple):
    """What an op did to its own result. `account` follows the op's name in a sentence."""

    kind: str
    account: Phrase
    variable: Variable | None = None
    is_severe: bool = False  # the result as a whole is far off
    constant: float | None = None  # one that the format holds, for one that it lost

    @property
    def is_of_range(self) -> bool:
        """Whether a format with more exponents would have avoided it."""
        return self.kind in ("overflow", "underflow", "count-overflow") or bool(self.constant)


def inspect(replayer: Replayer, until: Until = "end") -> dict[Node, Damage]:
    """Every op that does more than round its result, and what it does."""
    inspector = Inspector(replayer, replayer.narrow - replayer.widened)
    purpose = f"comparing each op with {replayer.wide_name}"
    replayer.run(purpose, replayer.narrow, observers=[inspector], until=until)
    return inspector.damage


class Inspector:
    """An observer of the ops `among`. `damage` is in the order in which it was first done."""

    def __init__(self, replayer: Replayer, among: Collection[Node]) -> None:
        self.damage: dict[Node, Damage] = {}
        self._replayer = replayer
        self._among = {
            node
            for node in among
            if not node.does(_EXACT | _UNREPEATABLE)
            and not any(value.dtype == "container" for value in (*node.inputs, *node.outputs))
        }

    def __call__(self, event: Event) -> None:
        node = event.node
        if node not in self._among:
            return
        forms = [self._replayer.narrow_format(dtype) for _, dtype in event.typed_results()]
        if not any(forms) or _is_given_only_nan(event):
            return
        try:
            twin = self._replayer.kernels.run(node, event.inputs, event.dtypes, Precision.WIDE)
        except (OpFailed, NotRunnable):
            return
        variables = [None] * len(node.outputs) + event.written
        for result, wide, form, variable in zip(event.results, twin, forms, variables, strict=True):
            if form and result.shape == wide.shape:
                got, exact = event.array(result), event.array(wide)
                if not np.array_equal(got, exact) and (damage := _judge(event, got, exact, form)):
                    is_severe = relative_error([got], [exact]) > HARMFUL
                    self._keep(node, damage._replace(is_severe=is_severe))
                if variable and (damage := _lost_update(event, variable, got, exact)):
                    self._keep(node, damage)

    def _keep(self, node: Node, damage: Damage) -> None:
        known = self.damage.get(node)
        if known is None or KINDS.index(damage.kind) < KINDS.index(known.kind):
            self.damage[node] = damage


def _is_given_only_nan(event: Event) -> bool:
    if not event.inputs or event.dtypes[0] not in FORMATS:
        return False
    values = event.operand(0)
    return bool(values.size and np.isnan(values.flat[0]) and np.isnan(values).all())


def _judge(event: Event, got: np.ndarray, exact: np.ndarray, form: Format) -> Damage | None:
    node = event.node
    damage = lost_constant(node, got, exact, form) if is_constant(node) else None
    damage = damage or _out_of_range(got, exact, form) or _imprecise(got, exact, form)
    if damage and node.forward.does(Does.AVERAGES):
        count = int(exact.max()) if node.does(Does.HOLDS | Does.CASTS) else 0
        count = math.prod(event.inputs[0].shape) // exact.size if node is node.forward else count
        if count > form.max:
            return Damage("count-overflow", say("count_overflows", count=count, form=form))
    return damage


def is_constant(node: Node) -> bool:
    return node.does(Does.HOLDS | Does.CASTS) and bool(source(node.outputs[0]).node.constant)


def lost_constant(node: Node, got: np.ndarray, exact: np.ndarray, form: Format) -> Damage | None:
    """A literal that became 0, inf or exactly 1. A table of data is judged like any tensor."""
    lost = (got != exact) & np.isfinite(exact) & (np.isinf(got) | (got == 0) | (got == 1))
    if not lost.any() or (exact.size > _LARGEST_LITERAL and np.ptp(exact) != 0):
        return None
    before, after = exact[lost][0], got[lost][0]
    limit = None if after == 1 else say("smallest" if after == 0 else "largest", form=form)
    key = "is_lost" if node.does(Does.HOLDS) else "is_given_lost"
    account = say(key, before=before, after=after, form=form, limit=limit)
    stand_in = None if after == 1 else math.copysign(safe_constant(form, after != 0), before)
    return Damage("constant-lost", account, constant=stand_in)


def safe_constant(form: Format, is_large: bool) -> float:
    """The furthest power of ten that leaves the format a little room."""
    if is_large:
        return 10.0 ** math.floor(math.log10(form.max / 2))
    return 10.0 ** math.ceil(math.log10(form.min_normal))


def _out_of_range(got: np.ndarray, exact: np.ndarray, form: Format) -> Damage | None:
    finite = np.isfinite(exact)
    if (spoiled := finite & ~np.isfinite(got)).any():
        size = float(np.abs(exact[spoiled]).max())
        key = "overflows" if size > form.max else "overflows_inside"
        return Damage("overflow", say(key, which=spoiled, size=size, form=form))
    nonzero = finite & (exact != 0)
    flushed = nonzero & (got == 0)
    if (lost := share(flushed, nonzero)) <= FLUSHED_SHARE:
        return None
    size = float(np.median(np.abs(exact[flushed])))
    if size >= form.min_normal:
        return Damage("accumulation", say("gives_zero", size=size, form=form))
    return Damage("underflow", say("flushes", share=lost, size=size, form=form))


def _imprecise(got: np.ndarray, exact: np.ndarray, form: Format) -> Damage | None:
    if not (finite := np.isfinite(exact)).all():
        got, exact = got[finite], exact[finite]
    error, whole = relative_error([got], [exact]), 2 ** (form.mantissa_bits + 1)
    if error > EPSILONS * 2.0**-form.mantissa_bits:
        if (size := float(np.abs(exact).max())) < form.min_normal:
            return Damage("underflow", say("is_subnormal", error=error, size=size, form=form))
        return Damage("accumulation", say("drops_terms", error=error, whole=whole, form=form))
    if error and np.array_equal(exact, np.rint(exact)):
        i = np.abs(got - exact).argmax()
        account = say("merges", before=exact.flat[i], after=got.flat[i], whole=whole, form=form)
        return Damage("integers-merged", account)
    if np.any((np.abs(got) == 1) & (np.abs(exact) < 1)):
        return Damage("rounding", say("rounds_to_one", form=form))
    return None


def _lost_update(
    event: Event, variable: Variable, got: np.ndarray, exact: np.ndarray
) -> Damage | None:
    handles = [i for i, value in enumerate(event.node.inputs) if value.dtype == "handle"]
    before = event.operand(handles[event.written.index(variable)])
    if before.shape != got.shape:
        return None
    change, wanted = got - before, exact - before
    if not HARMFUL < relative_error([change], [wanted]) < math.inf:
        return None
    moving = wanted != 0
    step, size = (np.median(np.abs(array[moving])) for array in (wanted, before))
    lost = share(moving & (change == 0), moving)
    account = say("rounds_away", share=lost, variable=variable, step=step, size=size)
    return Damage("update-lost", account, variable, is_severe=True)
