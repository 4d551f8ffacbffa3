"""Choosing which of one step's calls to replay, replaying it, and saving what that shows."""

from __future__ import annotations

import bisect
import collections
import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from probe._analysis.failure import bad_losses
from probe._attach.catching import trials
from probe._attach.catching.headroom import HeadroomWatch
from probe._attach.catching.journal import Entry
from probe._attach.catching.rewind import is_ruined, rewound
from probe._attach.catching.steps import Step
from probe._attach.session import Session
from probe._findings.finding import Finding, diagnosis
from probe._findings.parts import Cause, Harm
from probe._recording.live_run import LiveRun, Suspect
from probe._storage.failure import SavedStep
from probe._storage.run_data import RunData
from probe._tf import owners
from probe._tf.batch_data import as_data
from probe._tf.instrument import diverted
from probe._tf.private import accesses
from probe._tf.private.forks import ForkError
from probe._tf.private.functions import PYTHON_CALLS
from probe._tf.replay.explaining import explain_recorded

_MOST_SUSPECTS = 8  # of a run: a replay takes seconds, and a fault that recurs tells nothing new
_REVIEW_ENTRIES, _REVIEW_BYTES = 256, 256 << 20
_MARGIN = 64  # a rule may need this many steps after a harm began, to be sure of it
_COPIES_IN_A_REPLAY = 10
_TOO_LARGE = "The step was saved, but there is too little free memory to replay it."
_UNSEEN = "The step was traced before it was watched, and could not be traced apart again: {}."


@dataclass
class Replays:
    """What has been looked into in one run."""

    suspects: set[Suspect] = field(default_factory=set)
    steps: set[int] = field(default_factory=set)
    tried: set[str] = field(default_factory=set)
    """The kinds of finding for which another setting of the optimizer's has been tried."""
    is_settled: bool = False
    """An inf or a NaN has been explained, and all that follows is its aftermath."""

    def open_suspects(self, run: LiveRun) -> list[Suspect]:
        if self.is_settled or len(self.suspects) >= _MOST_SUSPECTS:
            return []
        return sorted(run.suspects - self.suspects, key=lambda s: (s.step, not s.did_harm))


