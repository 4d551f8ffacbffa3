"""Integers have a range too. Past it they wrap round, and no value is ever inf."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from probe._explain.engine.framework import Precision
from probe._explain.engine.measures import relative_error
from probe._explain.engine.replayer import Event, Replayer
from probe._explain.limits import HARMFUL
from probe._explain.program.graph import Node, constant_in, downstream, upstream
from probe._explain.program.traits import Does

_ARITHMETIC = Does.ADDS | Does.SUBTRACTS | Does.MULTIPLIES | Does.SQUARES | Does.NEGATES
_ARITHMETIC |= Does.SUMS | Does.ACCUMULATES | Does.COMPOUNDS | Does.CONTRACTS
_FEWEST_FRACTIONS = 16


class Wrap(NamedTuple):
    """Of the `exact` values, `node` gives wrongly those that `which` marks."""

    node: Node
    exact: np.ndarray
    got: np.ndarray
    which: np.ndarray
    is_truncated: bool  # they are in range, and lose their fractions


class Wraps:
    """An observer that keeps the first wrap that the loss depends on."""

    def __init__(self, replayer: Replayer) -> None:
        step, self._kernels = replayer.step, replayer.kernels
        self.first: Wrap | None = None
        meant = Does.SCRAMBLES | Does.DRAWS
        used = upstream(step.losses, lambda value: not value.node.does(meant))
        counters = [v for v in step.writers if v.parameter in used and v.owner != "optimizer"]
        writers = [node for variable in counters for node in step.writers[variable]]
        used |= upstream(value for node in writers for value in node.inputs if value.is_integer)
        varying = step.from_batch | step.learned | downstream(v.parameter for v in counters)
        made = {value.node for value in used & varying if value.is_integer}
        made |= {node for node in writers if node.inputs[-1].is_integer}
        self._nodes = {node for node in made if node.does(Does.CASTS | _ARITHMETIC)}
        # An id or a bin is meant to lose its fraction. An amount comes back into the arithmetic.
        back = (
            v.node.operand for v in step.behind_loss if v.is_floating and v.node.does(Does.CASTS)
        )
        amounts = upstream(
            (value for value in back if value.is_integer),
            lambda v: v.dtype == "container" or (v.is_integer and not v.node.does(Does.SCRAMBLES)),
        )
        self._amounts = {
            value.node
            for value in amounts - step.learned
            if value.node.does(Does.CASTS) and not _is_rounding(value.node)
        }

    def __call__(self, event: Event) -> None:
        node = event.node
        if self.first or node not in self._nodes or event.dtypes[0] == "bool":
            return
        (wide,) = self._kernels.run(node, event.inputs, event.dtypes, Precision.UNWRAPPED)
        exact, got = event.array(wide), event.result()
        ends, whole = np.iinfo(got.dtype), np.trunc(exact)
        is_amount = node in self._amounts and np.count_nonzero(exact) >= _FEWEST_FRACTIONS
        if (outside := (whole < ends.min) | (whole > ends.max)).any():
            self.first = Wrap(node, exact, got, np.asarray(outside), False)
        elif is_amount and relative_error([got], [exact]) > HARMFUL:
            self.first = Wrap(node, exact, got, got != exact, True)


def _is_rounding(cast: Node) -> bool:
    """As `int(x + 0.5)` is."""
    made = cast.operand.node
    return made.does(Does.ADDS) and any(np.all(constant_in(v) == 0.5) for v in made.inputs)
