"""Standing around the calls of a session's steps, to keep them and to look into the harmful one."""

from __future__ import annotations

import collections
import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from probe._attach import checks
from probe._attach.catching.investigation import Investigation, Replays
from probe._attach.catching.journal import Entry
from probe._attach.catching.steps import FitStep, FunctionStep, Step
from probe._attach.catching.store import Store
from probe._attach.session import Session
from probe._findings.errors import NumericsError
from probe._findings.finding import diagnosis
from probe._findings.parts import Cause
from probe._tf.instrument import diverted
from probe._tf.private import accesses, witness

Method = Callable[..., Any]

_STEPS_KEPT = 8  # each keeps its model alive, and a sweep trains many
_OUT_OF_REACH = (
    "The step could not be replayed automatically: it is neither a tf.function, nor given to "
    "Probe.watch, nor Keras's fit on one device."
)


class _Thread(threading.local):
    investigation: Investigation | None = None
    is_replaying = False


class Catcher:
    def __init__(self, session: Session) -> None:
        self._session, self._warn = session, session.instrument.warn
        self._investigations: dict[Any, Investigation] = {}  # by function, or by model under fit
        self._replays: dict[int, Replays] = collections.defaultdict(Replays)
        self._not_steps: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._store = Store(session.options.logdir)
        self._thread = _Thread()

    def start(self) -> None:
        """Until the session closes."""
        # The interceptors hold the presence, so the witness leaves when they are removed.
        note = functools.partial(self._note, witness.Presence.shared())
        for owner, name, interceptor in accesses.interceptors(note, self._is_training):
            self._session.patches.add(owner, name, interceptor)

    def call(self, function: Method, run: Method, /, *args: Any, **kwargs: Any) -> Any:
        """`run` calls `function`, which is a step."""
        investigation, entries = None, []
        if self._is_between_steps():
            with self._warn.on_failure("keep a step"):
                recorder = self._session.instrument.recorder
                make_step = functools.partial(FunctionStep, function, recorder, self._store)
                investigation = self._investigation(function, make_step)
                if investigation and isinstance(investigation.step, FunctionStep):
                    entries = [investigation.step.entry(args, kwargs)]
        return self._run(investigation, entries, lambda: run(*args, **kwargs))

    def call_any(self, method: Method, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """An interceptor for every tf.function, which finds out which of them are steps."""
        traces = function.experimental_get_tracing_count
        if not self._is_between_steps() or self._not_steps.get(function) == traces():
            return method(function, *args, **kwargs)
        result = self.call(function, functools.partial(method, function), *args, **kwargs)
        if function in self._investigations and not self._investigations[function].runs:
            del self._investigations[function]
            self._not_steps[function] = traces()
        return result

    def train(self, model: Any, train_function: Method, batches: Any) -> Any:
        investigation, entries = None, list[Entry]()
        if self._is_between_steps() and not isinstance(batches, tf.distribute.DistributedIterator):
            with self._warn.on_failure("keep a step"):
                investigation = self._investigation(
                    model, lambda: FitStep(model, train_function, self._store)
                )
            if investigation and isinstance(investigation.step, FitStep):
                entries, batches = investigation.step.entries(
                    batches
                )  # the data's errors are the user's
        return self._run(investigation, entries, lambda: train_function(batches))

    def last_batch(self, model: Any) -> tuple[Any, ...] | None:
        entries = (
            self._investigations[model].step.journal.entries
            if model in self._investigations
            else None
        )
        return entries[-1].args if entries else None

    def look(self) -> None:
        """Look into any harm so far."""
        for investigation in (
            list(self._investigations.values()) if self._is_between_steps() else ()
        ):
            with self.replaying():
                investigation.look()

    def finish(self, step: Any = None) -> None:
        """Take a last look at one step, or at all, and let go of it."""
        if not self._is_between_steps():
            return
        for run in list(self._session.pipeline.runs):
            checks.note_learning_rate(self._session, run)
        for key in list(self._investigations) if step is None else [step]:
            if investigation := self._investigations.pop(key, None):
                with self.replaying():
                    investigation.finish()
        with self._warn.on_failure("look for errors"):
            self._say_what_was_missed()

    def abandon(self) -> None:
        self._investigations.clear()

    @contextlib.contextmanager
    def replaying(self) -> Iterator[None]:
        """What this thread runs meanwhile is neither kept nor recorded."""
        thread, was_replaying = threading.get_ident(), self._thread.is_replaying
        self._thread.is_replaying = True
        try:
            with (
                self._warn.on_failure("replay a step"),
                witness.unwitnessed(),
                diverted(lambda asked, _: None if threading.get_ident() == thread else asked),
            ):
                yield
        finally:
            self._thread.is_replaying = was_replaying

    def _is_between_steps(self) -> bool:
        """Not inside a step or a replay, where a signal handler may be."""
        is_free = self._thread.investigation is None and not self._thread.is_replaying
        return is_free and self._session.pipeline.is_open and tf.executing_eagerly()

    def _investigation(self, key: Any, make_step: Callable[[], Step]) -> Investigation | None:
        if key not in self._investigations:
            if len(self._investigations) >= _STEPS_KEPT:
                self.finish(next(iter(self._investigations)))
            self._investigations[key] = Investigation(self._session, make_step(), self._replays)
        investigation = self._investigations[key]
        return None if investigation.is_settled else investigation

    def _run(self, investigation: Investigation | None, entries: list[Entry], run: Method) -> Any:
        if investigation is None or not entries:
            return run()
        instrument = self._session.instrument
        launched = instrument.recorder.count_afresh()
        try:
            with contextlib.ExitStack() as stack:
                step, is_kept = investigation.step, False
                keeping = functools.partial(self._warn.on_failure, "keep a step")
                with keeping():
                    stack.enter_context(step.journal.running(entries, is_eager=step.is_eager))
                    is_kept = True
                if not is_kept:  # no later call could be reached across this one
                    step.journal.clear()
                self._thread.investigation, first = investigation, entries[0]
                presence = witness.Presence.shared()
                result = presence.call(run, first.batch, first.log, keeping, is_eager=step.is_eager)
        except NumericsError:
            self._thread.investigation = None
            self.look()
            raise self._session.pipeline.stop_error() from None
        except Exception as error:
            if not isinstance(error, instrument.end_of_data):
                investigation.note_exception(entries, launched)
            raise
        finally:
            self._thread.investigation = None
        with self.replaying():
            investigation.after_call(entries, launched)
        return result

    def _is_training(self) -> bool:
        return not self._thread.is_replaying

    def _note(self, presence: witness.Presence, access: accesses.Access) -> None:
        with self._warn.on_failure("keep a variable"):
            for investigation in list(self._investigations.values()):
                is_ours = investigation is self._thread.investigation
                investigation.step.journal.note(access, is_ours=is_ours)

    def _say_what_was_missed(self) -> None:
        pipeline = self._session.pipeline
        pipeline.review()
        for number, run in pipeline.runs.items():
            if not self._replays[number].steps and run.errors and not run.failure:
                fix = "call probe.explain(step, *batch) on it."
                pipeline.save_findings(
                    number, [diagnosis("note", "not-replayed", Cause(), _OUT_OF_REACH, fix)]
                )
