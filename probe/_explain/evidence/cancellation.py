"""Find an op that magnifies ordinary rounding, as subtracting two near-equal values does."""

from __future__ import annotations

import collections
import math
from collections.abc import Callable, Collection
from typing import NamedTuple

import numpy as np

from probe._explain.engine.measures import relative_error
from probe._explain.engine.replayer import Event, Replayer, Result
from probe._explain.evidence.blame import first_to_harm
from probe._explain.limits import HARMFUL, MAGNIFIED
from probe._explain.program.graph import Node, Tensor, Value, upstream
from probe._explain.program.traits import Does

_NEVER_MAGNIFIES = Does.MOVES | Does.CASTS | Does.CLAMPS | Does.RECTIFIES | Does.ROUNDS | Does.DRAWS
_SAMPLE_SIZE = 2048
_MOST_TRIED = 4

Samples = dict[Node, list[np.ndarray]]


class Cancellation(NamedTuple):
    """`node` turns an error of `before` into one of `after`. `origin` first loses the bits."""

    node: Node
    origin: Node
    before: float
    after: float
    operand_size: float
    result_size: float
    is_converged: bool


def find_cancellation(replayer: Replayer, harms: Callable[[Result], bool]) -> Cancellation | None:
    forward = replayer.step.behind_loss
    narrow, wide = _sampled(replayer, replayer.narrow, forward), _sampled(replayer, (), forward)
    jumps = []
    for node, samples in narrow.items():
        pairs = zip(samples, wide.get(node, []), strict=False)
        after, *given = [relative_error([a], [b]) for a, b in pairs] or [0.0]
        if HARMFUL < after < math.inf and given and after > MAGNIFIED * max(given):
            jumps.append((node, max(given), after))
    for node, before, after in jumps[:_MOST_TRIED]:
        if harms(_with_only_its_error(replayer, node)):
            result, *operands = (float(np.abs(sample).mean()) for sample in wide[node])
            origin = _first_rounding(replayer, node, wide[node][0])
            is_converged = _is_converged(replayer, node, narrow[node], wide[node])
            return Cancellation(node, origin, before, after, max(operands), result, is_converged)
    return None


def _sampled(replayer: Replayer, narrow: Collection[Node], among: Collection[Value]) -> Samples:
    """Some of what each op last wrote, and then of what it read."""
    samples: Samples = {}

    def sample(array: np.ndarray) -> np.ndarray:
        if array.size > _SAMPLE_SIZE:
            array = array.ravel()[np.random.default_rng(0).integers(array.size, size=_SAMPLE_SIZE)]
        return np.nan_to_num(array, posinf=0, neginf=0)

    def keep(event: Event) -> None:
        node = event.node
        is_wanted = node.outputs and node.outputs[0] in among and node.outputs[0].is_floating
        if is_wanted and not node.does(_NEVER_MAGNIFIES):
            samples[node] = [sample(event.result()), *(sample(x) for _, x in event.operands())]

    replayer.run("looking for cancellation", narrow, observers=[keep], until="loss")
    return samples


def _with_only_its_error(replayer: Replayer, node: Node) -> Result:
    """A wide replay, with this op's result taken from a narrow one."""
    results: collections.deque[Tensor] = collections.deque()

    def keep(event: Event) -> None:
        if event.node is node:
            results.append(event.results[0])

    def substitute(event: Event) -> None:
        if event.node is node and results and results[0].shape == event.results[0].shape:
            event.results[0] = results.popleft()

    replayer.run("testing a cancellation", replayer.narrow, observers=[keep], until="loss")
    return replayer.run("testing a cancellation", observers=[substitute], until="gradients")


def _is_converged(
    replayer: Replayer, node: Node, got: list[np.ndarray], exact: list[np.ndarray]
) -> bool:
    """Whether this is the loss's own residual, small because the model has learnt its targets."""
    step = replayer.step
    if node.outputs[0] not in step.in_loss:
        return False
    varying = [operand for operand in exact[1:] if operand.size > 1]
    if not node.does(Does.ADDS | Does.SUBTRACTS) or len(varying) < 2:
        return True
    rounding = max(np.sqrt(np.mean((a - b) ** 2)) for a, b in zip(got[1:], exact[1:], strict=True))
    is_fine = rounding < 0.1 * max(map(np.std, varying)) or min(map(np.ptp, varying)) == 0
    return is_fine and not step.learned.issuperset(node.inputs)


def _first_rounding(replayer: Replayer, node: Node, exact: np.ndarray) -> Node:
    def harms(nodes: Collection[Node]) -> bool:
        got = _sampled(replayer, nodes, node.outputs).get(node, [])[:1]
        return relative_error(got, [exact]) > HARMFUL

    candidates = {value.node for value in upstream(node.outputs)} & replayer.narrow
    return next(iter(first_to_harm(candidates, harms)), node)
