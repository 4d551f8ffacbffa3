"""What watching adds to a JAX step, beside a sum of each gradient: python -m bench.jax_step"""

from __future__ import annotations

import argparse
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import probe
from bench import results
from bench.gpu import sizes, transformer
from bench.results import Row
from probe._core.timing import estimate, interleave, timed
from probe._overhead.upkeep import Upkeep
from probe._recording.pipeline import close_all

Workload = tuple[Any, Callable[[transformer.Tap, Any], jax.Array]]
"""Weights, and the loss as a function of a tap and of them."""

_BASE, _CONTROL, _SUMS = "unwatched", "unwatched again", "a sum of each gradient"
_RECORD, _TAPS = "record", "record, with taps"
_ALLOWANCE = 0.02
_SMALL = sizes.Size(blocks=2, width=128, heads=4, vocabulary=1000, length=64, batch=8)


def _mlp(width: int, batch: int) -> Workload:
    rng = np.random.default_rng(0)
    x = np.float32(rng.normal(size=(batch, width)))
    layer = lambda: (np.float32(rng.normal(size=(width, width)) / width**0.5), x[0] * 0)  # noqa: E731

    def loss(tap: transformer.Tap, weights: Any) -> jax.Array:
        h = x
        for index, (kernel, bias) in enumerate(weights):
            h = tap(jax.nn.relu(h @ kernel + bias), f"layer{index}")
        return jnp.mean(jnp.square(h - x))

    return [layer() for _ in range(4)], loss


def _transformer() -> Workload:
    tokens = transformer.random_tokens(_SMALL)
    weights = transformer.initial_state(_SMALL).weights
    return weights, lambda tap, weights: transformer.loss_of(_SMALL, tap, tokens, weights)


MODELS = {
    "transformer": _transformer,
    "wide MLP": lambda: _mlp(1024, 64),
    "tiny MLP": lambda: _mlp(128, 32),
}


def _trainer(workload: Workload, name: str, logdir: str) -> tuple[Callable[[], float], Any]:
    (weights, loss_of), optimizer = workload, optax.adam(1e-7)
    watcher = probe.Probe(logdir=logdir) if name in (_RECORD, _TAPS) else None
    tap = watcher.tap if watcher and name == _TAPS else transformer.untapped

    def step(weights: Any, moments: Any) -> tuple[Any, Any]:
        loss, grads = jax.value_and_grad(loss_of, 1)(tap, weights)
        if watcher:
            watcher.record(grads, loss=loss)
        if name == _SUMS:
            loss += sum(map(jnp.sum, jax.tree.leaves(grads)))
        updates, moments = optimizer.update(grads, moments)
        return (optax.apply_updates(weights, updates), moments), loss

    state = jax.tree.map(jnp.array, (weights, optimizer.init(weights)))
    compiled = jax.jit(step, donate_argnums=(0, 1))

    def train() -> None:
        nonlocal state
        state, loss = compiled(*state)
        loss.block_until_ready()

    for _ in range(2):  # the second is the first with donated arrays
        train()
    if not watcher:
        return timed(train), None
    upkeep = Upkeep(watcher._session.pipeline)
    return lambda: upkeep.after_step(timed(train)()), upkeep


def added_time(model: str, seconds: float) -> Iterator[Row]:
    names, workload = (_BASE, _CONTROL, _SUMS, _RECORD, _TAPS), MODELS[model]()
    with tempfile.TemporaryDirectory() as logdir:
        trainers = {name: _trainer(workload, name, logdir) for name in names}
        turns = {name: turn for name, (turn, _) in trainers.items()}
        times = interleave(turns, seconds=seconds, min_rounds=3)
        for name in (_RECORD, _TAPS):
            times[name] += trainers[name][1].seconds_per_step()
        close_all()
    base = times.pop(_BASE)
    added = {name: estimate(own / base - 1) for name, own in times.items()}
    yield Row(model, _BASE, estimate(base * 1e3), "ms", f"{len(base):,} rounds")
    for name, figure in added.items():
        ceiling = added[_SUMS].value + _ALLOWANCE if name == _RECORD else None
        yield Row(model, name, figure, "%", at_most=ceiling)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--seconds", type=float, default=30, help="of timing for each model")
    args = parser.parse_args()
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}")
    for model in args.models:
        print(f"\n{results.as_table(list(added_time(model, args.seconds)))}", flush=True)


if __name__ == "__main__":
    main()