class Investigation:
    def __init__(self, session: Session, step: Step, replays: dict[int, Replays]) -> None:
        self.step, self.runs = step, set[int]()
        self._instrument, self._pipeline = session.instrument, session.pipeline
        self._journal, self._replays = step.journal, replays
        live = self._pipeline.catch_up(lambda: self._pipeline.runs)
        self._first_steps = {n: run.next_step(0) for n, run in live.items() if run.has_stepped}
        self._headroom = HeadroomWatch(self._instrument.warn)
        self._raised: list[Entry] = []  # those of the latest call, if it raised
        self._models: list[Any] | None = None
        self._passed_over: set[Suspect] = set()
        self._unreviewed_entries = self._unreviewed_bytes = 0
        self._is_reviewing = False
        self._reviewed: list[tuple[Entry, bool]] = []  # a snapshot, and whether it is ruined

    @property
    def is_settled(self) -> bool:
        return bool(self.runs) and all(self._replays[run].is_settled for run in self.runs)

    def _count(self, launched: collections.Counter[int]) -> None:
        self.step.note_steps(launched)
        # A Probe's one run may be recorded after the call, from what it returned.
        follows = self._instrument.follows_optimizers
        self.runs.update(launched if follows else self._instrument.recorder.steps_launched)

    def note_exception(self, entries: list[Entry], launched: collections.Counter[int]) -> None:
        """It is looked into if no other call follows, since the caller may have expected it."""
        self._raised = entries
        self.runs.update(launched)

    def after_call(self, entries: list[Entry], launched: collections.Counter[int]) -> None:
        """Waits for the device only in order to replay, or to measure."""
        self._raised = []
        self._count(launched)
        if not self._journal.entries:
            return
        if any(not self._replays[run].steps for run in self.runs):
            self.look(also=self._journal.entries[0])
        elif any(self._open_suspects(run) or self._untried(run) for run in self.runs):
            self.look()
        if self.runs and self._headroom.is_due(len(entries)):
            self._measure_headroom(entries[-1])
        if self._reviewed:
            (snapshot, is_ruined), self._is_reviewing = self._reviewed.pop(), False
            if is_ruined or any(self._open_suspects(run) for run in self.runs):
                self.look()
            self._journal.forget_before(snapshot, _MARGIN, _REVIEW_BYTES)
        self._unreviewed_entries += len(entries)
        self._unreviewed_bytes += sum(entry.size for entry in entries)
        if self._unreviewed_entries >= _REVIEW_ENTRIES or self._unreviewed_bytes >= _REVIEW_BYTES:
            self._review_soon()
        self._journal.shrink()

    def finish(self) -> None:
        """Look into what showed too late, and at the last step if the run has doubled."""
        if self._journal.entries and self._raised:
            self.look()
            self._explain_exception()
        elif self._journal.entries and self.runs:
            checked = min(max(self._replays[run].steps, default=-1) for run in self.runs)
            since = 2 * checked + 1 - min(self._pipeline.runs[r].first_step for r in self.runs)
            self.look(also=self._journal.entries[-1], since=since)
        self._journal.clear()

    def look(self, also: Entry | None = None, since: int = 0) -> None:
        """Replay the steps that are under suspicion. If none failed, `also`, unless it is early."""
        self._pipeline.review()
        for run in sorted(self.runs if self._journal.entries else ()):
            numbers = self._numbers(run)
            for index, suspect in self._suspects(run, numbers):
                self._replay(run, numbers, index, suspect)
            for finding in self._untried(run):
                self._try_setting(run, numbers, finding)
            if also is not None and not self._pipeline.runs[run].failure:
                index = self._journal.entries.index(also)
                if numbers[index].start >= since:
                    self._replay(run, numbers, index, Suspect(numbers[index].start, False))
        if self.is_settled:
            self._journal.clear()

    def _explain_exception(self) -> None:
        entries = self._journal.entries
        for run in sorted(self.runs or self._pipeline.runs)[:1]:
            if self._raised[-1] in entries and not self._replays[run].is_settled:
                numbers, step = self._numbers(run), self._pipeline.runs[run].next_step(0)
                indices = [entries.index(entry) for entry in self._raised]
                index = next((i for i in indices if numbers[i].stop > step), indices[-1])
                self._replay(run, numbers, index, Suspect(numbers[index].start, did_harm=True))

    def _measure_headroom(self, entry: Entry) -> None:
        run = min(self.runs)
        step = self._pipeline.catch_up(lambda: self._pipeline.runs[run].next_step(0))
        found = self._headroom.measure(step, self.step.named(entry))
        for each in self.runs if self._headroom.has_measured else ():
            self._pipeline.describe(each, ops_are_measured=True)
        if found:
            self._pipeline.save_findings(run, [found])

    def _untried(self, run: int) -> list[Finding]:
        live = self._pipeline.runs.get(run)
        known = live.about_settings if live else {}
        return [finding for kind, finding in known.items() if kind not in self._replays[run].tried]

    def _try_setting(self, run: int, numbers: list[range], finding: Finding) -> None:
        self._replays[run].tried.add(finding.kind)
        began = finding.symptom.earliest if finding.symptom else None
        is_lost = began is None or (began < numbers[0].start and trials.needs_its_start(finding))
        if is_lost or not _fits_in_memory(self._journal.state_bytes):
            return
        live, optimizer = self._pipeline.runs[run], self._instrument.optimizer_of(run)
        history = self._pipeline.catch_up(live.recent)
        with self._rewound(_index_of(began or 0, numbers)) as at, contextlib.suppress(ForkError):
            entries = list(self._journal.entries)[at : at + trials.STEPS]
            batches, trace = list(map(self.step.named, entries)), self.step.trace(entries[0])
            steps = [span.start for span in numbers[at : at + trials.STEPS]]
            if tried := trials.try_setting(finding, trace, optimizer, batches, steps, history):
                self._pipeline.save_findings(run, [tried])

    def _rewound(self, index: int) -> contextlib.AbstractContextManager[int]:
        def rerun_unrecorded(entry: Entry) -> None:
            # Should the step be traced meanwhile, it must get its ops.
            with self._instrument.recorder.ignoring(self.runs), diverted(lambda asked, _: asked):
                self.step.rerun(entry)

        return rewound(self._journal, index, rerun_unrecorded, self._guarded())

    def _review_soon(self) -> None:
        entries = list(self._journal.entries)
        if self._is_reviewing or not entries:
            return
        snapshot = entries[self._journal.snapshot_before(len(entries) - 1)]
        guarded = self._guarded()
        self._is_reviewing, self._unreviewed_entries, self._unreviewed_bytes = True, 0, 0

        def check() -> tuple[Entry, bool]:
            was_sound = not is_ruined(entries[0].values, guarded)
            verdict = was_sound and is_ruined(snapshot.values, guarded)
            for entry in entries:
                entry.move_to_host()
            return snapshot, verdict

        self._pipeline.review_soon(check, self._reviewed.append)

    def _owners(self, run: int) -> tuple[list[Any], Any]:
        if self._models is None:
            known = self._instrument.model if self.step.model is None else self.step.model
            self._models = owners.models_with(self._journal.handles) if known is None else [known]
        return self._models, self._instrument.optimizer_of(run)

    def _guarded(self) -> set[int]:
        """The variables in which an inf or a NaN is harm. In a metric it is not."""
        return {key for run in self.runs for key in owners.handle_ids(*self._owners(run))}

    def _numbers(self, run: int) -> list[range]:
        """The numbers of each entry's steps."""
        first = self._first_steps.get(run, self._pipeline.runs[run].first_step)
        each = (self._pipeline.runs[run].next_step(0) - first) / max(self.step.steps(run), 1)
        if self._raised:  # some of the steps that were counted were never made
            each = max(round(each), 1)
        spans = (entry.steps(run) for entry in self._journal.entries)
        return [range(first + round(s.start * each), first + round(s.stop * each)) for s in spans]

    def _open_suspects(self, run: int) -> list[Suspect]:
        live = self._pipeline.runs.get(run)
        suspects = self._replays[run].open_suspects(live) if live else []
        return [suspect for suspect in suspects if suspect not in self._passed_over]

    def _suspects(self, run: int, numbers: list[range]) -> Iterator[tuple[int, Suspect]]:
        replays, journal = self._replays[run], self._journal
        while suspects := self._open_suspects(run):
            suspect = suspects[0]
            index = _index_of(self._kept_instead(run, suspect.step, numbers[0].start), numbers)
            if numbers[index] and suspect.step >= numbers[index].stop:
                self._passed_over.add(suspect)  # another function made that step
                continue
            replays.suspects.add(suspect)
            yield index, suspect
        guarded = self._guarded()
        was_sound = not replays.is_settled and not is_ruined(journal.entries[0].values, guarded)
        if was_sound and is_ruined(accesses.read_all(journal.handles), guarded):
            yield len(numbers) - 1, Suspect(numbers[-1].start, did_harm=True)
            replays.is_settled = True

    def _kept_instead(self, run: int, step: int, oldest: int) -> int:
        """In place of a step that is no longer kept, the first since that failed as it did."""
        if step >= oldest:
            return step
        history = RunData(self._pipeline.catch_up(self._pipeline.runs[run].everything))
        is_spoilt = history.nonfinite_gradient | bad_losses(history)
        failed = history.steps[is_spoilt & (history.steps >= oldest)]
        return int(failed[0]) if len(failed) and step in history.steps[is_spoilt] else oldest

    def _replay(self, run: int, numbers: list[range], index: int, suspect: Suspect) -> None:
        replays, live = self._replays[run], self._pipeline.runs[run]
        fits = _fits_in_memory(self._journal.state_bytes)
        if not fits and not suspect.did_harm:
            replays.steps.add(max(numbers[index].start, suspect.step))
            return

        with self._rewound(index) as reached:
            entry, first = self._journal.entries[reached], numbers[reached].start
            number = max(first, suspect.step) if reached == index else first
            # A step is replayed again only if the history has since shown it to be the failure.
            if number in replays.steps and (live.failure or not suspect.did_harm):
                return
            replays.steps.add(number)
            # The weights first: they matter most, and the replay may fail.
            is_new = not live.failure
            if suspect.did_harm and is_new:
                self._save(run, entry, number)
            found = self._explained(entry, number, live) if fits else [_note(_TOO_LARGE, number)]
            errors = [finding for finding in found if finding.severity == "error"]
            if errors and not live.failure:
                self._save(run, entry, number)
            if is_new and live.failure:
                found += self._caveats(entry, first, number, suspect.step)
        replays.is_settled |= any(e.symptom and e.symptom.harm is Harm.NON_FINITE for e in errors)
        self._pipeline.save_findings(run, found)

    def _save(self, run: int, entry: Entry, number: int) -> None:
        models, optimizer = self._owners(run)
        batch, keywords = as_data((entry.args, entry.kwargs))
        values, kind = owners.values_of(models, optimizer), owners.kind_of(optimizer)
        self._pipeline.save_failure(run, SavedStep(number, batch, *values, kind, keywords))

    def _explained(self, entry: Entry, number: int, live: LiveRun) -> list[Finding]:
        try:
            trace = self.step.trace(entry)
        except ForkError as error:
            return [_note(_UNSEEN.format(error), number, "watch the step from its first call.")]
        self._headroom.offer(trace)
        history = self._pipeline.catch_up(live.recent)
        return list(explain_recorded(trace, at_step=number, history=history))

    def _caveats(self, entry: Entry, first: int, number: int, suspected: int) -> list[Finding]:
        said = []
        if suspected < number:
            said.append(f"The harm began at step {suspected:,}, which was no longer kept.")
        if first < number:
            said.append(
                f"One call ran several steps, so its variables are those of step {first:,}."
            )
        unkept = self._journal.other_state - PYTHON_CALLS
        if unkept and not entry.is_snapshot and not self.step.is_eager:
            said.append(
                "Its variables come from running the steps before it again, and may differ because "
                f"of {', '.join(sorted(unkept))}."
            )
        why = " ".join([f"run.failure holds step {number:,}.", *said])
        return [_note(why, number)] if said else []


def _index_of(step: int, numbers: list[range]) -> int:
    return max(bisect.bisect_right(numbers, step, key=lambda span: span.start) - 1, 0)


def _note(why: str, step: int, fix: str = "") -> Finding:
    return diagnosis("note", "not-replayed", Cause(), why, fix, step=step)


def _fits_in_memory(state_bytes: int) -> bool:
    """Linux ends a process that takes too much, and raises no error."""
    with contextlib.suppress(OSError, KeyError), open("/proc/meminfo") as file:
        available = dict(line.split()[:2] for line in file)["MemAvailable:"]
        return _COPIES_IN_A_REPLAY * state_bytes < int(available) << 10
    return True
