"""How large a step's values get."""

from __future__ import annotations

from collections.abc import Container
from typing import Any

import numpy as np

from probe._explain.replay.kernels import to_numpy
from probe._explain.replay.replayer import Event
from probe._explain.trace.program import Value


def peak_of(tensor: Any) -> float:
    """The largest finite magnitude."""
    sizes = np.abs(to_numpy(tensor))
    peak = float(sizes.max(initial=0))
    return peak if np.isfinite(peak) else float(sizes.max(initial=0, where=np.isfinite(sizes)))


class Sizes:
    """An observer that keeps the largest finite magnitude of each value that it watches."""

    def __init__(self, watched: Container[Value]) -> None:
        self.peaks: dict[Value, float] = {}
        self._watched = watched

    def __call__(self, event: Event) -> None:
        for value, result in zip(event.node.outputs, event.results, strict=False):
            if value in self._watched and value.dtype.is_floating:
                self.peaks[value] = max(self.peaks.get(value, 0), peak_of(result))
