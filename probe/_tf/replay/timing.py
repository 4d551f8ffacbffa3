"""Answer "why is mixed precision slower?"."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from probe._core.progress import Progress
from probe._core.timing import interleave, timed
from probe._explain.engine.replayer import Replayer
from probe._explain.limits import WORTHWHILE_SPEEDUP
from probe._explain.rules.gaps import untraceable
from probe._explain.wording.phrase import say
from probe._explain.wording.places import locate
from probe._explain.wording.writer import Writer
from probe._findings.finding import Finding, Findings, diagnosis
from probe._findings.parts import Cause
from probe._tf.replay.capture import Trace, capture
from probe._tf.replay.errors import check_traced
from probe._tf.replay.rebuild import NotRebuildableError, rebuild
from probe._tf.replay.tensor_cores import device_obstacles, graph_obstacles
from probe._tf.replay.traced import Traced

_WARM_UPS, _MIN_ROUNDS, _SECONDS = 2, 3, 1.0


def explain_speed(step: Any, *batch: Any, progress: bool | None = None) -> Findings:
    """Time a mixed-precision step against float32, and list what keeps it off Tensor Cores.

    Takes what `explain` takes. Both versions run as graphs, compiled if `step` is, on this
    machine's default device and on copies of the variables.
    """
    with Progress("probe.explain_speed", progress) as report, np.errstate(all="ignore"):
        report.stage("tracing the step")
        # Nested functions stay as they are, since some are compiled and some are not.
        trace = capture(step, batch, inline=False)
        check_traced(trace)
        traced = Traced(trace).step
        if traced.cut_short:
            timing = Writer(traced).finding(untraceable(*traced.cut_short, say("not_timed")))
        elif traced.halves:
            timing = _compare_times(trace, Replayer(traced, report))
        else:
            message = "No op of this step runs in float16 or bfloat16."
            fix = "set the dtype policy before building the model."
            return Findings([diagnosis("warning", "not-mixed", Cause(), message, fix)])
    formats = sorted({node.narrowest for node in traced.halves})
    device = [finding for name in formats for finding in device_obstacles(name)]
    # Tuning the graph is worth the trouble only on a device that could gain from it.
    is_tunable = timing.kind == "slower" and not device
    graph = graph_obstacles(traced, "warning" if is_tunable else "note")
    return Findings([timing, *device, *graph])


def _compare_times(trace: Trace, replayer: Replayer) -> Finding:
    step = replayer.step
    replayer.progress.stage("timing the step against float32")
    fix = "time a step that takes its batch as tensors and calls no Python."
    try:
        mixed, full = _median_times(
            rebuild(trace, replayer), rebuild(trace, replayer, in_float32=True)
        )
    except NotRebuildableError as error:
        message = f"The step was not timed: {error}."
        return diagnosis("warning", "not-replayed", locate(step, error.node), message, fix)
    except (tf.errors.OpError, ValueError) as error:
        cause = str(getattr(error, "message", error)).strip().split("\n")[0]
        return diagnosis(
            "warning", "not-replayed", Cause(), f"The step was not timed: {cause}", fix
        )
    device = Cause(stage="GPU" if tf.config.get_visible_devices("GPU") else "CPU")
    message = (
        f"The step takes {1e3 * mixed:.3g} ms, against {1e3 * full:.3g} ms in float32: "
        f"{max(mixed / full, full / mixed):.2f} times {'slower' if mixed > full else 'faster'} "
        "(measured)."
    )
    if full / mixed >= WORTHWHILE_SPEEDUP:
        return diagnosis("note", "faster", device, message, "")
    fix = "use float32, unless the findings below can be mended. Small models seldom gain."
    return diagnosis("warning", "slower", device, message, fix)


def _median_times(mixed: Callable[[], Any], full: Callable[[], Any]) -> list[float]:
    def to_its_end(function: Callable[[], Any]) -> Callable[[], float]:
        return timed(lambda: (function(), tf.test.experimental.sync_devices()))

    contenders = {"mixed": to_its_end(mixed), "float32": to_its_end(full)}
    interleave(contenders, seconds=0, min_rounds=_WARM_UPS)
    times = interleave(contenders, seconds=_SECONDS, min_rounds=_MIN_ROUNDS)
    return [float(np.median(rounds)) for rounds in times.values()]
