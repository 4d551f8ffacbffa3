"""One run while it is recorded: its step numbers, its writers and the errors seen so far."""

from __future__ import annotations

import collections
import json
import os
import time
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from probe._analysis.findings import find
from probe._analysis.first_cause import SETTINGS
from probe._core.warn import WarnOnce, logger
from probe._findings.finding import Finding, to_fields
from probe._findings.parts import Harm
from probe._recording import jobs
from probe._recording.assembly import Steps
from probe._recording.figures import Figures
from probe._recording.options import Options
from probe._recording.sites import Sites
from probe._storage import failure
from probe._storage.chunks import HAS_LOSS, NONFINITE_GRADIENT, RESTATES
from probe._storage.folder import RunFolder
from probe._storage.run_data import RunData
from probe._storage.stream import Stream
from probe._storage.writer import StreamWriter

# A review waits for this many times as long as the last one took.
_CALM_PAUSE, _ALARMED_PAUSE = 1000, 20
_SHORTEST_PAUSE = 0.5
_NONFINITE_LOSSES_KEPT = 3

_runs_begun: collections.Counter[Path] = collections.Counter()


class Suspect(NamedTuple):
    """A step that deserves a replay. It `did_harm` if that is known without one."""

    step: int
    did_harm: bool


def _harmful_step(finding: Finding) -> int:
    """A loss shows what the update before it did."""
    step, began = finding.step or 0, finding.symptom and finding.symptom.earliest
    return max(step - 1, began or 0) if finding.kind == "divergence" else step


