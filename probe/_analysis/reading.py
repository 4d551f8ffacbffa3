"""Going through a run's tensors, a few in memory at a time."""

from __future__ import annotations

import collections
import threading
from collections.abc import Iterator, Sequence
from concurrent import futures  # its pools cannot be imported once Python is exiting
from typing import TypeVar

import numpy as np

from probe._core.progress import Progress
from probe._storage.run_data import RunData
from probe._storage.track import Track

T = TypeVar("T")

# The live monitor reads a short window or runs on its own thread, and must never print.
_LONG_RUN_STEPS = 2000
_READERS = 2


def tracks(
    run: RunData, doing: str, names: Sequence[str] | None = None
) -> Iterator[tuple[str, Track]]:
    chosen = run.names if names is None else names
    # An exit handler, which prints `probe run`'s summary, cannot use a pool.
    can_read_ahead = _is_a_wait(run) and threading.main_thread().is_alive()
    read = _read_ahead(run, chosen) if can_read_ahead else map(run.track, chosen)
    return zip(with_progress(chosen, doing, run), read, strict=True)


def _read_ahead(run: RunData, names: Sequence[str]) -> Iterator[Track]:
    """Unpacking lets go of the GIL, so it goes on while the last tensor is looked at."""
    with futures.ThreadPoolExecutor(_READERS, "probe-read") as readers:
        pending: collections.deque[futures.Future[Track]] = collections.deque()
        for name in names:
            pending.append(readers.submit(run.track, name))
            if len(pending) > _READERS:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def with_progress(items: Sequence[T], doing: str, run: RunData) -> Iterator[T]:
    """Count the items off on stderr, once the work has turned out to be slow."""
    with Progress("probe", None if _is_a_wait(run) else False) as progress:
        for done, item in enumerate(items):
            progress.stage(doing, f"(tensor {done + 1:,} of {len(items):,})")
            yield item


def _is_a_wait(run: RunData) -> bool:
    is_waited_for = threading.current_thread() is threading.main_thread()
    return is_waited_for and len(run.steps) >= _LONG_RUN_STEPS


def usable_scale(run: RunData) -> np.ndarray:
    """The loss scale, with 1 where it has itself run out of range and cannot be divided by."""
    scale = run.loss_scale
    return np.where((scale > 1e-200) & (scale < 1e200), scale, 1.0)


def scale_exponents(run: RunData) -> np.ndarray:
    """How many bins the loss scale has moved each step's gradients, to the nearest."""
    return np.rint(np.log2(usable_scale(run))).astype(np.int64)


def stretches(mask: np.ndarray) -> np.ndarray:
    """The start and stop of each unbroken stretch of True, as rows."""
    return np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2)
