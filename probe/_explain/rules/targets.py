"""Labels, ids and targets that lie outside what their op or loss takes."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np
import tensorflow as tf

from probe._analysis.thresholds import FLOAT32_NOISE
from probe._explain.examination import Examination
from probe._explain.replay import measures
from probe._explain.search.targets import Bounded
from probe._explain.trace.location import locate
from probe._explain.trace.program import upstream
from probe._findings.finding import Finding, diagnosis
from probe._findings.parts import Harm, Symptom
from probe._tf.replay.kernels import to_numpy


def out_of_range(exam: Examination) -> Iterator[Finding]:
    step = exam.step
    for bounded in exam.bounded:
        tensor = exam.as_written.get(bounded.value)
        values = np.zeros(0) if tensor is None else np.atleast_1d(to_numpy(tensor))
        slack = FLOAT32_NOISE if bounded.role == "target" else 0
        is_outside = (values < bounded.low - slack) | (values > bounded.high + slack)
        if not is_outside.any() or (bounded.role == "target" and _is_masked(exam, bounded, tensor)):
            continue
        feeding = upstream([bounded.value])
        name = next(name for value, name in step.batch.items() if value in feeding)
        first = np.argwhere(is_outside)[0]
        why = (
            f"{'An' if bounded.role == 'id' else 'A'} {bounded.role} is out of range: input {name} "
            f"gives {values[tuple(first)]:g} at position {', '.join(map(str, first))}, and "
            f"{np.count_nonzero(is_outside):,} of {values.size:,} are outside {_range(bounded)}."
        )
        consequence, fix = _advice(bounded, values)
        yield diagnosis(
            "error",
            "bad-index" if bounded.role == "id" else "bad-target",
            locate(step, bounded.node)._replace(input=name),
            f"{why} {consequence}",
            f"{fix}.",
            symptom=Symptom(Harm.NON_FINITE),
        )
        return


def _range(bounded: Bounded) -> str:
    return f"{bounded.low:,.0f} to {bounded.high:,.0f}" if bounded.high < math.inf else "0 and up"


def _is_masked(exam: Examination, bounded: Bounded, tensor: tf.Tensor) -> bool:
    """A value such as -1 may mark a target that the loss then leaves out."""
    clipped = np.clip(to_numpy(tensor), bounded.low, bounded.high).astype(to_numpy(tensor).dtype)
    losses = [
        measures.measure(exam.step, replayer.run("checking the targets", until="loss")).get(
            measures.LOSS, []
        )
        for replayer in (
            exam.restarted,
            exam.restarted.changed(forced={bounded.value: tf.constant(clipped)}),
        )
    ]
    return measures.relative_error(*losses) <= FLOAT32_NOISE


def _advice(bounded: Bounded, values: np.ndarray) -> tuple[str, str]:
    if bounded.role == "target":
        is_classes = (
            bounded.high == 1 and values.min() >= 0 and np.array_equal(values, np.rint(values))
        )
        fix = f"bring the targets into {_range(bounded)}"
        fix += ", or for class ids use a sparse categorical loss" * bool(is_classes)
        return "With such a target the loss has no minimum, and falls without end.", fix
    elsewhere = "NaN" if bounded.role == "label" else "a wrong row without a word"
    consequence = f"A CPU raises an error there; a GPU or XLA gives {elsewhere}."
    if values.min() < 0:
        return consequence, f"replace the negative {bounded.role}s with 0, and mask them out"
    room = "the last layer {:,} units" if bounded.role == "label" else "the table {:,} rows"
    return (
        consequence,
        f"give {room.format(int(values.max()) + 1)}, or number the {bounded.role}s from 0",
    )
