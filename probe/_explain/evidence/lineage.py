"""Follow a value that an op cannot take back to where it was born."""

from __future__ import annotations

from collections.abc import Collection
from typing import Literal, NamedTuple

import numpy as np

from probe._explain.engine.replayer import Event, Replayer, Until
from probe._explain.limits import FLOAT32_NOISE
from probe._explain.program.graph import FORMATS, Node, Value, constant_in, upstream
from probe._explain.program.traits import Does

_KEEPS_VALUES = Does.MOVES | Does.CASTS | Does.CLAMPS | Does.PICKS_EXTREME
_SCALES = Does.MULTIPLIES | Does.DIVIDES | Does.KEEPS_ZERO | Does.COMPOUNDS
_KEEPS_SIGN = _SCALES | Does.ADDS | Does.REDUCES | Does.ACCUMULATES | Does.CONTRACTS

Birth = Literal["underflow", "saturation", "cancellation", "constant", "clamp", "equal", "plain"]


class Link(NamedTuple):
    """The values of `event`'s result that are at fault."""

    event: Event
    which: np.ndarray

    @property
    def worst(self) -> float:
        return _furthest(self.event.result()[self.which])


class Offence(NamedTuple):
    """`event`'s op is given `values`, and those that `which` marks are at a pole or out of bounds.

    `chain` leads to them from the op that gave `birth` to them.
    """

    event: Event
    values: np.ndarray
    which: np.ndarray
    is_outside: bool
    chain: tuple[Link, ...] = ()
    birth: Birth = "plain"

    @property
    def worst(self) -> float:
        return _furthest(self.values[self.which])

    @property
    def born_in(self) -> Value:
        return self.chain[0].event.node.outputs[0] if self.chain else self.event.node.operand


def _furthest(values: np.ndarray) -> float:
    return float(values[np.abs(values).argmax()]) + 0.0  # never -0


def find_offence(
    replayer: Replayer, narrow: Collection[Node], spoiled: Event, until: Until
) -> Offence | None:
    """`spoiled` is the first op to give inf or NaN. None if its result is only too large."""
    node = spoiled.node.forward
    if not node.traits.domain:
        return None
    followed = _KEEPS_VALUES | _KEEPS_SIGN | Does.SUBTRACTS
    nodes = {v.node for v in upstream([node.operand], lambda v: v.node.does(followed))} | {node}
    made: dict[int, Event] = {}  # by the id of a result, which the event keeps alive
    runs: list[Event] = []

    def keep(event: Event) -> None:
        if event.node in nodes:
            made.update((id(result), event) for result in event.results if id(result) not in made)
            runs.extend([event] * (event.node is node))

    replayer.run(
        "following the value back", narrow, observers=[keep], until=until, keep_state=False
    )
    offences = (offence_in(run, run if spoiled.node is node else spoiled) for run in runs)
    offence = next(filter(None, offences), None)
    if offence is None or node.traits.domain.matrix:
        return offence
    chain: list[Link] = []
    tensor, which, birth = offence.event.inputs[node.traits.operand], offence.which, "plain"
    while (event := made.pop(id(tensor), None)) and event.node.outputs[0].is_floating:
        chain.insert(0, Link(event._replace(results=[tensor]), which))
        if isinstance(found := _one_back(chain[0]), str):
            birth = found
            break
        tensor, which = event.inputs[found[0]], found[1]
    return offence._replace(chain=tuple(chain), birth=birth)  # type: ignore[arg-type]


def offence_in(event: Event, spoiled: Event | None) -> Offence | None:
    """`spoiled` is the op itself, or a part of its gradient. It is None if the op raised."""
    if not (domain := event.node.traits.domain) or not (spoiled or domain.matrix):
        return None
    values = event.operand()
    results = (
        [spoiled.array(x) for x, t in spoiled.typed_results() if t in FORMATS] if spoiled else []
    )
    if results and all(np.isfinite(result).all() for result in results):
        return None
    if domain.matrix:
        is_sound = np.isfinite(values).all()
        return Offence(event, values, np.ones(values.shape, bool), True) if is_sound else None
    result = results[0] if results and results[0].shape == values.shape else np.float32(np.nan)
    outside = ((values < domain.low) | (values > domain.high)) & np.isnan(result)
    which = outside if outside.any() else np.isin(values, domain.poles) & ~np.isfinite(result)
    return Offence(event, values, np.asarray(which), bool(outside.any())) if which.any() else None


def _one_back(link: Link) -> tuple[int, np.ndarray] | Birth:
    """The operand that the values at fault come from, and its own. Or else how they were born."""
    event, node, worst = link.event, link.event.node, link.worst
    result, operands = event.result(), dict(event.operands())
    varying = {i: x for i, x in operands.items() if constant_in(node.inputs[i]) is None}

    def among(test: np.ndarray) -> np.ndarray:
        """Of an operand. Where it has the result's shape, only the same places count."""
        is_aligned = test.shape == link.which.shape and not node.does(Does.CONTRACTS | Does.MOVES)
        return np.asarray(test & link.which if is_aligned else test)

    if worst in node.traits.limits:
        return "underflow" if worst == 0 else "saturation"
    if node.does(_KEEPS_VALUES):
        for i, x in varying.items():
            if (same := among(np.isin(x, result[link.which]))).any():
                return i, same
        if any(_was_rounded(node.inputs[i], x) for i, x in operands.items()):
            return "constant"
        if node.does(Does.CLAMPS):
            return "clamp"
        return "underflow" if worst == 0 and node.does(Does.CASTS) and varying else "plain"
    if node.does(Does.ADDS | Does.SUBTRACTS) and not node.does(Does.SQUARES) and varying:
        size = max(
            float(np.abs(np.broadcast_to(x, result.shape)[link.which]).max())
            for x in varying.values()
        )
        if len(varying) == 1:  # a constant only shifts it
            ((i, x),) = varying.items()
            is_lost = any(_was_rounded(node.inputs[j], y) for j, y in operands.items())
            return "constant" if is_lost else (i, among(np.ones(x.shape, bool)))
        if size and abs(worst) <= max(FLOAT32_NOISE, _spacing(node)) * size:
            return "cancellation" if worst else "equal"
    if node.does(Does.SQUARES) and node.does(Does.SUBTRACTS):
        return "equal"
    if node.does(_KEEPS_SIGN) and worst <= 0 and not (worst and node.does(Does.CONTRACTS)):
        sharing = {0: operands[0]} if node.does(Does.DIVIDES) else varying
        for i, x in sharing.items():
            if (same := among(np.sign(x) == np.sign(worst))).any():
                return i, same
        if worst == 0 and node.does(_SCALES):
            return (
                "underflow"
                if all(operands[i].all() for i in operands.keys() - varying)
                else "plain"
            )
    return "plain"


def _was_rounded(value: Value, found: np.ndarray) -> bool:
    """Whether it is a constant that has become 0 or 1."""
    written = constant_in(value)
    return written is not None and bool((np.isin(found, (0, 1)) & (found != written)).any())


def _spacing(node: Node) -> float:
    return 4 * 2.0 ** -FORMATS[node.outputs[0].dtype].mantissa_bits
