"""A step that runs far ahead of the ring's reader."""

import os
import threading

import pytest
import tensorflow as tf

from probe._core.formats import limits
from probe._recording.ring import NO_RUN
from probe._recording.sites import Site
from probe._tf.routes.native_ring import NativeRing

CAPACITY = 16
FAR_BEHIND = 4 * CAPACITY


class Steps:
    def __init__(self, **options):
        self.ring = NativeRing("/CPU:0", CAPACITY, lambda device: "op")
        self.ring.open(limits("float16"), 1, **options)
        self._site, self._x = Site(0, 1, NO_RUN, False), tf.ones(1)

    def run(self, count):
        for _ in range(count):
            self.ring.writer()(self._site, [self._x], [])

    def start(self, count):
        """Gives their thread, once it has to wait."""
        thread = threading.Thread(target=self.run, args=(count,))
        thread.start()
        while self.ring.unread() < FAR_BEHIND:
            thread.join(0.001)
        thread.join(0.05)
        assert thread.is_alive() and self.ring.unread() == FAR_BEHIND
        return thread


def test_it_waits_until_the_reader_takes_rows():
    steps = Steps()
    thread = steps.start(FAR_BEHIND + 5)
    assert len(steps.ring.take().tags) == FAR_BEHIND
    thread.join()
    assert len(steps.ring.take().tags) == 5


def test_closing_lets_it_go():
    steps = Steps()
    thread = steps.start(FAR_BEHIND + 5)
    steps.ring.close()
    thread.join()
    assert steps.ring.unread() == 0


def test_a_reader_that_never_comes_neither_hangs_it_nor_costs_rows():
    steps = Steps()
    steps.run(20_000)
    pieces = [steps.ring.take() for _ in range(2)]
    assert sum(len(piece.tags) for piece in pieces) == 20_000
    assert not any(piece.lost_before for piece in pieces)


def test_a_ring_that_nobody_drains_keeps_its_latest_rows():
    steps = Steps(is_drained=False)
    steps.run(10 * FAR_BEHIND)
    taken = steps.ring.take()
    assert taken.lost_before and 0 < len(taken.tags) <= CAPACITY


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_neither_waits_nor_hoards():
    steps = Steps()
    steps.run(1)
    child = os.fork()
    if child == 0:
        try:
            steps.run(10 * FAR_BEHIND)
        finally:
            os._exit(0 if steps.ring.take().lost_before else 1)
    assert os.waitpid(child, 0)[1] == 0
