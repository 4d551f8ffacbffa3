"""The state of each layer in each column of steps."""

from __future__ import annotations

import numpy as np

from probe._core.roles import is_scaled
from probe._report.model.layers import Layers
from probe._report.model.thinning import Columns, Thinned

FINE, ZERO, OVERFLOW, BAD_GRADIENT, BAD_VALUE = range(5)
STATES = {
    ZERO: ("gradient all zero", "#bdbdbd"),
    OVERFLOW: ("overflow predicted", "#F0E442"),
    BAD_GRADIENT: ("inf or NaN gradient", "#D55E00"),
    BAD_VALUE: ("inf or NaN output or weight", "#1a1a1a"),
}
"""The label and the colour of each state but the first. A later one hides an earlier."""


class LayerMap:
    def __init__(self, columns: Columns, layers: Layers) -> None:
        self.columns, self.layers, self._layer_of = columns, layers.order, layers.of
        self._rows = {layer: row for row, layer in enumerate(self.layers)}
        self.largest = np.zeros((len(self.layers), len(columns)))
        """The largest gradient."""
        self._trouble = np.zeros(self.largest.shape, np.int8)
        self._has_gradient = np.zeros(self.largest.shape, bool)

    def add(self, name: str, thinned: Thinned) -> None:
        if name not in self._layer_of:
            return
        row, is_gradient = self._rows[self._layer_of[name]], is_scaled(name)
        spoilt = (thinned.nonfinite > 0) * (BAD_GRADIENT if is_gradient else BAD_VALUE)
        worst = np.maximum(spoilt, (thinned.overflow > 0) * OVERFLOW)
        self._trouble[row] = np.maximum(self._trouble[row], worst)
        if is_gradient:
            self.largest[row] = np.maximum(self.largest[row], thinned.max_abs)
            self._has_gradient[row] |= thinned.size > 0

    @property
    def states(self) -> np.ndarray:
        return np.maximum(self._trouble, (self._has_gradient & (self.largest == 0)) * ZERO)
