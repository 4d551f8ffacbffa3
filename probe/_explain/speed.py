"""Answer "why is mixed precision slower?"."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from probe._explain.capture import capture
from probe._explain.location import where
from probe._explain.obstacles import check_traced, untraceable
from probe._explain.progress import Progress
from probe._explain.rebuild import NotRebuildableError, rebuild
from probe._explain.replay import Replayer
from probe._explain.step import Step
from probe._explain.tensor_cores import device_obstacles, graph_obstacles
from probe._findings.finding import Finding, Findings

WORTHWHILE_SPEEDUP = 1.1
_WARM_UPS, _MIN_ROUNDS, _MAX_ROUNDS, _SECONDS = 2, 3, 50, 2.0


def explain_speed(step: Any, *batch: Any, progress: bool | None = None) -> Findings:
    """Time a mixed-precision step against float32, and list what keeps it off Tensor Cores.

    Takes what `explain` takes. Both versions run as graphs, compiled if `step` is, on this
    machine's default device and on copies of the variables.
    """
    report = Progress(progress)
    report.begin("tracing the step")
    with np.errstate(all="ignore"):
        # Nested functions stay as they are, since some are compiled and some are not.
        trace = capture(step, batch, inline=False)
        check_traced(trace)
        traced = Step(trace)
        if trace.error:
            timing = untraceable(trace.error, "It was not timed.")
        elif traced.halves:
            timing = _compare_times(Replayer(traced, report))
        else:
            message = "No op of this step runs in float16 or bfloat16."
            fix = "set the dtype policy before building the model."
            return Findings([Finding("warning", "not-mixed", "", message, fix)])
    formats = sorted({node.half.name for node in traced.halves})
    device = [finding for name in formats for finding in device_obstacles(name)]
    # Tuning the graph is worth the trouble only on a device that could gain from it.
    is_tunable = timing.kind == "slower" and not device
    graph = graph_obstacles(traced, "warning" if is_tunable else "note")
    return Findings([timing, *device, *graph])


def _compare_times(replayer: Replayer) -> Finding:
    step = replayer.step
    replayer.progress.begin("timing the step against float32")
    fix = "time a step that takes its batch as tensors and calls no Python."
    try:
        mixed, full = _median_times(rebuild(replayer), rebuild(replayer, in_float32=True))
    except NotRebuildableError as error:
        message = f"The step was not timed: {error}."
        return Finding("warning", "not-replayed", where(step, error.node), message, fix)
    except (tf.errors.OpError, ValueError) as error:
        cause = str(getattr(error, "message", error)).strip().split("\n")[0]
        return Finding("warning", "not-replayed", "", f"The step was not timed: {cause}", fix)
    device = "GPU" if tf.config.get_visible_devices("GPU") else "CPU"
    message = (
        f"The step takes {1e3 * mixed:.3g} ms, against {1e3 * full:.3g} ms in float32: "
        f"{max(mixed / full, full / mixed):.2f} times {'slower' if mixed > full else 'faster'} "
        "(measured)."
    )
    if full / mixed >= WORTHWHILE_SPEEDUP:
        return Finding("note", "faster", device, message, "")
    fix = "use float32, unless the findings below can be mended. Small models seldom gain."
    return Finding("warning", "slower", device, message, fix)


def _median_times(*functions: Callable[[], Any]) -> list[float]:
    """The functions take turns, so that a change in the machine's load hits all alike."""

    def time_round() -> list[float]:
        times = []
        for function in functions:
            started = time.perf_counter()
            function()
            tf.test.experimental.sync_devices()
            times.append(time.perf_counter() - started)
        return times

    for _ in range(_WARM_UPS):
        time_round()
    rounds = [time_round() for _ in range(_MIN_ROUNDS)]
    while len(rounds) < _MAX_ROUNDS and sum(map(sum, rounds)) < _SECONDS:
        rounds.append(time_round())
    return [statistics.median(times) for times in zip(*rounds, strict=True)]
