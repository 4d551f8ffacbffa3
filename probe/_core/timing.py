"""Timing contenders in turn, and comparing them round by round. Needs no TensorFlow."""

from __future__ import annotations

import itertools
import random
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

_RESAMPLES = 2000


class Estimate(NamedTuple):
    """An average, and its 95% confidence interval."""

    value: float
    low: float
    high: float


def interleave(
    contenders: Mapping[str, Callable[[], float]], *, seconds: float, min_rounds: int
) -> dict[str, np.ndarray]:
    """Each contender runs once a round, in shuffled order, and gives the time it took."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    order, shuffler = list(contenders), random.Random(0)
    deadline = time.perf_counter() + seconds
    for done in itertools.count():
        if done >= min_rounds and time.perf_counter() >= deadline:
            break
        shuffler.shuffle(order)
        for name in order:
            times[name].append(contenders[name]())
    return {name: np.array(values) for name, values in times.items()}


def timed(action: Callable[[], object]) -> Callable[[], float]:
    def run() -> float:
        start = time.perf_counter()
        action()
        return time.perf_counter() - start

    return run


def estimate(samples: Sequence[float] | np.ndarray, average: Any = np.median) -> Estimate:
    """By the bootstrap."""
    values, rng = np.asarray(samples), np.random.default_rng(0)
    resampled = [average(rng.choice(values, len(values))) for _ in range(_RESAMPLES)]
    low, high = np.percentile(resampled, [2.5, 97.5])
    return Estimate(float(average(values)), float(low), float(high))
