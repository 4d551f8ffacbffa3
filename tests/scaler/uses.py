"""Seeded random uses of a loss scaler. It imports no framework, so that it serves each backend.

In float32 a power of two changes no bit, so any two scalers must train alike.
"""

import random
from dataclasses import dataclass

import numpy as np

SHAPES = [(3,), (2, 2), (1,)]
STEPS = 7


@dataclass
class Use:
    inner: str
    options: dict
    initial_scale: float
    growth_steps: int
    positional: int
    """How many of the scaler's arguments are given by position."""
    losses: int
    """Each is scaled before any is applied."""
    parts: list
    """The variables of each apply, for each loss."""
    mode: str
    is_built: bool
    targets: np.ndarray
    weights: np.ndarray
    """Of the loss, at each step. NaN makes a step that is skipped."""


def random_use(seed, modes, accumulates=True):
    rng = random.Random(seed)
    options = rng.choice([{}, {"clipnorm": 0.5}, {"global_clipnorm": 0.5}, {"clipvalue": 0.1}])
    if rng.random() < 0.4:
        options |= {"use_ema": True, "ema_overwrite_frequency": rng.choice([None, 3])}
    if rng.random() < 0.3:
        options |= {"weight_decay": 0.1}
    if accumulates and rng.random() < 0.4:
        options |= {"gradient_accumulation_steps": rng.choice([2, 3])}
    parts = rng.choice([[[0, 1, 2]], [[0, 1, 2]], [[0], [1, 2]], [[2], [1], [0]], [[0, 1, 2]] * 2])
    losses = rng.choice([1, 1, 2])
    weights = [rng.choice([1, 1, 30, 1e-3, np.nan]) for _ in range(STEPS - 1)]
    return Use(
        inner=rng.choice(["SGD", "SGD", "Adam", "RMSprop"]),
        options=options,
        initial_scale=2.0 ** rng.randint(1, 15),
        # Keras's own unscales wrongly if it grows between two applies.
        growth_steps=rng.choice([2, 3, 2000]) if losses * len(parts) == 1 else 2000,
        positional=rng.randint(0, 2),
        losses=losses,
        parts=parts,
        mode=modes[seed % len(modes)],
        is_built=len(parts) > 1 or rng.random() < 0.5,
        targets=np.random.default_rng(seed).normal(size=(STEPS, 2)).astype("float32"),
        weights=np.float32([1, *weights]),
    )


def starts():
    return [np.linspace(-1, 2, np.prod(shape), dtype="float32").reshape(shape) for shape in SHAPES]


def loss_of(total, values, target, weight):
    """The variables' gradients differ widely in size."""
    return weight * sum(total((v - target) ** 2) * 0.03**i for i, v in enumerate(values))


def make_scaler(scaler, inner, use, *first):
    """`first` is what Keras 2 takes before the initial scale."""
    named = {"initial_scale": use.initial_scale, "dynamic_growth_steps": use.growth_steps}
    given = [named.pop(name) for name in list(named)[: use.positional]]
    return scaler(inner, *first, *given, **named)


def assert_alike(ours, theirs, use):
    assert len(ours) == len(theirs)
    for found, expected in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(found, expected, rtol=2e-5, atol=1e-7, err_msg=str(use))


def uneven_run(steps=150):
    """Gradients, and offsets for the loss, that take the rule through all its cases."""
    rng = np.random.default_rng(0)
    sizes = np.repeat([1e-9, 1, 1e5, 1e-3, 1], steps // 5) * 2 ** rng.normal(0, 2, steps)
    sizes[rng.random(steps) < 0.05] = np.nan
    sizes[40:46] = 0
    offsets = np.where(rng.random(steps) < 0.05, np.inf, np.nan_to_num(sizes) + 1e-12)
    return np.float32(sizes), np.float32(offsets)
