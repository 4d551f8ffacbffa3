"""Taking rows from the rings to their runs, and deciding when."""

from __future__ import annotations

import atexit
import itertools
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Set
from typing import Any, Protocol, TypeVar

from probe._analysis.findings import find
from probe._core import formats
from probe._core.warn import WarnOnce
from probe._findings.errors import NumericsError
from probe._findings.finding import Finding, Findings
from probe._recording import jobs
from probe._recording.assembly import Assembler
from probe._recording.live_run import LiveRun
from probe._recording.options import Options
from probe._recording.ring import Ring, Rows
from probe._recording.sites import Sites
from probe._recording.worker import Worker
from probe._storage.failure import SavedStep

T = TypeVar("T")

_BATCH_ROWS = 4096  # enough to share the fixed cost of a drain, and a quarter of the smallest ring
_LONGEST_WAIT, _BETWEEN_LAST_DRAINS = 1.0, 0.05
# A signal handler's close() may have interrupted code that the thread then waits for, such as a
# logger. It gives up after this long, and the thread finishes once the handler has returned.
_CLOSE_PATIENCE, _EXIT_PATIENCE = 10.0, 120.0
_NO_WAY_BACK = (
    "The weights from before the harm were not kept. To keep them, on TensorFlow, pass "
    "explain=True to the Callback, --explain to probe run, or your step to Probe.watch."
)

unfinished: set[Pipeline] = set()


@atexit.register
def close_all() -> None:
    for pipeline in list(unfinished):
        pipeline.close(_EXIT_PATIENCE)


def close_abandoned() -> None:
    """Those of fits that have just died, whose threads may have yet to notice."""
    for pipeline in list(unfinished):
        if not pipeline.is_inherited and not pipeline.is_wanted():
            pipeline.close()


class Follower(Protocol):
    """Something that the drain thread keeps up to date with the runs."""

    def update(self, runs: dict[int, LiveRun], is_last: bool) -> None: ...


