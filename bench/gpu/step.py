"""python -m bench.gpu.step OUT [--tiny]: what watching adds to GPT-2's training step, as JSON."""

from __future__ import annotations

import functools
import json
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np

import probe
from bench.gpu import sizes, transformer
from probe._core.timing import estimate, interleave, timed

_STEPS_PER_TURN = 4  # launched together, so that the host runs ahead as it does in training
_TAPS_PER_BLOCK = 3


class Training:
    """One model, which any of three compiled steps takes further."""

    def __init__(self, size: sizes.Size, logdir: Path) -> None:
        self.size, self.logdir = size, logdir
        self.state, self.tokens = transformer.initial_state(size), transformer.random_tokens(size)
        gradients = len(self.state.weights)
        self.tensors = {
            "gradients": gradients,
            "activations": gradients + 2 * _TAPS_PER_BLOCK * size.blocks,
        }
        self._watchers = {name: probe.Probe(logdir=logdir / name) for name in self.tensors}
        plain, tapping = self._watchers.values()
        steps = {
            "unwatched": transformer.make_step(size),
            "gradients": transformer.make_step(size, record=plain.record),
            "activations": transformer.make_step(size, tapping.tap, tapping.record),
        }
        first, *others = (step.lower(self.state, self.tokens) for step in steps.values())
        # The others then find its products in XLA's tuning cache, and use the same kernels.
        compiled = [first.compile()]
        with ThreadPoolExecutor() as pool:
            compiled += pool.map(lambda step: step.compile(), others)
        self._steps: dict[str, Callable] = dict(zip(steps, compiled, strict=True))
        self.steps_run = dict.fromkeys(steps, 0)

    def train(self, variant: str, steps: int) -> None:
        for _ in range(steps):
            self.state = self._steps[variant](self.state, self.tokens)
        jax.block_until_ready(self.state)
        self.steps_run[variant] += steps

    def finish(self) -> dict[str, probe.Run]:
        """Raises unless each log has every tensor at every step, and the model stayed finite."""
        for watcher in self._watchers.values():
            watcher.close()
        runs = {variant: probe.load(self.logdir / variant) for variant in self._watchers}
        for variant, run in runs.items():
            found = sum(int((run[name].size > 0).sum()) for name in run.names)
            if found != (wanted := self.tensors[variant] * self.steps_run[variant]):
                raise RuntimeError(f"with {variant}, {found:,} of {wanted:,} records were logged")
            if not np.isfinite(run.loss).all():
                raise RuntimeError("the loss is not finite, so this was no real training")
        return runs


def measure(training: Training, seconds: float, min_rounds: int) -> dict[str, Any]:
    turns = {
        variant: timed(functools.partial(training.train, variant, _STEPS_PER_TURN))
        for variant in training.steps_run
    }
    interleave(turns, seconds=0, min_rounds=2)  # XLA builds its CUDA graphs in the first calls
    times = interleave(turns, seconds=seconds, min_rounds=min_rounds)
    training.finish()
    unwatched = times.pop("unwatched")
    return {
        "device": jax.devices()[0].device_kind,
        "size": training.size._asdict(),
        "rounds": len(unwatched),
        "unwatched_ms": 1000 * float(np.median(unwatched)) / _STEPS_PER_TURN,
        "overhead": {name: estimate(t / unwatched - 1)._asdict() for name, t in times.items()},
    }


def main(out: str, *flags: str) -> None:
    is_tiny = "--tiny" in flags
    if not is_tiny and jax.default_backend() == "cpu":
        sys.exit("JAX sees no GPU")
    with tempfile.TemporaryDirectory() as logdir:
        training = Training(sizes.TINY if is_tiny else sizes.GPT2, Path(logdir))
        result = measure(training, 0, 3) if is_tiny else measure(training, 40, 20)
    Path(out).write_text(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
