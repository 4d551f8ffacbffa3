"""Compare each 16-bit op with its float32 twin, on the same inputs."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from probe._analysis.thresholds import EPSILONS, FLUSHED_SHARE, HARMFUL
from probe._core.formats import TARGETS, Format
from probe._core.text import number
from probe._explain.replay.measures import percent, relative_error
from probe._explain.replay.replayer import Event, Replayer, Until
from probe._explain.trace.location import forward_of
from probe._explain.trace.program import Node, is_half, source
from probe._explain.trace.step import Variable
from probe._tf.private.functions import read_only_array
from probe._tf.replay.kernels import Precision, is_repeatable, to_numpy

# Earlier kinds make the better headline when several ops share the blame.
KINDS = (
    "count-overflow",
    "constant-lost",
    "overflow",
    "integers-merged",
    "update-lost",
    "underflow",
    "accumulation",
    "rounding",
)
_EXACT = {"Reshape", "Transpose", "ExpandDims", "Squeeze", "StridedSlice", "ConcatV2", "Pack"}
_EXACT |= {"Relu", "ReluGrad", "SelectV2", "Neg", "ReadVariableOp", "Tile", "BroadcastTo", "Pad"}


@dataclass(frozen=True)
class Damage:
    """What an op did to its own result. `account` follows the op's name in a sentence."""

    kind: str
    account: str
    variable: Variable | None = None
    is_severe: bool = False  # the result as a whole is far off
    constant: float | None = None  # one that the format holds, for one that it lost

    @property
    def is_of_range(self) -> bool:
        """Whether a format with more exponents would have avoided it."""
        return self.kind in ("overflow", "underflow", "count-overflow") or bool(self.constant)


def inspect(replayer: Replayer, *, until: Until = "end") -> dict[Node, Damage]:
    """Every op that does more than round its result, and what it does."""
    halves = replayer.step.halves
    inspector = Inspector(replayer, halves - replayer.widened)
    replayer.run("comparing each op with float32", halves, observer=inspector, until=until)
    return inspector.damage


class Inspector:
    """An observer of the ops `among`. `damage` is in the order in which it was first done."""

    def __init__(self, replayer: Replayer, among: Collection[Node]) -> None:
        self.damage: dict[Node, Damage] = {}
        self._replayer = replayer
        self._among = {node for node in among if node.type not in _EXACT and is_repeatable(node)}

    def __call__(self, event: Event) -> None:
        node = event.node
        if node not in self._among:
            return
        if not any(is_half(result.dtype) for result in event.results):
            return
        if event.inputs and event.inputs[0].dtype.is_floating and _is_all_nan(event.inputs[0]):
            return
        try:
            twin = self._replayer.kernels.run(node, event.inputs, event.dtypes, Precision.FLOAT32)
        except tf.errors.OpError:
            return
        targets = [None] * len(node.outputs) + event.written
        for result, exact, variable in zip(event.results, twin, targets, strict=True):
            if is_half(result.dtype) and result.shape == exact.shape:
                form = TARGETS[result.dtype.name]
                got, wanted = to_numpy(result), to_numpy(exact)
                if damage := self._judge(event, got, wanted, form):
                    is_severe = relative_error([got], [wanted]) > HARMFUL
                    self._keep(node, dataclasses.replace(damage, is_severe=is_severe))
                if variable:
                    self._keep(node, _lost_update(event, variable, result, exact))

    def _keep(self, node: Node, damage: Damage | None) -> None:
        known = self.damage.get(node)
        if damage and (known is None or KINDS.index(damage.kind) < KINDS.index(known.kind)):
            self.damage[node] = damage

    def _judge(
        self, event: Event, got: np.ndarray, exact: np.ndarray, form: Format
    ) -> Damage | None:
        if np.array_equal(got, exact):
            return None
        node = event.node
        damage = lost_constant(node, got, exact, form) if is_constant(node) else None
        damage = damage or _out_of_range(got, exact, form) or _imprecise(got, exact, form)
        if damage and forward_of(self._replayer.step, node).type == "Mean":
            if node.type == "Mean":
                count = int(np.prod(event.inputs[0].shape)) // exact.size
            else:
                count = int(exact.max()) if node.type in ("Const", "Cast") else 0
            if count > form.max:
                account = f"averages {count:,} {form.name} values, and that count is inf in"
                return Damage("count-overflow", f"{account} {form.name} {_largest(form)}")
        return damage


def _is_all_nan(tensor: object) -> bool:
    """Nearly always the first value settles it."""
    values = read_only_array(tensor)
    return bool(
        values.size and values.flat[0] != values.flat[0] and np.isnan(to_numpy(tensor)).all()
    )


def is_constant(node: Node) -> bool:
    return node.type in ("Const", "Cast") and source(node.outputs[0]).node.type == "Const"


