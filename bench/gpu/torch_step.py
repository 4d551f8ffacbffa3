"""python -m bench.gpu.torch_step OUT [--tiny]: what watching adds to GPT-2's step in PyTorch."""

from __future__ import annotations

import json
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch

from bench.gpu.sizes import GPT2, TINY, Size
from bench.gpu.torch_transformer import TAPS, Training
from probe._core.timing import estimate, interleave

_STEPS_PER_TURN = 4  # launched together, so that the host runs ahead as it does in training
_TAPS_PER_BLOCK = 3


def _turn(training: Training, variant: str, logdir: str) -> float:
    """A Probe's hooks are the process's, so each turn has its own and the others run with none."""
    taps = variant == "activations" and TAPS
    watcher = None if variant == "unwatched" else training.watcher(logdir, taps=taps)

    def train(steps: int) -> None:
        for _ in range(steps):
            training.step(lambda loss: watcher and watcher.record(loss=loss))
        getattr(torch, training.device).synchronize()

    train(1)  # which makes the ring
    start = time.perf_counter()
    train(_STEPS_PER_TURN)
    seconds = time.perf_counter() - start
    if watcher:
        watcher.close()
        run, model = watcher.history(), training.model
        wanted = len(list(model.parameters())) + bool(taps) * 2 * _TAPS_PER_BLOCK * len(
            model.blocks
        )
        found = sum(int((run[name].size > 0).sum()) for name in run.names)
        if found != wanted * (1 + _STEPS_PER_TURN) or not np.isfinite(run.loss).all():
            raise RuntimeError(f"with {variant}, records are missing or the loss is not finite")
    return seconds


def measure(size: Size, device: str, seconds: float, min_rounds: int) -> dict[str, Any]:
    training = Training(size, device)
    with tempfile.TemporaryDirectory() as logdir:
        turns = {
            variant: lambda variant=variant: _turn(training, variant, logdir)
            for variant in ("unwatched", "gradients", "activations")
        }
        times = interleave(turns, seconds=seconds, min_rounds=min_rounds)
    unwatched = times.pop("unwatched")
    return {
        "device": torch.cuda.get_device_name() if device == "cuda" else device,
        "size": size._asdict(),
        "rounds": len(unwatched),
        "unwatched_ms": 1000 * float(np.median(unwatched)) / _STEPS_PER_TURN,
        "overhead": {name: estimate(t / unwatched - 1)._asdict() for name, t in times.items()},
    }


def main(out: str, *flags: str) -> None:
    result = measure(TINY, "cpu", 0, 2) if "--tiny" in flags else measure(GPT2, "cuda", 40, 20)
    Path(out).write_text(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