class LiveRun:
    """Only the drain thread calls it. Others may read its public fields."""

    def __init__(self, options: Options, sites: Sites, number: int, warn: WarnOnce) -> None:
        self.first_step = options.first_step or 0
        self.about: dict[str, Any] = {}
        """What its log says of it, besides what the steps know."""
        self.errors: dict[str, Finding] = {}
        """One of each kind."""
        self.steps = 0
        """How many have been drained, over all replicas."""
        self.suspects: frozenset[Suspect] = frozenset()
        self.about_settings: dict[str, Finding] = {}
        """By kind, the latest findings that another setting of the optimizer's may mend."""
        self.failure: bytes | Path | None = None
        """The file of the step that did harm; its contents, if there is nowhere to put it."""
        self.figures = Figures()
        self._options, self._warn = options, warn
        self._info, self._series = sites.runs[number], sites.series
        self._writers: dict[int, StreamWriter] = {}
        self._folder: RunFolder | None = None
        self._next_step: dict[int, int] = {}
        self._reviewed_steps = 0
        self._warned_of: set[str] = set()
        self._foretold: set[str] = set()
        self._is_alarmed = self._was_loss_nonfinite = False
        self.failed_step = 0
        self._reviewed_at: float | None = None
        self._review_seconds = 0.002

    def next_step(self, replica: int) -> int:
        return self._next_step.get(replica, self.first_step)

    @property
    def has_stepped(self) -> bool:
        return bool(self._next_step)

    @property
    def furthest_step(self) -> int:
        """The next, on the replica that is furthest on."""
        return max(self._next_step.values(), default=self.first_step)

    def level(self, replicas: Iterable[int]) -> int:
        """Bring these replicas up to the step that the furthest has reached, and give that."""
        step = self.furthest_step
        self._next_step.update(dict.fromkeys(replicas, step))
        return step

    def writer(self, replica: int) -> StreamWriter:
        if replica not in self._writers:
            logdir = self._options.logdir
            if logdir is not None and not self._writers:
                self._folder = RunFolder(logdir, self._cluster_name(logdir))
            self.figures.expect(replica)
            self.figures.sees_every_shard = not (
                self._info.cluster and self._info.about.get("replicas_are_shards")
            )
            about = {**self._about(), "replica": replica}
            self._writers[replica] = StreamWriter(self._folder, about, self._series, self._warn)
        return self._writers[replica]

    def describe(self, **about: Any) -> None:
        self._reviewed_steps -= "optimizer" in about  # the rules read it
        self.about = self.about | about
        for writer in self._writers.values():
            writer.describe(self._about())

    def _about(self) -> dict[str, object]:
        return {**self._info.about, **self.about, "first_step": self.first_step}

    def _cluster_name(self, logdir: Path) -> str | None:
        """A name that every worker of a cluster gives to this run, without their having to talk."""
        if self._info.cluster is None:
            return None
        _runs_begun[logdir] += 1
        return f"{zlib.crc32(json.dumps([self._info.cluster, _runs_begun[logdir]]).encode()):08x}"

    def add(self, replica: int, steps: Steps, mine: np.ndarray) -> None:
        """Take the steps that `mine` marks."""
        every, writer = self._options.every, self.writer(replica)
        start, numbers = self.next_step(replica), steps.table["step"]
        is_new = steps.table["flags"] & RESTATES == 0
        keep = mine & steps.whole & (numbers % every == 0) & (is_new | (numbers == start - 1))
        begins, ends = steps.begins[keep].tolist(), steps.ends[keep].tolist()
        self.about["job"] = jobs.current(self._options.logdir)
        writer.describe(self._about())
        writer.declare(self._info.without_gradient)
        writer.add_steps(steps.table[keep], steps.rows, steps.series, begins, ends)
        if not (mine := mine & is_new).any():
            return
        table = steps.table[keep & is_new]
        self.steps += len(table)
        self.figures.add(replica, table, steps.norms[keep & is_new])
        self._is_alarmed |= bool((table["flags"] & NONFINITE_GRADIENT).any())
        self._note_nonfinite_losses(table)

        stop = self._next_step[replica] = int(numbers[mine][-1]) + 1
        if dropped := len(range(start + -start % every, stop, every)) - len(table):
            writer.add_dropped(dropped)
            self._warn(
                "dropped",
                "steps were dropped, because they came faster than they could be written; "
                "run.dropped counts them. Run fewer steps a call, or pass every=N",
            )

    def _note_nonfinite_losses(self, table: np.ndarray) -> None:
        """Where each stretch of them begins. One may do harm even if the scaler skips it."""
        is_nonfinite = (table["flags"] & HAS_LOSS != 0) & ~np.isfinite(table["loss"])
        was_nonfinite = np.append(self._was_loss_nonfinite, is_nonfinite)
        self._was_loss_nonfinite = was_nonfinite[-1]
        room = max(_NONFINITE_LOSSES_KEPT - len(self.suspects), 0)
        onsets = table["step"][is_nonfinite & ~was_nonfinite[:-1]][:room]
        self.suspects |= {Suspect(step, did_harm=False) for step in onsets.tolist()}

    def save_findings(self, findings: Sequence[Finding]) -> None:
        self._first_writer().add_findings(map(to_fields, findings))
        self.flush()
        self._announce(findings, again=True)

    def save_failure(self, saved: failure.SavedStep) -> None:
        self._first_writer()
        self.failure, self.failed_step = None, saved.step
        if self._folder:
            with self._warn.on_failure("save the failing step"):
                self.failure = failure.write(self._folder.stream_path(0).parent, saved)
        self.failure = self.failure or failure.encode(saved)

    def way_back(self) -> str:
        """How to get the last good weights, if they were kept."""
        if self.failure is None:
            return ""
        is_on_disk = isinstance(self.failure, Path)
        run = f"probe.load({os.path.dirname(self.failure)!r})" if is_on_disk else "history()"
        return (
            f"For the weights from just before step {self.failed_step:,}, call "
            f"{run}.failure.restore(model, optimizer)."
        )

    def _first_writer(self) -> StreamWriter:
        return self.writer(next(iter(self._writers), 0))

    def flush(self) -> None:
        for writer in self._writers.values():
            writer.flush()

    def flush_if_due(self) -> None:
        if any(writer.is_due() for writer in self._writers.values()):
            self.flush()

    def close(self) -> None:
        """Mark the log as finished. More steps may still be added."""
        self._first_writer()
        for writer in self._writers.values():
            writer.describe(self._about())
            writer.close()

    def everything(self) -> list[Stream]:
        self.flush()
        return [w.everything() for w in self._writers.values()] or [Stream(self._about())]

    def recent(self) -> RunData:
        """The last few hundred steps."""
        self.flush()
        return RunData([w.recent() for w in self._writers.values()] or [Stream(self._about())])

    def is_review_due(self, now: float) -> bool:
        if self._reviewed_at is None:
            self._reviewed_at = now
        pause = self._review_seconds * (_ALARMED_PAUSE if self._is_alarmed else _CALM_PAUSE)
        return now - self._reviewed_at >= max(pause, _SHORTEST_PAUSE)

    def review(self, now: float) -> None:
        """Look over the latest steps, and log each kind of error once."""
        if self.steps == self._reviewed_steps:
            return
        self._reviewed_steps, self._is_alarmed = self.steps, False
        recent, started = self.recent(), time.thread_time()
        found = find(recent, is_final=False)
        new = self._announce(found)
        self.about_settings = {f.kind: f for f in found if f.kind in SETTINGS}
        self.suspects |= {Suspect(_harmful_step(e), True) for e in new if e.step is not None}
        for warning in (f for f in found if f.severity == "warning" and f.step is not None):
            if warning.kind not in (*self._warned_of, *self.about_settings, "crashed"):
                self._warned_of.add(warning.kind)
                self.suspects |= {Suspect(warning.step or 0, did_harm=False)}
        self._reviewed_at, self._review_seconds = now, time.thread_time() - started

    def _announce(self, findings: Iterable[Finding], *, again: bool = False) -> list[Finding]:
        """Log the errors of kinds that are new, or `again` of any kind. Gives those.

        A warning of what is yet to come is logged too, since it is no use afterwards.
        """
        label, logged = self._info.about.get("label"), []
        prefix = f"probe ({label})" if label else "probe"
        for finding in findings:
            if finding.kind == "crashed":
                continue  # the traceback says so
            is_forecast = finding.symptom and finding.symptom.harm is Harm.GROWTH
            if finding.severity == "warning" and is_forecast and finding.kind not in self._foretold:
                self._foretold.add(finding.kind)
                logger.warning("%s:\n%s", prefix, finding)
            if finding.severity == "error" and (again or finding.kind not in self.errors):
                self.errors = {**self.errors, finding.kind: finding}
                logger.error("%s:\n%s", prefix, finding)
                logged.append(finding)
        return logged
