"""A case is one small training, drawn from a seed, with a fault planted in it or none."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

MODELS = ("mlp", "cnn", "transformer", "lstm", "gan")
WAYS = ("callback", "loop", "script")
HALF, POLICIES = ("mixed_float16",), ("mixed_float16", "mixed_bfloat16", "float32")


class Fault(NamedTuple):
    """A first finding is right if it is of one of `kinds`, and dated to the fault if `is_dated`."""

    kinds: tuple[str, ...]
    policies: tuple[str, ...] = POLICIES
    models: tuple[str, ...] = MODELS
    is_dated: bool = False
    steps: int = 100
    rates: tuple[float, float] = (-3, -2)
    """The healthy learning rates, as powers of ten."""


_NON_FINITE = ("non-finite", "non-finite-loss", "non-finite-variable", "non-finite-activation")
_CLASSIFIERS = MODELS[:-1]
FAULTS = {
    "learning rate": Fault(("divergence",)),
    "epsilon": Fault(("large-epsilon",), POLICIES[1:]),
    "stale moment": Fault(("stale-moment",), POLICIES[1:], _CLASSIFIERS, True, 300, (-2, -1.5)),
    "NaN in a batch": Fault(("non-finite-input", *_NON_FINITE), is_dated=True),
    "input overflow": Fault(("overflow", *_NON_FINITE), HALF, is_dated=True),
    "bad label": Fault(("bad-target", "crashed"), models=_CLASSIFIERS, is_dated=True),
    "no loss scale": Fault(("loss-scale-missing", "underflow"), HALF),
    "sqrt at zero": Fault(("non-finite", "loss-scale-collapsed")),
    "dead layer": Fault(("zero-gradients", "dead-variables")),
    "growth": Fault(("near-overflow", "overflow"), HALF, steps=700),
}


@dataclasses.dataclass(frozen=True)
class Case:
    """`fault` is empty in the healthy twin. `size`, from 0 to 1, says how severe the fault is."""

    seed: int
    model: str
    way: str
    policy: str
    explains: bool
    fault: str
    steps: int
    at: int
    size: float
    width: int
    batch: int
    rate: float

    def healthy(self) -> Case:
        return dataclasses.replace(self, fault="")

    def __str__(self) -> str:
        how = f"{self.way}{' with explain' * self.explains}"
        return f"seed {self.seed}: {self.fault or 'healthy'}, {self.model}, {self.policy}, {how}"


def draw(first_seed: int) -> Iterator[Case]:
    """The faults take turns. All else is drawn at random."""
    for seed in itertools.count(first_seed):
        rng, name = np.random.default_rng(seed), list(FAULTS)[seed % len(FAULTS)]
        fault = FAULTS[name]
        yield Case(
            seed,
            *(str(rng.choice(options)) for options in (fault.models, WAYS, fault.policies)),
            explains=name == "growth" or bool(rng.integers(2)),  # no history shows that one
            fault=name,
            steps=fault.steps,
            at=int(rng.uniform(0.5, 0.8) * fault.steps),
            size=float(rng.random()),
            width=int(rng.choice([16, 24, 32, 48])),
            batch=int(rng.choice([16, 32, 64])),
            rate=float(10 ** rng.uniform(*fault.rates)),
        )
