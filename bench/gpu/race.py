"""Races the contenders on one workload. `xp` is CuPy, or a stand-in in the tests."""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Callable
from typing import Any

import numpy as np

from bench.gpu.contenders import Call, Contender
from bench.gpu.workloads import Workload
from probe._core import record


def race(
    xp: Any, workload: Workload, contenders: list[Contender], time_us: Callable[[Call], float]
) -> dict[str, Any]:
    """Each contender's times, or why it has none. The first sets the answers for the rest."""
    records = xp.empty((len(workload.copies[0]), record.WIDTH), np.int64)
    calls, errors, answers = {}, {}, None
    for contender in contenders:
        try:
            prepared = [contender.prepare(c, workload.dtype, records) for c in workload.copies]
            records.fill(-1)  # so that what is left unwritten shows
            prepared[0]()  # also the warm-up
            found = xp.asnumpy(records)  # which waits for the GPU
            found = contender.fetch(len(found)) if contender.fetch else found
        except Exception as error:  # one rival's failure must not cost the other timings
            if answers is None:
                raise
            errors[contender.name] = f"{type(error).__name__}: {error}"
            continue
        answers = found if answers is None else answers
        if contender.agrees and not contender.agrees(found, answers):
            errors[contender.name] = f"its counts differ from {contenders[0].name}'s"
        else:
            calls[contender] = prepared

    samples: dict[str, list[float]] = {contender.name: [] for contender in calls}
    turns = itertools.cycle(range(len(workload.copies)))
    next(turns)  # the warm-up left the first copy in L2
    for round_ in range(max(contender.rounds for contender in calls)):
        for contender, prepared in calls.items():
            if round_ < contender.rounds:
                samples[contender.name].append(time_us(prepared[next(turns)]))
    return {
        "bytes": workload.bytes,
        "median_us": {name: statistics.median(times) for name, times in samples.items()},
        "samples_us": samples,
        "errors": errors,
    }
