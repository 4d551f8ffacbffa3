"""A change to what a step computes, as data. A framework's kernels carry it out."""

from __future__ import annotations

import enum
from typing import NamedTuple

from probe._explain.program.graph import Node, Value, source
from probe._explain.program.traits import Does

IN_LOGS = Does.COMBINES | Does.REDUCES | Does.RESHAPES | Does.DROPS_SIGN
"""The ops that can be done on logarithms."""


class Form(enum.Enum):
    # Of the value itself
    CLAMPED = enum.auto()  # between two numbers
    SHIFTED = enum.auto()  # by a number
    JITTERED = enum.auto()  # by a number, on the diagonal
    POSITIVE = enum.auto()  # by softplus, and then a number
    BOUNDED = enum.auto()  # by tanh
    NORMALISED = enum.auto()
    FILLED = enum.auto()  # with 0 for inf and NaN
    # Of the op that makes it
    IN_LOGS = enum.auto()
    CENTRED = enum.auto()  # a variance, with the mean subtracted first
    LEAKY = enum.auto()  # the flat part gets a slope
    STRAIGHT = enum.auto()  # the gradient goes round it


class Change(NamedTuple):
    """`value` takes another form, for `user` alone or else for every op."""

    form: Form
    value: Value
    user: Node | None = None
    numbers: tuple[float, ...] = ()


def variance_of(node: Node) -> Node | None:
    """If it computes `E[x²] - E[x]²`: the op that gives the mean."""

    def squared(value: Value) -> Value | None:
        made = source(value, Does.RESHAPES).node
        is_product = made.does(Does.MULTIPLIES) and len({*map(source, made.inputs)}) == 1
        is_square = is_product or (made.does(Does.SQUARES) and not made.does(Does.SUBTRACTS))
        return source(made.inputs[0], Does.RESHAPES) if is_square else None

    if not node.does(Does.SUBTRACTS) or (mean := squared(node.inputs[1])) is None:
        return None
    power = source(node.inputs[0], Does.RESHAPES).node
    if not (power.does(Does.AVERAGES) and mean.node.does(Does.AVERAGES)):
        return None
    return mean.node if squared(power.operand) is source(mean.node.operand, Does.RESHAPES) else None
