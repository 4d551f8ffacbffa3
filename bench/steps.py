"""What each way of watching adds to a whole training step."""

import contextlib
import functools
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from bench import contenders as c
from bench import models
from bench.results import Row
from probe._core.timing import Estimate, estimate, interleave

_SLOW = [c.ENABLED_CHECK, c.DUMP, c.HISTOGRAM, c.PLAIN]
_OPTIMIZERS = {"adam": keras.optimizers.Adam, "sgd": keras.optimizers.SGD}


class Setting(NamedTuple):
    model: str
    mode: str
    optimizer: str


def _workload(build: Callable[[], models.Workload], optimizer: str = "adam") -> models.Workload:
    keras.utils.set_random_seed(0)
    model, x, y = build()
    # Slow enough that the repeated batch is not learnt, which would leave no gradient to look at.
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(_OPTIMIZERS[optimizer](1e-7), loss)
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


def _race(
    names: Sequence[str], setting: Setting, seconds: float, notes: dict[str, str]
) -> dict[str, np.ndarray]:
    """A peer that fails gets a note instead."""
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        trainers = {}
        for name in (name for name in names if name not in notes):
            workload = _workload(models.MODELS[setting.model], setting.optimizer)
            trainer = c.Trainer(name, setting.mode, workload, Path(folder, name))
            stack.enter_context(contextlib.closing(trainer))
            try:
                trainer.warm_up()
                trainers[name] = trainer
            except Exception as error:
                if name not in c.PEERS:
                    raise
                notes[name] = _failure(error)
        times = interleave(trainers, seconds=seconds, min_rounds=3)
        for name in trainers.keys() & c.OURS:
            times[name] += trainers[name].upkeep.seconds_per_step()
        return times


def added_time(setting: Setting, seconds: float, chosen: Sequence[str]) -> Iterator[Row]:
    section = ", ".join(setting)
    notes = {n: note for n in chosen if n in c.PEERS and (note := why_unusable(n, setting.mode))}
    # Slow peers need few rounds, and would leave too few for telling 1% from nothing.
    fast, slow = ([name for name in chosen if (name in _SLOW) == wanted] for wanted in (0, 1))
    many = _race([c.BASE, c.CONTROL, *fast], setting, seconds, notes)
    few = _race([c.BASE, *slow], setting, seconds / 10, notes) if slow else {}
    base = (many[c.BASE] + many[c.CONTROL]) / 2
    added = {name: estimate(few[name] / few[c.BASE] - 1) for name in few}
    added |= {name: estimate(many[name] / base - 1) for name in many}
    added[c.CONTROL] = estimate(many[c.CONTROL] / many[c.BASE] - 1)
    yield Row(section, c.BASE, estimate(base * 1e3), "ms", f"{len(base):,} rounds")
    for name in (c.CONTROL, *chosen):
        ceiling = _ceiling(name, setting.model, added)
        yield Row(section, name, added.get(name), "%", notes.get(name, ""), at_most=ceiling)


def keeping_steps(setting: Setting, seconds: float) -> Iterator[Row]:
    """By the mean, since a median would hide the occasional copy of every variable."""
    times = _race([c.PROBE, c.CAUGHT], setting, seconds, {})
    added = estimate((times[c.CAUGHT] - times[c.PROBE]) / times[c.PROBE].mean(), np.mean)
    yield Row(", ".join(setting), f"{c.CAUGHT}, over probe", added, "%", at_most=0.02)


def _ceiling(name: str, model: str, added: dict[str, Estimate]) -> float | None:
    if model == "mlp":
        return added[c.CHECK].value / 8 if name == c.PROBE and c.CHECK in added else None
    return {c.PROBE: 0.01, c.ACTIVATIONS: 0.03}.get(name)
