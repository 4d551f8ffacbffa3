"""Runs written without TensorFlow, through the real scan and the real writer."""

import dataclasses
from pathlib import Path

import numpy as np

import probe
from probe._core import record
from probe._core.roles import Role, role_of
from probe._core.warn import WarnOnce
from probe._findings.finding import to_fields
from probe._findings.kinds import KINDS
from probe._run import data_of
from probe._storage import chunks
from probe._storage.folder import RunFolder
from probe._storage.track import Columns
from probe._storage.writer import StreamWriter


def record_of(values, target="float16"):
    """The kernels' record of an array, as float32."""
    stats = probe.scan(np.asarray(values, np.float32), target=target)
    smallest, largest = np.float32([stats.min_abs, stats.max_abs]).view(np.int32).tolist()
    counts = [getattr(stats, name) for name in record.COUNTS]
    keys = [record.MIN_KEY_BASE - smallest, largest] if largest else [0, 0]
    squares = np.array([stats.norm**2, 0, 0, np.nan_to_num(stats.error * stats.norm) ** 2]).view(
        np.int64
    )
    return np.array([*stats.histogram, *counts, *keys, *squares], np.int64)


def noise(size, magnitude=1.0, seed=0):
    return np.random.default_rng(seed).normal(size=size) * magnitude


def half(values):
    """What is left of values that have been through float16."""
    with np.errstate(over="ignore"):
        return np.asarray(values).astype(np.float16)


def write_stream(
    folder,
    tensors,
    *,
    steps,
    loss=None,
    scale=1.0,
    skips=False,
    compute="float16",
    target="float16",
    label="",
    replica=0,
    replicas=1,
    findings=(),
    **more_about,
):
    """`tensors` maps a name to None (no gradient), to a function from a step's index to an array
    (or None), or to (records, choice), where step i has records[choice[i]].
    """
    steps = np.arange(steps) if isinstance(steps, int) else np.asarray(steps)
    series = [(name, None if source is None else "float32") for name, source in tensors.items()]
    about = {"target": target, "label": label, "compute_dtype": compute, "replica": replica}
    writer = StreamWriter(folder, about | {"replicas": replicas} | more_about, series, WarnOnce())
    writer.declare(range(len(series)))
    writer.add_findings(map(to_fields, findings))
    table = np.zeros(len(steps), chunks.STEP)
    losses = np.broadcast_to(np.array(loss, object), len(steps))  # None where none was given
    table["step"], table["loss"], table["loss_scale"] = steps, losses.astype(float), scale
    table["flags"] = chunks.OPTIMIZER_SKIPS * skips | chunks.HAS_LOSS * np.not_equal(losses, None)
    is_gradient = np.array([role_of(name) is Role.GRADIENT for name in tensors], bool)
    for start in range(0, len(steps), 500):
        part = table[start : start + 500]
        rows = np.zeros((len(part), len(series), record.WIDTH), np.int64)
        present = np.zeros(rows.shape[:2], bool)
        for number, source in enumerate(tensors.values()):
            if isinstance(source, tuple):
                rows[:, number] = source[0][source[1][start : start + len(part)]]
                present[:, number] = True
            for at in range(len(part) if callable(source) else 0):
                if (values := source(start + at)) is not None:
                    rows[at, number], present[at, number] = record_of(values, target), True
        spoilt = rows[:, is_gradient, record.NANS] + rows[:, is_gradient, record.INFS]
        part["flags"] |= spoilt.any(axis=1).astype(np.uint8) * chunks.NONFINITE_GRADIENT
        ends = np.cumsum(present.sum(axis=1))
        numbers = np.nonzero(present)[1]
        writer.add_steps(part, rows[present], numbers, [0, *ends[:-1].tolist()], ends.tolist())
        writer.flush()
    writer.close()


def write_run(logdir, *replicas, **options):
    """Add a run to a log folder, from one dict of tensors for each replica."""
    folder = RunFolder(Path(logdir))
    for replica, tensors in enumerate(replicas):
        write_stream(folder, tensors, replica=replica, replicas=len(replicas), **options)
    return probe.load(folder.stream_path(0).parent)


def window(run, start, stop):
    """The steps from index `start` to `stop`, as the live monitor would see them."""

    class Window:
        def __init__(self, stream):
            self._stream, self._records = stream, vars(stream).setdefault("_kept", {})

        def __getattr__(self, name):
            return getattr(self._stream, name)

        def step_table(self):
            return self._stream.step_table()[start:stop]

        def records(self, series):
            if series not in self._records:
                self._records[series] = self._stream.records(series)
            whole, span = self._records[series], slice(start, stop)
            kept = slice(whole.bins[:start].sum(), whole.bins[:stop].sum())
            return Columns(
                whole.present[span],
                whole.fields[:, span],
                whole.first_bin[span],
                whole.bins[span],
                whole.counts[kept],
            )

    return probe.Run([Window(stream) for stream in data_of(run).streams])


def without_taps(run):
    """The run as it would have been recorded without activations=True."""
    streams = [
        dataclasses.replace(s, series={n: v for n, v in s.series.items() if v[0][:5] == "grad/"})
        for s in data_of(run).streams
    ]
    return probe.Run(streams)


def write_long_run(logdir, steps, tensors, overflow_at):
    """A healthy float16 run, but for an inf in one tensor at one step, which the scaler skips."""
    rng = np.random.default_rng(0)
    levels = np.linspace(-10, 10, 400)
    records = [record_of(half(noise(4096, 2**level, seed))) for seed, level in enumerate(levels)]
    records = np.array([*records, record_of([np.inf, *half(noise(4095, 1000))])])
    scale = np.where(np.arange(steps) > overflow_at, 2.0**14, 2.0**15)
    sources = {}
    for number in range(tensors):
        drift = rng.uniform(150, 350) - 100 * np.linspace(0, 1, steps) ** 0.5
        choice = np.clip(drift + rng.normal(size=steps) * 12, 0, len(levels) - 1).astype(np.int16)
        if number == tensors // 2:
            choice[overflow_at] = len(levels)
        sources[f"grad/block_{number // 4}/dense_{number % 4}/kernel"] = (records, choice)
    loss = 0.2 + 3 * np.exp(-np.linspace(0, 5, steps)) + 0.05 * rng.random(steps)
    return write_run(logdir, sources, steps=steps, loss=loss, scale=scale, skips=True)


def verdicts(run):
    found = [(finding.severity, finding.kind) for finding in run.findings()]
    assert all(severity in KINDS[kind].severities for severity, kind in found)
    return found


def assert_never_an_error(run):
    """At every length that the monitor reviews, and in windows all along."""
    count = len(run.steps)
    spans = [(0, stop) for stop in (0, 1, 2, 3, 4, 8, 16, 32, 64, count)]
    starts = range(1, count, max(count // 5, 1))
    spans += [(start, start + length) for start in starts for length in (20, 256)]
    for seen in (run, without_taps(run)):
        for span in spans:
            findings = window(seen, *span).findings()
            assert all(finding.severity != "error" for finding in findings), (span, findings)
