"""One run being recorded: its step numbers, its folder and its writers."""

from __future__ import annotations

import collections
import contextlib
import json
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from probe._capture.assembly import Steps
from probe._core.warn import WarnOnce
from probe._recording.options import Options
from probe._run import Run
from probe._storage import folder
from probe._storage.chunks import NONFINITE_GRADIENT
from probe._storage.run_data import RunData
from probe._storage.stream import Stream
from probe._storage.writer import SeriesKey, StreamWriter, warn_unwritable

_runs_begun: collections.Counter[Path] = collections.Counter()


class Channel:
    """Apart from `about` and `without_gradient`, use it only under the pacer's lock."""

    def __init__(
        self, options: Options, label: str, series: Sequence[SeriesKey], warn: WarnOnce
    ) -> None:
        self.about: dict[str, Any] = {"target": options.target, "label": label}
        self.without_gradient: frozenset[int] = frozenset()
        self.writers: dict[int, StreamWriter] = {}
        self.steps = self.nonfinite_steps = 0
        """How many have been drained, over all replicas."""
        self.folder: Path | None = None
        self._options, self._series, self._warn = options, series, warn
        self._next_step: dict[int, int] = {}

    def open_replica(self, replica: int) -> int:
        """Make sure that the replica has a writer, and give the number of its next step."""
        if replica not in self.writers:
            self._new_writer(replica)
        return self._next_step[replica]

    def _new_writer(self, replica: int) -> None:
        logdir = self._options.logdir
        if logdir is not None and not self.writers:
            try:
                self.folder = folder.new_run(logdir, replica, _shared_job(logdir))
            except OSError as error:
                warn_unwritable(self._warn, logdir, error)
        path = folder.stream_path(self.folder, replica) if self.folder else None
        about = {**self.about, "replica": replica}
        self.writers[replica] = StreamWriter(path, about, self._series, self._warn)
        self._next_step[replica] = self._options.first_step

    def add(self, replica: int, steps: Steps, mine: np.ndarray) -> None:
        """Take the steps that `mine` marks."""
        every, writer = self._options.every, self.writers[replica]
        keep = mine & steps.whole & (steps.table["step"] % every == 0)
        begins, ends = steps.begins[keep].tolist(), steps.ends[keep].tolist()
        writer.describe(self.about)
        writer.declare(self.without_gradient)
        table = steps.table[keep]
        writer.add_steps(table, steps.rows, steps.tags, begins, ends)
        self.steps += len(table)
        self.nonfinite_steps += int(np.count_nonzero(table["flags"] & NONFINITE_GRADIENT))

        start, stop = self._next_step[replica], int(steps.table["step"][mine][-1]) + 1
        self._next_step[replica] = stop
        if dropped := len(range(start + -start % every, stop, every)) - len(begins):
            writer.add_dropped(dropped)
            self._warn(
                "dropped",
                "steps were dropped, because one compiled call ran more of them than the device "
                "buffer holds; run.dropped counts them. Run fewer steps a call, or pass every=N",
            )

    def save_findings(self, findings: Iterable[dict[str, Any]]) -> None:
        next(iter(self.writers.values())).add_findings(findings)
        self.flush()

    def flush(self) -> None:
        for writer in self.writers.values():
            writer.flush()

    def history(self) -> Run:
        self.flush()
        return Run([w.everything() for w in self.writers.values()] or [Stream(dict(self.about))])

    def recent(self) -> RunData:
        """The last few hundred steps that have been flushed."""
        return RunData([w.recent() for w in self.writers.values()] or [Stream(dict(self.about))])


def _shared_job(logdir: Path) -> str | None:
    """A name that every worker of a cluster gives to this run, without their having to talk."""
    with contextlib.suppress(AttributeError):
        cluster = tf.distribute.get_strategy().cluster_resolver.cluster_spec().as_dict()
        if sum(map(len, cluster.values())) > 1:
            _runs_begun[logdir] += 1
            identity = json.dumps([cluster, _runs_begun[logdir]], sort_keys=True)
            return f"{zlib.crc32(identity.encode()):08x}"
    return None