class Pipeline:
    """Its public methods are for the training threads. The private ones run on the drain thread."""

    def __init__(
        self,
        options: Options,
        sites: Sites,
        warn: WarnOnce,
        follower: Follower | None = None,
        compute_dtype: Callable[[], str | None] = lambda: None,
    ) -> None:
        """`compute_dtype` gives the model's, for a run whose steps have yet to say."""
        self._compute_dtype = compute_dtype
        self.options = options
        self.raises = options.stop_on_error
        self.runs: dict[int, LiveRun] = {}
        self._sites, self._warn, self._follower = sites, warn, follower
        self._rings: dict[int, tuple[Ring, Assembler]] = {}
        self._ignored: set[int] = set()
        self._worker: Worker | None = None
        self._clock, self._is_driven = time.monotonic, False
        self._served_at = self._clock()
        self._launches, self._next_review = 0, 1
        self._target, self._first_step = options.target, options.first_step or 0
        self._latest_run: int | None = None
        self.is_wanted: Callable[[], bool] = lambda: True
        self._earlier_exception = jobs.uncaught()
        self._has_died = False
        for other in list(unfinished) if options.logdir else ():
            if other.is_open and other.options.logdir == options.logdir:
                other.catch_up(lambda: None)  # its steps so far are of the job before
        jobs.begin(options.logdir)

    @property
    def is_open(self) -> bool:
        return self._worker is not None and self._worker.is_running

    @property
    def is_inherited(self) -> bool:
        return self._worker is not None and self._worker.is_inherited

    @property
    def target(self) -> str:
        """Unless one was given, it is the model's 16-bit format when the first ring opens."""
        if self._target:
            return self._target
        known = (run.about.get("compute_dtype") for run in self._sites.runs)
        dtype = next(filter(None, known), None) or self._compute_dtype()
        dtypes = [dtype] if dtype else [recorded for _, recorded in self._sites.series]
        return "bfloat16" if "bfloat16" in dtypes else "float16"

    def open(self, is_wanted: Callable[[], bool] = lambda: True) -> None:
        """It closes by itself once `is_wanted` gives False. It may be opened again."""
        self.close(_EXIT_PATIENCE)
        self._has_died, self.is_wanted = False, is_wanted
        unfinished.add(self)
        self._worker = Worker(lambda: self._tick() and is_wanted(), self._finish)

    def add_ring(self, replica: int, ring: Ring) -> None:
        target = self._target = self.target

        def add() -> None:
            for known in self.runs.values():
                known.about["target"] = target
            for number in range(len(self._sites.runs)):
                run = self.runs.get(number)
                ring.set_step(number, run.next_step(replica) if run else self._first_step)
            ring.open(formats.limits(target, self.options.scale), self.options.every)
            self._rings = {**self._rings, replica: (ring, Assembler(self._sites))}

        self._call(add)

    def begin(self, number: int, replica: int | None = None) -> None:
        """Make a run known, and give it its log on this replica."""

        def begin() -> None:
            if number not in self.runs:
                for ring, _ in self._rings.values():
                    ring.set_step(number, self._first_step)
            run = self._run(number)
            if replica is not None:
                run.writer(replica)

        self._call(begin)

    def start(self, number: int, steps_so_far: int, settings: Mapping[str, Any]) -> None:
        """Say what a run's optimizer holds before its first step. Afterwards it changes nothing."""

        def start() -> None:
            run = self._run(number)
            if run.has_stepped:
                return
            if self.options.first_step is None:
                # One update is how an optimizer is made to build its state.
                run.first_step = steps_so_far if steps_so_far > 1 else 0
            run.about["optimizer"] = dict(settings)
            for ring, _ in self._rings.values():
                ring.set_step(number, run.first_step)

        self.catch_up(start)

    def note_settings(self, number: int, **settings: float) -> None:
        def note() -> None:
            if (run := self.runs.get(number)) and (known := run.about.get("optimizer")):
                run.describe(optimizer=known | settings)

        self._call(note)

    def describe(self, number: int, **about: Any) -> None:
        self._call(lambda: self._run(number).describe(**about))

    def note_death(self, error: BaseException | None, *, is_in_step: bool = False) -> None:
        """Training has ended in this exception, or in one that could not be seen."""

        def note() -> None:
            number = next(iter(self.runs), None) if self._latest_run is None else self._latest_run
            if number is not None and not self._has_died:
                self._has_died, run = True, self.runs[number]
                run.save_findings(jobs.death(error, run.furthest_step, is_in_step=is_in_step))

        with self._warn.on_failure("note an exception"):
            self.catch_up(note)

    def before_launch(self) -> None:
        """Call before each step. It waits only if the thread is half a ring behind."""
        if self.raises and self.errors():
            self.raises = False  # once, so that a caller who catches it can go on
            raise self.stop_error()
        self._launches += 1
        for ring, _ in self._rings.values():
            if ring.unread() > ring.capacity // 2:
                self._call(self._drain)

    def errors(self) -> Findings:
        """Those seen so far. It waits for a review after 1, 2, 4, ... launches, so that a fast run
        cannot end first."""
        if self._launches >= self._next_review:
            self._next_review = 2 * self._launches or 1
            self.review()
        return Findings(error for run in self.runs.values() for error in run.errors.values())

    def stop_error(self) -> NumericsError:
        """Says what went wrong, and how to get the last good weights."""
        runs = [run for run in self.runs.values() if run.errors]
        found = Findings(f for run in runs for f in find(self.catch_up(run.recent), is_final=False))
        errors = Findings(f for f in found if f.severity == "error") or self.errors()
        return NumericsError(errors, next(filter(None, (r.way_back() for r in runs)), _NO_WAY_BACK))

    def review(self) -> None:
        self.catch_up(lambda: self._review(everything=True))

    def review_soon(self, first: Callable[[], T], deliver: Callable[[T], object]) -> None:
        """Without waiting. What `first` gives is delivered once the steps so far are reviewed."""

        def review() -> None:
            with self._warn.on_failure("look for errors"):
                result = first()
                self._drain()
                self._review(everything=True)
                deliver(result)

        if self._worker:
            self._worker.post(review)

    def catch_up(self, action: Callable[[], T]) -> T:
        """Run `action` on the drain thread, once the steps so far have reached their runs."""
        if self.is_open:
            for ring, _ in self._rings.values():
                ring.wait()

        def drain_and_act() -> T:
            self._drain(is_settled=True)
            return action()

        return self._call(drain_and_act)

    def latest_figures(self, number: int) -> dict[str, float]:
        """Of the steps that the device has finished. It does not wait for the others."""

        def latest() -> dict[str, float]:
            self._drain()
            return self._run(number).figures.latest()

        return self._call(latest)

    def take_epoch_figures(self, number: int) -> dict[str, float]:
        return self.catch_up(lambda: self._run(number).figures.take_epoch())

    def save_findings(self, number: int, findings: list[Finding]) -> None:
        self._call(lambda: self._run(number).save_findings(findings))

    def save_failure(self, number: int, step: SavedStep) -> None:
        self._call(lambda: self._run(number).save_failure(step))

    def ignore(self, numbers: Set[int]) -> None:
        self.catch_up(lambda: self._ignored.update(numbers))

    def stop_ignoring(self, numbers: Set[int]) -> None:
        """These runs go on from where they were when they were ignored."""

        def go_on() -> None:
            self._ignored -= numbers
            for (replica, (ring, _)), number in itertools.product(self._rings.items(), numbers):
                ring.set_step(number, self._run(number).next_step(replica))

        self.catch_up(go_on)

    def level(self, number: int) -> None:
        """For a run that moves to other devices, whose rings have not counted its steps."""

        def level() -> None:
            step = self._run(number).level(self._rings)
            for ring, _ in self._rings.values():
                ring.set_step(number, step)

        self.catch_up(level)

    def discard_unfinished_step(self, thread: int) -> None:
        def discard() -> None:
            for _, assembler in self._rings.values():
                assembler.discard(thread)

        self.catch_up(discard)

    def end_run_soon(self, number: int) -> None:
        def end() -> None:
            self._drain(is_settled=True)
            with self._warn.on_failure("write the last records"):
                if number in self.runs:
                    self.runs[number].close()

        if self._worker:
            self._worker.post(end)

    def drive(self, clock: Callable[[], float]) -> Callable[[], None]:
        """For timing: the thread stops working by itself. Gives the call that makes it work."""
        self._clock, self._is_driven = clock, True
        return lambda: self._call(self._serve)

    def is_due(self) -> bool:
        if self._clock() - self._served_at >= _LONGEST_WAIT:
            return True
        return any(ring.unread() >= _BATCH_ROWS for ring, _ in self._rings.values())

    def close_soon(self) -> None:
        """For finalizers, which may run on any thread and must not wait."""
        if self._worker:
            self._worker.stop_soon()

    def close(self, patience: float = _CLOSE_PATIENCE) -> None:
        if self.is_open:
            with self._warn.on_failure("wait for the last steps"):
                for ring, _ in self._rings.values():
                    if ring.waits_by_thread:  # the drain thread's own wait would miss them
                        ring.wait()
        if self._worker:
            self._worker.stop(patience)

    def _call(self, action: Callable[[], T]) -> T:
        return self._worker.call(action) if self._worker else action()

    def _run(self, number: int) -> LiveRun:
        if number not in self.runs:
            run = LiveRun(self.options, self._sites, number, self._warn)
            run.about |= {"scale": self.options.scale} if self.options.scale else {}
            run.about |= {"target": self.target, "job": jobs.current(self.options.logdir)}
            self.runs = {**self.runs, number: run}
        return self.runs[number]

    def _tick(self) -> bool:
        with self._warn.on_failure("collect records"):
            if not self._is_driven and self.is_due():
                self._serve()
        return True

    def _serve(self) -> None:
        self._served_at = self._clock()
        self._drain()
        with self._warn.on_failure("write records"):
            for run in self.runs.values():
                run.flush_if_due()
        self._review(everything=False)
        self._follow(is_last=False)

    def _drain(self, *, is_settled: bool = False) -> None:
        for replica, (ring, assembler) in {} if self.is_inherited else self._rings.items():
            with self._warn.on_failure("collect records"):
                for taken, is_last in _pieces(ring):
                    if taken.complaint:
                        self._warn(
                            "ring", f"could not record a step; training goes on: {taken.complaint}"
                        )
                    for steps in assembler.feed(taken, is_settled=is_settled and is_last):
                        for number in sorted(set(steps.runs.tolist()) - self._ignored):
                            self._run(number).add(replica, steps, steps.runs == number)
                            self._latest_run = number

    def _review(self, *, everything: bool) -> None:
        with self._warn.on_failure("look for errors"):
            for run in self.runs.values():
                if everything or run.is_review_due(self._clock()):
                    run.review(self._clock())

    def _follow(self, *, is_last: bool) -> None:
        if self._follower:
            with self._warn.on_failure("write to TensorBoard"):
                self._follower.update(self.runs, is_last)

    def _await_last_steps(self) -> None:
        """Drains meanwhile, because a long call may be waiting for just that."""

        def wait() -> None:
            with self._warn.on_failure("wait for the last steps"):
                for ring, _ in self._rings.values():
                    ring.wait()

        waiter = threading.Thread(target=wait, name="probe-wait", daemon=True)
        try:
            waiter.start()
        except RuntimeError:  # Python 3.12 starts no thread while it exits
            return wait()
        while waiter.is_alive():
            self._drain()
            waiter.join(_BETWEEN_LAST_DRAINS)

    def _finish(self) -> None:
        self._await_last_steps()
        self._drain(is_settled=True)
        rings, self._rings = self._rings, {}
        with self._warn.on_failure("give back the buffer"):
            for ring, _ in rings.values():
                ring.close()
        self._review(everything=True)
        if (error := jobs.uncaught()) is not self._earlier_exception and error is not None:
            self.note_death(error)
        self._follow(is_last=True)
        with self._warn.on_failure("write the last records"):
            for run in self.runs.values():
                run.close()
        unfinished.discard(self)


def _pieces(ring: Ring) -> Iterator[tuple[Rows, bool]]:
    """What the ring holds now, and whether each piece is the last."""
    left, is_last = ring.unread(), False
    while not is_last:
        taken = ring.take()
        left -= len(taken.tags)
        is_last = left <= 0 or not (len(taken.tags) or taken.lost_before)
        yield taken, is_last
