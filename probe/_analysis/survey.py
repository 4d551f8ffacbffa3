"""Everything the rules need, gathered in one pass over a run's tensors."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import numpy as np

from probe._analysis.dialects import dialect
from probe._analysis.failure import find_failure, sound_steps
from probe._analysis.leaps import Moments, find_leaps
from probe._analysis.norms import GradientNorm
from probe._analysis.pace import Paces
from probe._analysis.reading import usable_scale
from probe._analysis.rounding import Rounding
from probe._analysis.thresholds import (
    LASTING_STEPS,
    NEARLY_ALWAYS,
    RECENT_STEPS,
    STARVED_GRADIENT,
    STARVED_TAP,
)
from probe._analysis.trend import Climb, find_climb
from probe._core.formats import SOURCES, TARGETS, Format, dtype_code
from probe._core.roles import Role, is_scaled, path_of, role_of
from probe._storage.run_data import RunData
from probe._storage.track import Track

_STARVED_QUANTA = {Role.GRADIENT: STARVED_GRADIENT, Role.ACTIVATION_GRADIENT: STARVED_TAP}


class Marks:
    """A bit for each step; nothing at all is kept if none is set."""

    def __init__(self, mask: np.ndarray) -> None:
        self.count = int(np.count_nonzero(mask))
        self.first = int(np.argmax(mask)) if self.count else None
        self._bits = np.packbits(mask) if self.count else None

    def __getitem__(self, index: int) -> bool:
        return self._bits is not None and bool(self._bits[index >> 3] >> (7 - (index & 7)) & 1)


@dataclass(frozen=True)
class Tensor:
    name: str
    present: Marks
    nans: Marks
    infs: Marks
    zero: Marks
    has_harmless_infs: bool
    """It holds an inf at a step whose gradients are finite, as a mask does."""
    size: int
    peak: float
    recent: np.ndarray
    """The unscaled largest magnitude at the last steps with finite gradients."""
    zero_from: int | None
    """The index from which it is zero to the end, if it had hardly ever been zero until then."""
    climb: Climb | None

    def is_nonfinite(self, index: int) -> bool:
        return self.nans[index] or (self.infs[index] and not self.has_harmless_infs)


class Pool:
    """For each step, a summary of all tensors of one role."""

    def __init__(self, steps: int) -> None:
        self.tensors, self.nonzero, self.judged = np.zeros((3, steps), np.int32)
        self.piled, self.starved = np.zeros((2, steps), np.int32)
        """Of the `judged`: those that are mostly subnormal, and those with only a few bits left."""
        self.max_abs = np.zeros(steps)
        self.values, self.small = np.zeros((2, steps), np.int64)
        """How many values are finite and non-zero, and how many of those are not normal."""


class Survey:
    def __init__(self, run: RunData) -> None:
        self.run, self.say = run, dialect(run)
        self.format = _format_at_risk(run)
        self.is_prediction = run.compute_dtype != self.format.name
        """True if the model does not compute in `format`."""
        self.scale = usable_scale(run)
        self.failure = find_failure(run)
        self.sound = sound_steps(run, self.failure)
        self.tensors: list[Tensor] = []
        self.gradient_norm, self.paces = GradientNorm(run), Paces(self.sound)
        self.leaps = find_leaps(run, self.failure.telling + 1 if self.failure else None)
        self.moments = Moments(run, self.scale, self.sound, self.leaps)
        self.rounding = Rounding(run, self.sound, self.scale)
        self.pools = {role: Pool(len(run.steps)) for role in _STARVED_QUANTA}

    @functools.cached_property
    def is_scale_dynamic(self) -> bool:
        return bool(self.run.optimizer_skips.any() or (self.scale[1:] != self.scale[:-1]).any())

    def step(self, index: int) -> int:
        return int(self.run.steps[index])

    def format_of(self, name: str) -> Format:
        """The one that it must fit. Statistics and optimizer state are never cast."""
        role, dtype = role_of(name), self.run.dtype(name)
        is_cast = Role.GRADIENT.named(path_of(name)) in self.run and role is Role.WEIGHT
        if role.is_scaled or role.is_tapped or is_cast or dtype is None:
            return self.format
        return SOURCES[dtype_code(dtype, name)]

    def of_role(self, role: Role) -> list[Tensor]:
        return [tensor for tensor in self.tensors if role_of(tensor.name) is role]

    def add(self, name: str, history: Track) -> None:
        self.gradient_norm.add(name, history)
        self.paces.add(name, history)
        self.rounding.add(name, history)
        self.moments.add(name, history)
        present = history.present & (history.size > 0)
        is_zero = present & (history.zeros == history.size)
        sound = np.flatnonzero(self.sound & present)
        peaks = history.max_abs[sound]
        unscaled = peaks / self.scale[sound] if is_scaled(name) else peaks
        # A dynamic scale climbs toward overflow on purpose.
        climb = find_climb(
            sound, unscaled if self.is_scale_dynamic else peaks, self.format_of(name)
        )
        has_infs = history.infs > 0
        is_mask = role_of(name) is Role.ACTIVATION and bool(has_infs[sound].any())
        self.tensors.append(
            Tensor(
                name,
                Marks(present),
                Marks(history.nans > 0),
                Marks(has_infs),
                Marks(is_zero),
                is_mask,
                int(history.size.max(initial=0)),
                float(history.max_abs.max(initial=0)),
                unscaled[-RECENT_STEPS:].copy(),
                _zero_from(sound, peaks),
                climb,
            )
        )
        if role_of(name) in self.pools:
            self._pool(name, history, present, is_zero)

    def _pool(self, name: str, history: Track, present: np.ndarray, is_zero: np.ndarray) -> None:
        pool, smallest = self.pools[role_of(name)], self.format.min_subnormal
        values = history.size - history.zeros - history.nans - history.infs
        small = self._below_normal(history)
        pool.tensors += present
        pool.nonzero += present & ~is_zero
        pool.values += values
        pool.small += small
        np.maximum(pool.max_abs, history.max_abs, out=pool.max_abs)
        judged = present & ~is_zero
        if not self.is_prediction:
            # Finer values than the format holds have not been through it at this scale: they come
            # from a float32 layer, or were unscaled before they were recorded.
            quanta = history.min_abs / smallest
            judged &= quanta == np.rint(quanta)
        pool.judged += judged
        pool.piled += judged & (2 * small > values)
        pool.starved += judged & (history.max_abs < smallest * _STARVED_QUANTA[role_of(name)])

    def _below_normal(self, history: Track) -> np.ndarray:
        if self.format.name == self.run.target and not self.run.scaled:
            return history.underflow + history.subnormal
        return history.count_below(self.format.min_exponent)


def _zero_from(steps: np.ndarray, peaks: np.ndarray) -> int | None:
    if not len(peaks) or peaks[-LASTING_STEPS:].any():
        return None
    alive = np.flatnonzero(peaks)
    had_lived = len(alive) >= LASTING_STEPS and len(alive) > NEARLY_ALWAYS * alive[-1]
    return int(steps[alive[-1] + 1]) if had_lived else None


def _format_at_risk(run: RunData) -> Format:
    """The model's own 16-bit format; for a float32 model, the one that the run asks about."""
    return TARGETS.get(run.compute_dtype or "", TARGETS[run.target])
