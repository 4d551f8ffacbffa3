"""All that explaining a step needs of a framework."""

from __future__ import annotations

import enum
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Protocol

import numpy as np

from probe._explain.program.changes import Change
from probe._explain.program.graph import Node, Tensor, Value
from probe._explain.program.step import Bounded, Step

if TYPE_CHECKING:
    from probe._explain.engine.replayer import Replayer, Result


class Precision(enum.Enum):
    NARROW = enum.auto()
    WIDE = enum.auto()
    ROUNDED = enum.auto()  # the narrow mantissa, with the wide range and accumulators
    UNWRAPPED = enum.auto()  # for arithmetic on integers: with no end to their range


class OpFailed(Exception):
    """The op raised, with this message."""


class NotRunnable(Exception):
    """The op may not run in a replay. The argument is a `Phrase` that says why."""


class Kernels(Protocol):
    """Runs ops as written or in float32. Its `finer` twin runs them in float32 or float64."""

    @property
    def finer(self) -> Kernels: ...

    def run(
        self,
        node: Node,
        inputs: Sequence[Tensor],
        dtypes: Sequence[str],
        precision: Precision,
        turn: int = 0,
    ) -> list[Tensor]:
        """A variable goes in as its value, and if it is written, comes out after the outputs.

        Inputs may be of any precision. An op's `turn`th draw is the same in every replay.
        """

    def array(self, tensor: Tensor) -> np.ndarray:
        """In at least float32. It may be the tensor's own memory."""

    def tensor(self, array: np.ndarray | float, dtype: str) -> Tensor: ...

    def changed(self, change: Change, tensor: Tensor, seen: Mapping[Value, Tensor]) -> Tensor:
        """`seen` has the latest of every value. This and a gradient may raise `OpFailed`."""

    def differentiating(
        self, sources: Sequence[Tensor]
    ) -> AbstractContextManager[Callable[[Tensor, Sequence[Tensor]], list[Tensor]]]:
        """Gives what takes the dense gradients of a tensor that is computed meanwhile."""


class Framework(Protocol):
    @property
    def kernels(self) -> Kernels: ...

    @property
    def phrases(self) -> Mapping[str, str]:
        """Those that name its functions and classes."""

    @property
    def bounded(self) -> list[Bounded]: ...

    def line_of(self, node: Node) -> str: ...

    def loss_of(self, node: Node) -> str:
        """The name of the framework's own loss function that made an op, if one did."""

    def name_of(self, node: Node) -> str:
        """What tells it from every other op."""

    def run_whole(self, replayer: Replayer, fetch: Sequence[Value]) -> Result | None:
        """As training runs it: optimised, or compiled. None if that cannot be done on copies."""

    def with_twins(self, paths: Collection[str]) -> list[str]:
        """The layers to which a user could give a dtype, and the same in every repeated block."""

    def with_float32(self, paths: Collection[str]) -> tuple[Step, set[Node]] | None:
        """The step with those layers' dtype changed, and ops to widen. None if it would fail."""
