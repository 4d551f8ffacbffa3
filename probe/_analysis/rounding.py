"""What a scaled format does to each layer, and which layers should stay wider."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from probe._analysis import names
from probe._analysis.thresholds import COARSE_ERROR, OUTSIZED_COST, OUTSTANDING_ERROR
from probe._core.roles import Role, is_scaled, path_of, role_of
from probe._storage.run_data import RunData
from probe._storage.track import Track

COLUMNS = {
    "weights": Role.WEIGHT,
    "activations": Role.ACTIVATION,
    "activation_gradients": Role.ACTIVATION_GRADIENT,
    "weight_gradients": Role.GRADIENT,
}
_GRADIENT_OF = {Role.WEIGHT: Role.GRADIENT, Role.ACTIVATION: Role.ACTIVATION_GRADIENT}


class _Tensor(NamedTuple):
    """Means over the steps."""

    size: int
    error: float
    norm: float
    """Unscaled."""


class LayerError(NamedTuple):
    layer: str
    errors: dict[str, float]
    """For each of `COLUMNS` that was recorded."""
    cost: float
    """Its share of what rounding does to the loss, among the layers that have a matrix; or NaN."""
    stands_out_in: str
    """The column, if any, in which its error is far above the other layers'."""
    is_costly: bool

    @property
    def keep_wider(self) -> bool:
        return self.is_costly or bool(self.stands_out_in)


class Rounding:
    def __init__(self, run: RunData, sound: np.ndarray, scale: np.ndarray) -> None:
        self._run, self._sound, self._scale = run, sound, scale
        self._tensors: dict[str, _Tensor] = {}

    def add(self, name: str, track: Track) -> None:
        if not self._run.scaled or role_of(name) not in COLUMNS.values():
            return
        if (steps := self._sound & (track.norm > 0) & np.isfinite(track.error)).any():
            norms = track.norm[steps] / (self._scale[steps] if is_scaled(name) else 1)
            means = float(track.error[steps].mean()), float(norms.mean())
            self._tensors[name] = _Tensor(int(track.size.max()), *means)

    def layers(self) -> list[LayerError]:
        """The largest error first."""
        chosen = self._chosen()
        errors = {
            layer: {
                key: self._tensors[own[role]].error for key, role in COLUMNS.items() if role in own
            }
            for layer, own in chosen.items()
        }
        usual = {
            key: statistics.median_low([own[key] for own in errors.values() if key in own] or [0])
            for key in COLUMNS
        }
        with_matrix = [layer for layer, own in chosen.items() if not all(r.is_tapped for r in own)]
        costs = {layer: self._cost(chosen[layer].values()) for layer in with_matrix or chosen}
        total, usual_cost, ranked = (
            sum(costs.values()),
            statistics.median(costs.values() or [0]),
            [],
        )
        for layer, own in errors.items():
            cost = costs.get(layer, math.nan) / total if 0 < total < math.inf else math.nan
            coarse = [key for key in own if own[key] >= COARSE_ERROR]
            odd = [key for key in coarse if own[key] >= OUTSTANDING_ERROR * usual[key]]
            is_costly = bool(coarse) and cost * total > OUTSIZED_COST * usual_cost > 0
            worst = max(odd, key=own.__getitem__, default="")
            ranked.append(LayerError(layer, own, cost, worst, is_costly))
        return sorted(ranked, key=lambda row: -max(row.errors.values()))

    def _chosen(self) -> dict[str, dict[Role, str]]:
        """Each layer's largest tensor of each role. Biases, gains and containers are left out."""
        sizes = {n: t.size for n, t in self._tensors.items()}
        # The log has no shapes, but no vector is longer than the side of the largest matrix.
        side = math.isqrt(max((s for n, s in sizes.items() if not role_of(n).is_tapped), default=0))
        layer_of, chosen = names.layers(self._run.names), dict[str, dict[Role, str]]()
        for name in sorted(sizes, key=sizes.__getitem__):
            if role_of(name).is_tapped or sizes[name] >= side + (side > 1):
                chosen.setdefault(layer_of[name], {})[role_of(name)] = name
        taps = {path_of(name) for name in sizes if role_of(name).is_tapped}
        holders = {tap[:at] for tap in taps for at, mark in enumerate(tap) if mark in "/."}
        return {
            layer: own
            for layer, own in chosen.items()
            if layer not in holders or not all(role.is_tapped for role in own)
        }

    def _cost(self, tensors: Iterable[str]) -> float:
        """The variance of the loss, if each value's error is independent of its gradient."""
        cost = 0.0
        for name in tensors:
            role = _GRADIENT_OF.get(role_of(name))
            if gradient := role and self._tensors.get(role.named(path_of(name))):
                size, error, norm = self._tensors[name]
                cost += (change := error * norm * gradient.norm) * change / size
        return cost
