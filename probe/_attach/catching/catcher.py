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

from probe._attach.catching.inquest import Inquest, Replays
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
    inquest: Inquest | None = None
    is_replaying = False


class Catcher:
    def __init__(self, session: Session) -> None:
        self._session, self._warn = session, session.instrument.warn
        self._inquests: dict[Any, Inquest] = {}  # by function, or by model under fit
        self._replays: dict[int, Replays] = collections.defaultdict(Replays)
        self._not_steps: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._store = Store(session.options.logdir)
        self._thread = _Thread()

    def start(self) -> None:
        """Until the session closes."""
        # The interceptors hold the presence, so the witness leaves when they are removed.
        note = functools.partial(self._note, witness.Presence.shared())
        for owner, name, interceptor in accesses.interceptors(note):
            self._session.patches.add(owner, name, interceptor)

    def call(self, function: Method, run: Method, /, *args: Any, **kwargs: Any) -> Any:
        """`run` calls `function`, which is a step."""
        inquest, entries = None, []
        if self._is_between_steps():
            with self._warn.on_failure("keep a step"):
                recorder = self._session.instrument.recorder
                make_step = functools.partial(FunctionStep, function, recorder, self._store)
                inquest = self._inquest(function, make_step)
                if inquest and isinstance(inquest.step, FunctionStep):
                    entries = [inquest.step.entry(args, kwargs)]
        return self._run(inquest, entries, lambda: run(*args, **kwargs))

    def call_any(self, method: Method, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """An interceptor for every tf.function, which finds out which of them are steps."""
        traces = function.experimental_get_tracing_count
        if not self._is_between_steps() or self._not_steps.get(function) == traces():
            return method(function, *args, **kwargs)
        result = self.call(function, functools.partial(method, function), *args, **kwargs)
        if function in self._inquests and not self._inquests[function].runs:
            del self._inquests[function]
            self._not_steps[function] = traces()
        return result

    def train(self, model: Any, train_function: Method, batches: Any) -> Any:
        inquest, entries = None, list[Entry]()
        if self._is_between_steps() and not isinstance(batches, tf.distribute.DistributedIterator):
            with self._warn.on_failure("keep a step"):
                inquest = self._inquest(model, lambda: FitStep(model, train_function, self._store))
            if inquest and isinstance(inquest.step, FitStep):
                entries, batches = inquest.step.entries(batches)  # the data's errors are the user's
        return self._run(inquest, entries, lambda: train_function(batches))

    def last_batch(self, model: Any) -> tuple[Any, ...] | None:
        entries = self._inquests[model].step.journal.entries if model in self._inquests else None
        return entries[-1].args if entries else None

    def look(self) -> None:
        """Look into any harm so far."""
        for inquest in list(self._inquests.values()) if self._is_between_steps() else ():
            with self.replaying():
                inquest.look()

    def finish(self, step: Any = None) -> None:
        """Take a last look at one step, or at all, and let go of it."""
        if not self._is_between_steps():
            return
        for key in list(self._inquests) if step is None else [step]:
            if inquest := self._inquests.pop(key, None):
                with self.replaying():
                    inquest.finish()
        with self._warn.on_failure("look for errors"):
            self._say_what_was_missed()

    def abandon(self) -> None:
        self._inquests.clear()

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
        is_free = self._thread.inquest is None and not self._thread.is_replaying
        return is_free and self._session.pipeline.is_open and tf.executing_eagerly()

    def _inquest(self, key: Any, make_step: Callable[[], Step]) -> Inquest | None:
        if key not in self._inquests:
            if len(self._inquests) >= _STEPS_KEPT:
                self.finish(next(iter(self._inquests)))
            self._inquests[key] = Inquest(self._session, make_step(), self._replays)
        inquest = self._inquests[key]
        return None if inquest.is_settled else inquest

    def _run(self, inquest: Inquest | None, entries: list[Entry], run: Method) -> Any:
        if inquest is None or not entries:
            return run()
        instrument = self._session.instrument
        launched = instrument.recorder.count_afresh()
        try:
            with contextlib.ExitStack() as stack:
                step, is_kept = inquest.step, False
                keeping = functools.partial(self._warn.on_failure, "keep a step")
                with keeping():
                    stack.enter_context(step.journal.running(entries, is_eager=step.is_eager))
                    is_kept = True
                if not is_kept:  # no later call could be reached across this one
                    step.journal.clear()
                self._thread.inquest, first = inquest, entries[0]
                presence = witness.Presence.shared()
                result = presence.call(run, first.batch, first.log, keeping, is_eager=step.is_eager)
        except NumericsError:
            self._thread.inquest = None
            self.look()
            raise self._session.pipeline.stop_error() from None
        finally:
            self._thread.inquest = None
        inquest.step.note_steps(launched)
        # A Probe's one run may be recorded after the call, from what it returned.
        inquest.runs.update(
            launched if instrument.follows_optimizers else instrument.recorder.steps_launched
        )
        with self.replaying():
            inquest.after_call(entries)
        return result

    def _note(self, presence: witness.Presence, access: accesses.Access) -> None:
        if not self._thread.is_replaying:
            with self._warn.on_failure("keep a variable"):
                for inquest in list(self._inquests.values()):
                    inquest.step.journal.note(access, is_ours=inquest is self._thread.inquest)

    def _say_what_was_missed(self) -> None:
        pipeline = self._session.pipeline
        pipeline.review()
        for number, run in pipeline.runs.items():
            if not self._replays[number].steps and run.errors and not run.failure:
                fix = "call probe.explain(step, *batch) on it."
                pipeline.save_findings(
                    number, [diagnosis("note", "not-replayed", Cause(), _OUT_OF_REACH, fix)]
                )
