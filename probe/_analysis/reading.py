"""Going through a run's tensors, one in memory at a time."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from typing import TypeVar

import numpy as np

from probe._core.progress import Progress
from probe._core.stats import History
from probe._storage.run_data import RunData

T = TypeVar("T")

# The live monitor reads a short window or runs on its own thread, and must never print.
_LONG_RUN_STEPS = 2000


def histories(
    run: RunData, doing: str, names: Sequence[str] | None = None
) -> Iterator[tuple[str, History]]:
    chosen = run.names if names is None else names
    for name in with_progress(chosen, doing, run):
        yield name, run[name]


def with_progress(items: Sequence[T], doing: str, run: RunData) -> Iterator[T]:
    """Count the items off on stderr, once the work has turned out to be slow."""
    is_waited_for = threading.current_thread() is threading.main_thread()
    show = None if is_waited_for and len(run.steps) >= _LONG_RUN_STEPS else False
    with Progress("probe", show) as progress:
        for done, item in enumerate(items):
            progress.stage(doing, f"(tensor {done + 1:,} of {len(items):,})")
            yield item


def usable_scale(run: RunData) -> np.ndarray:
    """The loss scale, with 1 where it has itself run out of range and cannot be divided by."""
    scale = run.loss_scale
    return np.where((scale > 1e-200) & (scale < 1e200), scale, 1.0)


def scale_exponents(run: RunData) -> np.ndarray:
    """How many bins the loss scale has moved each step's gradients, to the nearest."""
    return np.rint(np.log2(usable_scale(run))).astype(np.int64)


def shifted(histogram: np.ndarray, bins: int) -> np.ndarray:
    """The histogram of the values times 2**bins. The end bins take all beyond them."""
    width = histogram.shape[-1]
    bins = max(1 - width, min(bins, width - 1))
    if bins < 0:
        return shifted(histogram[..., ::-1], -bins)[..., ::-1]
    moved = np.zeros_like(histogram)
    moved[..., bins:] = histogram[..., : width - bins]
    moved[..., -1] += histogram[..., width - bins :].sum(axis=-1)
    return moved


def sums(histogram: np.ndarray, starts: np.ndarray, exponents: np.ndarray) -> np.ndarray:
    """The histogram of each stretch of steps from `starts`, each step divided by 2**exponent."""
    cuts = np.union1d(starts, np.flatnonzero(np.diff(exponents)) + 1)
    parts = _sum_between(histogram, cuts)
    for exponent in np.unique(exponents[cuts]):
        chosen = exponents[cuts] == exponent
        parts[chosen] = shifted(parts[chosen], -int(exponent))
    return _sum_between(parts, np.searchsorted(cuts, starts))


def _sum_between(rows: np.ndarray, starts: np.ndarray) -> np.ndarray:
    # reduceat walks down the columns, which is several times slower over long stretches.
    if len(rows) < 32 * len(starts) or not len(starts):
        return np.add.reduceat(rows, starts)
    return np.array([part.sum(axis=0) for part in np.split(rows, starts[1:])])


def stretches(mask: np.ndarray) -> np.ndarray:
    """The start and stop of each unbroken stretch of True, as rows."""
    return np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2)
