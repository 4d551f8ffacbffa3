"""What the pipeline needs of a ring: the place where one replica's rows wait to be drained."""

from __future__ import annotations

from typing import NamedTuple, Protocol

import numpy as np

# As in csrc/core/step_row.h.
STEP, LOSS, LOSS_SCALE = range(3)
RUN_SLOTS = 4096
NO_RUN = -1

_SMALLEST, _LARGEST, _STEPS_HELD = 1 << 14, 1 << 16, 256


def capacity_for(rows_per_step: int) -> int:
    return max(_SMALLEST, min(_STEPS_HELD * rows_per_step, _LARGEST), 4 * rows_per_step)


class Rows(NamedTuple):
    """Each row is a record, or the end of a step. `Sites` says which, from its tag."""

    rows: np.ndarray
    tags: np.ndarray
    lost_before: bool
    complaint: str = ""
    """Why some step could not write to the ring."""


class Ring(Protocol):
    """Steps wait for its reader only if that is several times `capacity` rows late.

    It starts closed, and a closed ring ignores the steps.
    """

    capacity: int
    waits_by_thread: bool
    """Whether `wait` is sure only of the steps that the calling thread launched."""

    def open(self, limits: tuple[int, ...], every: int) -> None: ...

    def set_step(self, run: int, step: int) -> None:
        """Give the run's next step this number."""

    def unread(self) -> int: ...

    def take(self) -> Rows:
        """The oldest rows. A long backlog comes in pieces."""

    def wait(self) -> None:
        """Until the steps that have been launched are in the ring."""

    def close(self) -> None:
        """Give back its memory, with any rows that were not taken."""
