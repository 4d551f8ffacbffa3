"""probe.overhead"""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from probe._core.formats import checked_scale
from probe._core.timing import Estimate, estimate, interleave, timed
from probe._core.weak import live_instances
from probe._keras import keras_parts
from probe._overhead.upkeep import Upkeep
from probe._overhead.variants import WATCHED, Variants
from probe._recording.options import Activations, check_options
from probe._tf import snapshots
from probe._tf.private import accesses

_WARM_UP_STEPS, _MIN_ROUNDS = 3, 10


@dataclass(frozen=True, repr=False)
class Overhead:
    """`added` and `noise` are fractions of a step, each a median with its 95% interval.

    `noise` is the same comparison between two unwatched copies of the step.
    """

    step_seconds: float
    added: Estimate
    noise: Estimate
    rounds: int

    def __repr__(self) -> str:
        def percent(share: Estimate) -> str:
            return f"{share.value:+.1%} (95% interval {share.low:+.1%} to {share.high:+.1%})"

        return (
            f"Recording changes a {self.step_seconds * 1e3:.3g} ms step by {percent(self.added)}.\n"
            f"Two unwatched copies differ by {percent(self.noise)}, over {self.rounds:,} rounds."
        )


def overhead(
    step: Callable[..., Any], *batch: Any, seconds: float = 10.0, activations: Activations = False
) -> Overhead:
    """Time `step(*batch)` with and without recording, draining and writing the log included.

    If `step` calls a `Probe`, that is what is timed, and the Probe gets none of these steps. If
    not, its Keras optimizer's gradients are recorded, and `activations` applies. The steps really
    run; afterwards every variable that existed before has its old value again.
    """
    if not callable(step) or hasattr(step, "train_step"):
        raise TypeError("step must be a function; for a compiled model, pass model.train_on_batch")
    keras_parts.require_tensorflow("probe.overhead", step, batch)
    seconds, options = checked_scale(seconds, "seconds"), check_options(activations=activations)
    with (
        tempfile.TemporaryDirectory() as logdir,
        _variables_restored(),
        contextlib.closing(Variants()) as variants,
    ):

        def warmed_up(variant: str) -> Callable[[], float]:
            run = timed_on_device(lambda: variants.run(variant, step, batch))
            for _ in range(_WARM_UP_STEPS):
                run()
            return run

        contenders = {name: warmed_up(name) for name in ("unwatched", "again")}
        session = variants.attach(options, Path(logdir))
        watched = warmed_up(WATCHED)
        if not variants.has_recorded:
            raise ValueError("step neither calls Probe.record nor applies a Keras optimizer")
        upkeep = Upkeep(session.pipeline)
        contenders[WATCHED] = lambda: upkeep.after_step(watched())
        times = interleave(contenders, seconds=seconds, min_rounds=_MIN_ROUNDS)
        times[WATCHED] += upkeep.seconds_per_step()
    base = times["unwatched"]
    added, noise = (estimate(times[name] / base - 1) for name in (WATCHED, "again"))
    return Overhead(float(np.median(base)), added, noise, len(base))


def timed_on_device(action: Callable[[], object]) -> Callable[[], float]:
    """A GPU is still working when the call returns."""
    if not tf.config.list_logical_devices("GPU"):
        return timed(action)
    return timed(lambda: (action(), tf.test.experimental.sync_devices()))


def _variables_restored() -> contextlib.AbstractContextManager[None]:
    handles, values = {}, {}
    for variable in live_instances(tf.Variable):
        with contextlib.suppress(Exception):  # such as one that was never initialised
            values[id(variable)] = accesses.read(variable.handle).numpy()  # off the GPU
            handles[id(variable)] = variable.handle
    return snapshots.restoring(handles, lambda: values)