def lost_constant(node: Node, got: np.ndarray, exact: np.ndarray, form: Format) -> Damage | None:
    """A literal that became 0, inf or exactly 1. A table of data is judged like any tensor."""
    if exact.size == 0 or (exact.size > 16 and np.ptp(exact) != 0):
        return None
    lost = (got != exact) & np.isfinite(exact) & (np.isinf(got) | (got == 0) | (got == 1))
    if not lost.any():
        return None
    verb = "is" if node.type == "Const" else "is given the constant"
    before, after = exact[lost][0], got[lost][0]
    limit = _smallest(form) if after == 0 else "" if after == 1 else _largest(form)
    account = f"{verb} {before:.7g}, which is {after:g} in {form.name} {limit}"
    stand_in = None if after == 1 else math.copysign(safe_constant(form, after != 0), before)
    return Damage("constant-lost", account.strip(), constant=stand_in)


def safe_constant(form: Format, is_large: bool) -> float:
    """The furthest power of ten that leaves the format a little room."""
    exponent = (
        math.floor(math.log10(form.max / 2)) if is_large else math.ceil(math.log10(form.min_normal))
    )
    return 10.0**exponent


def _out_of_range(got: np.ndarray, exact: np.ndarray, form: Format) -> Damage | None:
    finite = np.isfinite(exact)
    spoiled = finite & ~np.isfinite(got)
    if spoiled.any():
        largest = float(np.abs(exact[spoiled]).max())
        share = f"{np.count_nonzero(spoiled):,} of {got.size:,} values"
        if largest <= form.max:
            return Damage("overflow", f"overflows {form.name} internally, in {share}")
        account = f"overflows in {share}, reaching {number(largest)} in {form.name}"
        return Damage("overflow", f"{account} {_largest(form)}")
    nonzero = finite & (exact != 0)
    flushed = nonzero & (got == 0)
    share_flushed = _share(flushed, nonzero)
    if share_flushed > FLUSHED_SHARE:
        typical = float(np.median(np.abs(exact[flushed])))
        if typical >= form.min_normal:
            return Damage("accumulation", f"gives 0 in {form.name} for values near {typical:.2g}")
        account = f"flushes {percent(share_flushed)} of its values to zero: they are near"
        return Damage("underflow", f"{account} {typical:.2g}, in {form.name} {_smallest(form)}")
    return None


def _imprecise(got: np.ndarray, exact: np.ndarray, form: Format) -> Damage | None:
    finite = np.isfinite(exact)
    if not finite.all():
        got, exact = got[finite], exact[finite]
    error = relative_error([got], [exact])
    if error > EPSILONS * 2.0**-form.mantissa_bits:
        largest = float(np.abs(exact).max())
        if largest < form.min_normal:
            account = f"is {percent(error)} off: at {largest:.2g} or less, it is subnormal"
            return Damage("underflow", f"{account} in {form.name} {_smallest(form)}")
        account = f"is {percent(error)} off the same op in float32: {form.name} drops a term"
        return Damage(
            "accumulation", f"{account} under 1/{2 ** (form.mantissa_bits + 1)} of the total"
        )
    if error and np.array_equal(exact, np.rint(exact)):
        i = np.abs(got - exact).argmax()
        account = f"rounds whole numbers ({exact.flat[i]:,.0f} to {got.flat[i]:,.0f}): {form.name}"
        limit = 2 ** (form.mantissa_bits + 1)
        return Damage("integers-merged", f"{account} holds every one only up to {limit:,}")
    if np.any((np.abs(got) == 1) & (np.abs(exact) < 1)):
        return Damage("rounding", f"rounds values just under 1 to exactly 1 in {form.name}")
    return None


def _lost_update(event: Event, variable: Variable, result: object, exact: object) -> Damage | None:
    handles = [i for i, value in enumerate(event.node.inputs) if value.dtype == tf.resource]
    before = to_numpy(event.inputs[handles[event.written.index(variable)]])
    change, wanted = to_numpy(result), to_numpy(exact)
    if before.shape != change.shape:
        return None
    change, wanted = change - before, wanted - before
    if not HARMFUL < relative_error([change], [wanted]) < np.inf:
        return None
    moving = wanted != 0
    lost = _share(moving & (change == 0), moving)
    account = (
        f"rounds away {percent(lost)} of the updates to {variable.name}: steps near "
        f"{np.median(np.abs(wanted[moving])):.2g} are too small for {variable.start.dtype.name} "
        f"values near {np.median(np.abs(before[moving])):.2g}"
    )
    return Damage("update-lost", account, variable, is_severe=True)


def _share(part: np.ndarray, whole: np.ndarray) -> float:
    return int(np.count_nonzero(part)) / max(int(np.count_nonzero(whole)), 1)


def _largest(form: Format) -> str:
    return f"(largest: {number(form.max)})"


def _smallest(form: Format) -> str:
    return f"(smallest: {form.min_subnormal:.1g})"
