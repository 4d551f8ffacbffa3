"""Where taps write as they run, keeping only the forward passes that are then differentiated."""

from __future__ import annotations

import collections
from dataclasses import dataclass

from probe._recording.recorder import Recorder

_MOST_PASSES = 64  # that are told apart in one step, unless the model's mode changes


@dataclass(eq=False)
class Label:
    """Unlike its text, it is no other model's. So each model's taps keep their own order."""

    text: str

    def __str__(self) -> str:
        return self.text


class Passes:
    """One model's. A pass begins whenever the step's first tap is met.

    Each pass writes to a queue of its own, so that its rows can be dropped once the step has shown
    that it was only an evaluation.
    """

    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._sites = recorder, recorder.sites
        self.queue = self._sites.new_queue(0)
        """For the gradients, and the end of the step."""
        # No real thread has these numbers. The next one is for the rows that are dropped.
        self._thread = self._sites.queue_threads[self.queue] = 2 * self.queue
        self._queues: list[int] = []
        self._begin_step()

    def _begin_step(self) -> None:
        self._first: str | None = None
        self._was_training, self._passes = True, 0
        self._awaited: dict[str, list[int]] = collections.defaultdict(list)
        """For each tap, the queues of its outputs that have had no gradient yet."""
        self._differentiated: set[int] = set()

    def queue_for(self, tap: str, is_training: bool, is_differentiable: bool) -> int:
        self._first = tap if self._first is None else self._first
        has_room = self._passes < _MOST_PASSES or is_training != self._was_training
        if tap == self._first and has_room:
            self._passes, self._was_training = self._passes + 1, is_training
            if self._passes > len(self._queues):
                self._queues.append(self._sites.new_queue(self._thread))
        queue = self._queues[self._passes - 1]
        if is_differentiable:
            self._awaited[tap].append(queue)
        return queue

    def note_gradient(self, tap: str) -> None:
        """It is of the tap's latest output, since a backward pass runs in reverse."""
        if queues := self._awaited.get(tap):
            self._differentiated.add(queues.pop())

    def end_step(self) -> None:
        """Before the step's last rows. It waits for the device only if there is a pass to drop."""
        unused = set[int]().union(*self._awaited.values()) - self._differentiated
        has_trained = bool(self._differentiated)  # or else the loss may just not need these taps
        self._begin_step()
        if unused and has_trained and (pipeline := self._recorder.open_pipeline):
            pipeline.catch_up(lambda: None)  # earlier steps have used these queues too
            for queue in unused:
                self._sites.queue_threads[queue] = self._thread + 1
            pipeline.discard_unfinished_step(self._thread + 1)
            for queue in unused:
                self._sites.queue_threads[queue] = self._thread
