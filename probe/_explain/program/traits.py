"""What an op is like. Each framework has one table of these, and no rule knows an op's name."""

from __future__ import annotations

import enum
import math
from typing import Literal, NamedTuple


class Does(enum.IntFlag):
    # To the program
    CALLS, BRANCHES, LOOPS = 1 << 0, 1 << 1, 1 << 2
    PASSES_ON = enum.auto()  # its inputs, as they are
    BLOCKS_GRADIENT = enum.auto()
    ONLY_ACTS = enum.auto()  # as printing and asserting do
    CALLS_OUT = enum.auto()  # to the user's Python
    DRAWS, DRAWS_UNIFORM = enum.auto(), enum.auto()
    READS, WRITES, READS_SHAPE = enum.auto(), enum.auto(), enum.auto()
    HOLDS, FILLS = enum.auto(), enum.auto()  # a constant, and a tensor of one value
    # To data, without arithmetic
    COPIES, CASTS, SELECTS = enum.auto(), enum.auto(), enum.auto()
    RESHAPES, SPLITS, GATHERS = enum.auto(), enum.auto(), enum.auto()
    # To each value
    ADDS, SUBTRACTS, MULTIPLIES, DIVIDES = enum.auto(), enum.auto(), enum.auto(), enum.auto()
    NEGATES, SQUARES, ROOTS = enum.auto(), enum.auto(), enum.auto()
    KEEPS_ZERO, DROPS_SIGN = enum.auto(), enum.auto()
    EXPONENTIATES, LOGS, ADDS_ONE = enum.auto(), enum.auto(), enum.auto()
    CAPS, FLOORS, RECTIFIES = enum.auto(), enum.auto(), enum.auto()
    ROUNDS, TESTS_FINITE = enum.auto(), enum.auto()
    SCRAMBLES = enum.auto()  # as a hash does, for which integers are meant to wrap
    # To many values
    SUMS, AVERAGES, PICKS_EXTREME = enum.auto(), enum.auto(), enum.auto()
    ACCUMULATES = enum.auto()  # sums into many totals
    COMPOUNDS = enum.auto()  # multiplies many together
    CONTRACTS, CONVOLVES, MEASURES_NORM = enum.auto(), enum.auto(), enum.auto()
    SHARES_OUT, TAKES_LOGITS = enum.auto(), enum.auto()  # each over the last axis

    REARRANGES = RESHAPES | SPLITS
    MOVES = COPIES | REARRANGES | GATHERS | SELECTS | READS | FILLS
    COMBINES = ADDS | SUBTRACTS | MULTIPLIES | DIVIDES
    CLAMPS = CAPS | FLOORS
    REDUCES = SUMS | AVERAGES


class Domain(NamedTuple):
    """Where an op is defined. At a pole, its result or its derivative is infinite."""

    low: float = -math.inf
    high: float = math.inf
    poles: tuple[float, ...] = ()
    matrix: Literal["", "definite", "invertible", "distinct"] = ""
    """What its operand must be, as a matrix. "distinct" is of the singular values."""


class Traits(NamedTuple):
    does: Does = Does(0)
    operand: int = 0
    """The input that has the domain, or that holds the data."""
    domain: Domain | None = None
    limits: tuple[float, ...] = ()
    """What its result comes near, and reaches only by rounding."""
