"""The ops that a step gains: one to end it, and one for each tap in each direction."""

from __future__ import annotations

import collections
import contextlib
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from probe._core.roles import Role
from probe._core.warn import WarnOnce
from probe._recording.pipeline import Pipeline
from probe._recording.ring import NO_RUN, capacity_for
from probe._recording.sites import Site, Sites
from probe._storage import chunks
from probe._tf import routes
from probe._tf.peaks import Peaks
from probe._tf.private import graphs
from probe._tf.routes.device_ring import DeviceRing, Resource

TapWriter = Callable[[Hashable, tf.Tensor, tf.Tensor | None], Any]
"""Takes a name, a tensor and whether to record it. Gives the op that does."""
Variables = Mapping[str, Sequence[Resource]]
"""By name, each with its copy on every replica."""

_NAN = float("nan")  # one object, so that a cache finds it again


@dataclass(eq=False)
class _Program:
    """What records in one traced function, or eagerly in one lane. Its sites live while it does."""

    lane: int
    sites: dict[Hashable, Site] = field(default_factory=dict)
    waiting_for_run: list[tuple[DeviceRing, Site]] = field(default_factory=list)
    steps: collections.Counter[int] = field(default_factory=collections.Counter)
    """How many of each run's steps end in it."""


class _Thread(threading.local):
    def __init__(self) -> None:
        self.steps = collections.Counter[int]()
        self.is_ignoring = False


