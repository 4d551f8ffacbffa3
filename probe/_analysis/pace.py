"""How fast each variable has lately been changing, for its size."""

from __future__ import annotations

import collections
from typing import NamedTuple

import numpy as np

from probe._analysis import names
from probe._analysis.thresholds import LASTING_STEPS, PACE_STEPS
from probe._core.roles import Role, path_of, role_of
from probe._core.stats import Measures


class _Norms(NamedTuple):
    first: float
    recent: np.ndarray
    """NaN where there is no record."""
    is_sparse: bool


class Paces:
    """Gathered one tensor at a time, over the steps that `sound` marks."""

    def __init__(self, sound: np.ndarray) -> None:
        self.recent = np.flatnonzero(sound)[-PACE_STEPS:]
        self._norms: dict[Role, dict[str, _Norms]] = collections.defaultdict(dict)

    def add(self, name: str, history: Measures) -> None:
        if role_of(name) in (Role.GRADIENT, Role.WEIGHT, Role.UPDATE):
            recent, moved = self.recent, history.norm > 0
            norms = np.where(history.present[recent], history.norm[recent], np.nan)
            first = float(history.norm[np.argmax(moved)]) if len(moved) else 0.0
            is_sparse = 2 * history.zeros[recent].sum() > history.size[recent].sum()
            self._norms[role_of(name)][path_of(name)] = _Norms(first, norms, is_sparse)

    def ratios(self) -> dict[str, float]:
        """The median update-to-weight ratio, of the variables for which that means something."""
        updates, weights, gradients = map(
            self._norms.get, (Role.UPDATE, Role.WEIGHT, Role.GRADIENT)
        )
        if not (updates and weights and gradients):
            return {}
        # While gradients are being accumulated, nothing moves.
        is_update = np.any([update.recent > 0 for update in updates.values()], axis=0)
        ratios = {}
        for path in (path for path in updates if path in weights and path in gradients):
            update, weight, gradient = updates[path], weights[path], gradients[path]
            # What began at zero is all update, and a table moves only in the rows that were used.
            began_at_zero = np.isclose(update.first, weight.first, rtol=1e-3, atol=0)
            if began_at_zero or gradient.is_sparse or names.is_bias(Role.GRADIENT.named(path)):
                continue
            is_known = is_update & (weight.recent > 0) & (gradient.recent > 0)
            if np.count_nonzero(is_known) >= LASTING_STEPS:
                ratios[path] = float(np.median(update.recent[is_known] / weight.recent[is_known]))
        return ratios
