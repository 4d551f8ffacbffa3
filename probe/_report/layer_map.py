"""The state of each layer in each column of steps."""

from __future__ import annotations

import numpy as np

from probe._analysis import names
from probe._core.roles import is_scaled
from probe._report.thinning import Columns, Thinned

FINE, ZERO, OVERFLOW, BAD_GRADIENT, BAD_ACTIVATION = range(5)


class LayerMap:
    def __init__(self, columns: Columns) -> None:
        self.columns = columns
        self._layer_of = names.layers(columns.run.names)
        self._rows = {
            layer: row for row, layer in enumerate(dict.fromkeys(self._layer_of.values()))
        }
        self.layers = list(self._rows)
        self.largest = np.zeros((len(self.layers), len(columns)))
        """The largest gradient."""
        self._trouble = np.zeros(self.largest.shape, np.int8)
        self._has_gradient = np.zeros(self.largest.shape, bool)

    def add(self, name: str, thinned: Thinned) -> None:
        row, is_gradient = self._rows[self._layer_of[name]], is_scaled(name)
        spoilt = (thinned.nonfinite > 0) * (BAD_GRADIENT if is_gradient else BAD_ACTIVATION)
        worst = np.maximum(spoilt, (thinned.overflow > 0) * OVERFLOW)
        self._trouble[row] = np.maximum(self._trouble[row], worst)
        if is_gradient:
            self.largest[row] = np.maximum(self.largest[row], thinned.max_abs)
            self._has_gradient[row] |= thinned.size > 0

    @property
    def states(self) -> np.ndarray:
        return np.maximum(self._trouble, (self._has_gradient & (self.largest == 0)) * ZERO)
