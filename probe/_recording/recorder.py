"""The runs that a program records, and the rings that their steps write to."""

from __future__ import annotations

import collections
import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping, Set
from typing import Any

from probe._core.warn import WarnOnce
from probe._recording.pipeline import Pipeline
from probe._recording.ring import NO_RUN, Ring
from probe._recording.sites import RunInfo, Sites


class _Thread(threading.local):
    def __init__(self) -> None:
        self.steps = collections.Counter[int]()
        self.is_ignoring = False


class Recorder:
    """A ring for each replica, shared by one or more runs.

    It outlives a pipeline, as the functions that it was traced into do. With none attached, their
    ops do nothing.
    """

    def __init__(self) -> None:
        self.sites, self.warn = Sites(), WarnOnce()
        self.pipeline: Pipeline | None = None
        self.rings: dict[int, Any] = {}
        self.keeps_order = False
        """Whether tensors must be read row by row, as a block format needs."""
        self.tap_run = NO_RUN
        """The run that taps belong to, where that is known before their step ends."""
        self.steps_launched = collections.Counter[int]()
        """Of each run, on its first replica. A step in a traced loop counts once for each call,
        and under JAX's jit, whose calls are not seen, once in all."""
        self._begun: set[tuple[int, int]] = set()
        self._lock, self._here = threading.RLock(), _Thread()

    @property
    def open_pipeline(self) -> Pipeline | None:
        return self.pipeline if self.pipeline and self.pipeline.is_open else None

    @property
    def is_ignoring(self) -> bool:
        return self._here.is_ignoring

    def attach(self, pipeline: Pipeline) -> None:
        self.pipeline = pipeline
        for replica, ring in self.rings.items():
            pipeline.add_ring(replica, ring)

    def ring(self, replica: int, new_ring: Callable[[], Ring]) -> Any:
        with self._lock:
            if replica not in self.rings:
                ring = new_ring()
                if pipeline := self.open_pipeline:
                    pipeline.add_ring(replica, ring)
                self.rings[replica] = ring
        return self.rings[replica]

    def new_run(self, name: str) -> int:
        taken = [run.about["label"] for run in self.sites.runs]
        label = f"{name}#{len(taken) + 1}" if name in taken else name
        return self.sites.new_run(RunInfo({"label": label}))

    def describe(self, run: int, **about: Any) -> None:
        info = self.sites.runs[run]
        if about.items() - info.about.items():
            info.about = info.about | about

    def note_no_gradient(self, run: int, name: str) -> None:
        info = self.sites.runs[run]
        if (number := self.sites.number((name, None))) not in info.without_gradient:
            info.without_gradient |= {number}

    def begin(self, run: int, replica: int, replicas: int, cluster: str | None) -> None:
        """Before the run's first step on this replica. `cluster` is as `RunInfo` has it."""
        self.describe(run, replicas=replicas)
        if (run, replica) not in self._begun:
            self._begun.add((run, replica))
            self.sites.runs[run].cluster = cluster
            if pipeline := self.open_pipeline:
                pipeline.begin(run, replica)

    @contextlib.contextmanager
    def ignoring(self, runs: Set[int]) -> Iterator[None]:
        """For running a traced step of these runs again: it is neither kept nor counted."""
        assert self.pipeline is not None
        self.pipeline.ignore(runs)
        self._here.is_ignoring = True
        try:
            yield
        finally:
            self._here.is_ignoring = False
            self.pipeline.stop_ignoring(runs)

    def count_afresh(self) -> collections.Counter[int]:
        """Gives a count of the steps that this thread launches from now on, for each run."""
        self._here.steps = collections.Counter()
        return self._here.steps

    def count(self, steps: Mapping[int, int]) -> None:
        self.steps_launched.update(steps)
        self._here.steps.update(steps)