class Recorder:
    """A ring for each replica, shared by one or more runs.

    It outlives a pipeline, as the functions that it was traced into do. With none attached, their
    ops do nothing. What was tapped goes to the run whose step ends next: in the same thread, if it
    `tells_threads_apart`.
    """

    def __init__(
        self, rows_per_step: int, before_step: Callable[[], None], *, tells_threads_apart: bool
    ) -> None:
        self.sites, self.warn = Sites(), WarnOnce()
        self.pipeline: Pipeline | None = None
        self.tap_run = NO_RUN
        """The run that taps belong to, where that is known before their step ends."""
        self.steps_launched = collections.Counter[int]()
        """Of each run, on its first replica. A step in a traced loop counts once for each call."""
        self._rows_per_step, self._before_step = rows_per_step, before_step
        self._tells_threads_apart = tells_threads_apart
        self._rings: dict[int, DeviceRing] = {}
        self._begun: set[tuple[int, int]] = set()
        self._traced: weakref.WeakKeyDictionary[tf.Graph, _Program] = weakref.WeakKeyDictionary()
        self._eager: dict[int, _Program] = {}
        self._last_dtypes: dict[tuple[int, str], tf.DType] = {}
        self._lock, self._here = threading.RLock(), _Thread()

    def attach(self, pipeline: Pipeline) -> None:
        self.pipeline = pipeline
        for replica, ring in self._rings.items():
            pipeline.add_ring(replica, ring)

    def thread(self) -> int:
        # A strategy moves a replica from thread to thread.
        is_told_apart = self._tells_threads_apart and not tf.distribute.has_strategy()
        return threading.get_ident() if is_told_apart else 0

    def before_writing(self) -> None:
        """Call it where an error may reach the user: `stop_on_error` raises from here."""
        if tf.executing_eagerly() and self.pipeline and self.pipeline.is_open:
            self.pipeline.before_launch()

    def tap_writer(self, device: str | None) -> tuple[TapWriter, str]:
        """Adds single tensors to the step under way, here or in the gradient of what is here.

        Also gives the ring's device.
        """
        replica, ring = self._ring(device, 1)
        program, write, run = self._program(), ring.writer(), self.tap_run

        def add(name: Hashable, tensor: tf.Tensor, enabled: tf.Tensor | None) -> Any:
            series = self.sites.number((name, tensor.dtype.name))
            key = (replica, series, run)
            if key not in program.sites:
                program.sites[key] = self.sites.new_tap(series, program.lane, run)
                if run == NO_RUN and not tf.executing_eagerly():
                    program.waiting_for_run.append((ring, program.sites[key]))
            with _scope(ring):
                return write(program.sites[key], [tensor], [] if enabled is None else [enabled])

        return add, ring.device

    def end_step(
        self,
        run: int,
        gradients: Mapping[str, tf.Tensor | None],
        loss: Any,
        loss_scale: Any,
        optimizer_skips: bool,
        scaler_peaks: Peaks | None = None,
    ) -> None:
        device = next((g.device for g in gradients.values() if g is not None), None)
        replica, ring = self._ring(device, len(gradients) + 1)
        program = self._program()
        series, may_be_absent, tensors = self._series_of(run, gradients, ring.device)
        flags = optimizer_skips * chunks.OPTIMIZER_SKIPS | (loss is not None) * chunks.HAS_LOSS
        key = (replica, series, may_be_absent, run, flags)
        if key not in program.sites:
            self._begin(run, replica)
            program.sites[key] = self.sites.new_step_end(
                series, may_be_absent, program.lane, run, flags
            )
        while program.waiting_for_run:
            tapped_ring, site = program.waiting_for_run.pop()
            tapped_ring.set_run(site, run)
        with _scope(ring):
            extras = [_as_floats(value, ring.device) for value in (loss, loss_scale)]
            if scaler_peaks and tensors:
                found = ring.measure(program.sites[key], tensors, extras)
                scaler_peaks.offer(gradients.values(), found)
            else:
                ring.writer()(program.sites[key], tensors, extras)
        if replica == min(self._rings):
            if tf.executing_eagerly():
                self._count({run: 1})
            else:
                program.steps[run] += 1

    def before_update(
        self, run: int, updated: Variables, others: Variables, follows_end: bool
    ) -> Callable[[Variables], None]:
        """Gives the call that records the update, and the `others` as they are by then."""
        first, *_ = next(iter(updated.values()))
        replica, ring = self._ring(first.handle.device, 4 * len(updated) + len(others))
        program = self._program()

        def site(variables: Iterable[tuple[str, Resource]]) -> Site:
            series = tuple(self.sites.number((name, v.dtype.name)) for name, v in variables)
            key = (replica, series, run, follows_end)
            if key not in program.sites:
                program.sites[key] = self.sites.new_part(series, program.lane, run, follows_end)
            return program.sites[key]

        def here(variables: Variables) -> dict[str, Resource]:
            return {
                name: next((c for c in copies if c.handle.device == ring.device), copies[0])
                for name, copies in variables.items()
            }

        kept = here(updated)
        with _scope(ring):
            finish = ring.keep(site([]), list(kept.values()), list(here(others).values()))

        def record(others: Variables) -> None:
            roles = (Role.UPDATE, Role.WEIGHT)
            named = [(role.named(path), v) for role in roles for path, v in kept.items()]
            with _scope(ring):
                finish(site([*named, *here(others).items()]), list(here(others).values()))

        return record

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
            self.pipeline.heed(runs)

    def count_afresh(self) -> collections.Counter[int]:
        """Gives a count of the steps that this thread launches from now on, for each run."""
        self._here.steps = collections.Counter()
        return self._here.steps

    def _count(self, steps: Mapping[int, int]) -> None:
        self.steps_launched.update(steps)
        self._here.steps.update(steps)

    def _series_of(
        self, run: int, gradients: Mapping[str, tf.Tensor | None], device: str
    ) -> tuple[tuple[int, ...], tuple[bool, ...], list[tf.Tensor]]:
        """An eager gradient that comes and goes is given as an empty tensor while it is away.

        Otherwise each new set of gradients, as in a mixture of experts, would need a new site.
        """
        series, may_be_absent, tensors = [], [], []
        is_eager, info = tf.executing_eagerly(), self.sites.runs[run]
        for name, tensor in gradients.items():
            is_optional = is_eager and (tensor is None or 0 not in tensor.shape)
            if tensor is None:
                if (number := self.sites.number((name, None))) not in info.without_gradient:
                    info.without_gradient |= {number}
                if not is_eager or (run, name) not in self._last_dtypes:
                    continue
                with tf.device(device):
                    tensor = tf.zeros([0], self._last_dtypes[run, name])
            self._last_dtypes[run, name] = tensor.dtype
            series.append(self.sites.number((name, tensor.dtype.name)))
            may_be_absent.append(is_optional)
            tensors.append(tensor)
        return tuple(series), tuple(may_be_absent), tensors

    def _begin(self, run: int, replica: int) -> None:
        if (run, replica) not in self._begun:
            self._begun.add((run, replica))
            info = self.sites.runs[run]
            info.cluster = graphs.cluster()
            replicas = tf.distribute.get_strategy().num_replicas_in_sync
            info.about = {**info.about, "replicas": replicas}
            if self.pipeline and self.pipeline.is_open:
                self.pipeline.begin(run, replica)

    def _ring(self, device: str | None, rows: int) -> tuple[int, DeviceRing]:
        if graphs.is_tf1():
            raise RuntimeError("TensorFlow 1 sessions are not supported")
        replica = graphs.replica_id()
        with self._lock:
            if replica not in self._rings:
                if tf.distribute.has_strategy() or not device:
                    device = graphs.ambient_device()
                ring = routes.new_ring(device, capacity_for(max(rows, self._rows_per_step)))
                if self.pipeline and self.pipeline.is_open:
                    self.pipeline.add_ring(replica, ring)
                self._rings[replica] = ring
        return replica, self._rings[replica]

    def _program(self) -> _Program:
        graph, thread = graphs.function_graph(), self.thread()
        if graph is None:
            if thread not in self._eager:
                self._eager[thread] = _Program(self.sites.new_lane(thread))
            return self._eager[thread]
        if graph not in self._traced:
            program = self._traced[graph] = _Program(self.sites.new_lane(thread))
            graphs.before_each_call(graph, lambda: self._launch(program))
        return self._traced[graph]

    def _launch(self, program: _Program) -> None:
        if self.pipeline and self.pipeline.is_open and not self._here.is_ignoring:
            self.sites.lane_threads[program.lane] = self.thread()
            self._before_step()
            self.pipeline.before_launch()
            self._count(program.steps)


@contextlib.contextmanager
def _scope(ring: DeviceRing) -> Iterator[None]:
    with tf.name_scope(graphs.NAME_SCOPE), tf.device(ring.device), graphs.untaped():
        yield


def _as_floats(value: Any, device: str) -> tf.Tensor:
    """None gives NaN."""
    if value is None or isinstance(value, int | float):
        return graphs.number_on(device, _NAN if value is None else float(value))
    return value if value.dtype.is_floating else tf.cast(value, tf.float64)
