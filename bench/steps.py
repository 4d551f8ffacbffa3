"""What each way of watching adds to a whole training step."""

import contextlib
import functools
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from bench import contenders as c
from bench import models
from bench.profiled import own_seconds
from bench.results import Row
from probe._core.timing import Estimate, estimate, interleave

_SLOW = [c.ENABLED_CHECK, c.DUMP, c.HISTOGRAM, c.PLAIN]
_PROFILED_STEPS = 9


def _workload(build: Callable[[], models.Workload]) -> models.Workload:
    keras.utils.set_random_seed(0)
    model, x, y = build()
    # Slow enough that the repeated batch is not learnt, which would leave no gradient to look at.
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(1e-7), loss)
    model.optimizer.build(model.trainable_variables)
    return model, x, y


def _failure(error: Exception) -> str:
    return f"fails ({type(error).__name__})"


@functools.cache
def why_unusable(name: str, mode: str) -> str | None:
    """Tries a peer on a tiny model. One that should refuse a NaN is given one."""
    refuses_nan = name in (c.CHECK, c.ENABLED_CHECK)
    model, x, y = _workload(models.tiny)

    def written(steps: int, data: np.ndarray) -> int:
        with tempfile.TemporaryDirectory() as folder:
            model.train_function = None
            with contextlib.closing(c.Trainer(name, mode, (model, data, y), Path(folder))) as step:
                for _ in range(steps):
                    step()
            pattern = "*graph_execution_traces" if name == c.DUMP else "*"
            return sum(path.stat().st_size for path in Path(folder).glob(pattern))

    try:
        if name in (c.DUMP, c.HISTOGRAM):
            return None if written(6, x) > 1.5 * written(1, x) else "silently does nothing"
        written(1, x)
    except Exception as error:
        return _failure(error)
    if refuses_nan:
        with contextlib.suppress(tf.errors.InvalidArgumentError):
            written(1, x * np.nan)
            return "silently does nothing"
    return None


def added_time(model: str, mode: str, seconds: float) -> Iterator[Row]:
    section = f"{model}, {mode}"
    notes = {name: note for name in c.PEERS if (note := why_unusable(name, mode))}
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        trainers = {}
        for name in (c.BASE, c.CONTROL, c.PROBE, c.ACTIVATIONS, *c.PEERS):
            if name not in notes:
                trainer = c.Trainer(name, mode, _workload(models.MODELS[model]), Path(folder, name))
                stack.enter_context(contextlib.closing(trainer))
                try:
                    trainer.warm_up()
                    trainers[name] = trainer
                except Exception as error:
                    if name not in c.PEERS:
                        raise
                    notes[name] = _failure(error)
        # Slow peers need few rounds, and would leave too few for telling 1% from nothing.
        slow = {name: trainer for name, trainer in trainers.items() if name in (c.BASE, *_SLOW)}
        few = interleave(slow, seconds=seconds / 10, min_rounds=5)
        fast = {name: trainer for name, trainer in trainers.items() if name not in _SLOW}
        many = interleave(fast, seconds=seconds, min_rounds=3)
        own = {}
        for name in (c.PROBE, c.ACTIVATIONS):
            upkeep = trainers[name].upkeep.seconds_per_step()
            many[name] += upkeep
            own[name] = upkeep + np.array(
                [own_seconds(trainers[name]) for _ in range(_PROFILED_STEPS)]
            )

    base = (many[c.BASE] + many[c.CONTROL]) / 2
    added = {name: estimate(few[name] / few[c.BASE] - 1) for name in trainers if name in _SLOW}
    added |= {name: estimate(many[name] / base - 1) for name in fast}
    added[c.CONTROL] = estimate(many[c.CONTROL] / many[c.BASE] - 1)
    yield Row(section, c.BASE, estimate(base * 1e3), "ms", f"{len(base):,} rounds")
    for name in (c.CONTROL, c.PROBE, c.ACTIVATIONS, *c.PEERS):
        ceiling = _ceiling(name, model, added)
        yield Row(section, name, added.get(name), "%", notes.get(name, ""), at_most=ceiling)
        if name in own:
            share = estimate(own[name] / np.median(base))
            yield Row(section, f"{name}, by the profiler", share, "%", at_most=ceiling)


def _ceiling(name: str, model: str, added: dict[str, Estimate]) -> float | None:
    def of(*peers: str) -> list[float]:
        return [added[peer].value for peer in peers if peer in added]

    if name == c.ACTIVATIONS:
        return min([0.05, *(share / 5 for share in of(c.ENABLED_CHECK))])
    if name == c.PROBE and model == "mlp":
        return min((share / 8 for share in of(c.CHECK, c.HEALTH)), default=None)
    return 0.01 if name == c.PROBE else None
