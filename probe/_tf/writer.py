"""The ops that a step gains: one to end it, and one for each tap in each direction."""

from __future__ import annotations

import collections
import contextlib
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from probe._core.roles import Role
from probe._recording.recorder import Recorder
from probe._recording.ring import NO_RUN, capacity_for
from probe._recording.sites import Site
from probe._storage import chunks
from probe._tf import routes
from probe._tf.peaks import Peaks
from probe._tf.private import graphs, rewrites, saving
from probe._tf.routes.device_ring import DeviceRing, Resource

TapWriter = Callable[[Hashable, tf.Tensor, tf.Tensor | None], Any]
"""Takes a name, a tensor and whether to record it. Gives the op that does."""
Variables = Mapping[str, Sequence[Resource]]
"""By name, each with its copy on every replica."""

_NAN = float("nan")  # one object, so that a cache finds it again


@dataclass(eq=False)
class _Program:
    """What records in one traced function, or eagerly on one thread. Its sites last as long."""

    queue: int
    sites: dict[Hashable, Site] = field(default_factory=dict)
    waiting_for_run: list[tuple[DeviceRing, Site]] = field(default_factory=list)
    steps: collections.Counter[int] = field(default_factory=collections.Counter)
    """How many of each run's steps end in it."""


class Writer:
    """What was tapped goes to the run whose step ends next: in the same thread, if it
    `tells_threads_apart`."""

    def __init__(
        self,
        recorder: Recorder,
        rows_per_step: int,
        before_step: Callable[[], None],
        *,
        tells_threads_apart: bool,
    ) -> None:
        self._recorder, self.sites, self.warn = recorder, recorder.sites, recorder.warn
        self._rows_per_step, self._before_step = rows_per_step, before_step
        self._tells_threads_apart = tells_threads_apart
        self._traced: weakref.WeakKeyDictionary[tf.Graph, _Program] = weakref.WeakKeyDictionary()
        self._eager: dict[int, _Program] = {}
        self._last_dtypes: dict[tuple[int, str], tf.DType] = {}

    def thread(self) -> int:
        # A strategy moves a replica from thread to thread.
        is_told_apart = self._tells_threads_apart and not tf.distribute.has_strategy()
        return threading.get_ident() if is_told_apart else 0

    def before_writing(self) -> None:
        """Call it where an error may reach the user: `stop_on_error` raises from here."""
        if tf.executing_eagerly() and (pipeline := self._recorder.open_pipeline):
            pipeline.before_launch()

    def tap_writer(self, device: str | None) -> tuple[TapWriter, str]:
        """Adds single tensors to the step under way, here or in the gradient of what is here.

        Also gives the ring's device.
        """
        replica, ring = self._ring(device, 1)
        program, write, run = self._program(), ring.writer(), self._recorder.tap_run

        def add(name: Hashable, tensor: tf.Tensor, enabled: tf.Tensor | None) -> Any:
            series = self.sites.number((name, tensor.dtype.name))
            key = (replica, series, run)
            if key not in program.sites:
                program.sites[key] = self.sites.new_tap(series, program.queue, run)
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
            replicas = tf.distribute.get_strategy().num_replicas_in_sync
            self._recorder.begin(run, replica, replicas, graphs.cluster())
            program.sites[key] = self.sites.new_step_end(
                series, may_be_absent, program.queue, run, flags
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
        if replica == min(self._recorder.rings):
            if tf.executing_eagerly():
                self._recorder.count({run: 1})
            else:
                program.steps[run] += 1

    def add(
        self, run: int, named: Sequence[tuple[str, tf.Tensor]], *, follows_end: bool, is_last: bool
    ) -> None:
        """Adds tensors to a step. `is_last` if the step is expected to get no more."""
        if not named:
            return
        (replica, ring), program = self._ring(None, len(named)), self._program()
        series = tuple(self.sites.number((name, x.dtype.name)) for name, x in named)
        key = (replica, series, run, follows_end)
        if key not in program.sites:
            program.sites[key] = self.sites.new_part(
                series, program.queue, run, follows_end, is_last
            )
        with _scope(ring):
            ring.writer()(program.sites[key], [tensor for _, tensor in named], [])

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
                program.sites[key] = self.sites.new_part(series, program.queue, run, follows_end)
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

    def _series_of(
        self, run: int, gradients: Mapping[str, tf.Tensor | None], device: str
    ) -> tuple[tuple[int, ...], tuple[bool, ...], list[tf.Tensor]]:
        """An eager gradient that comes and goes is given as an empty tensor while it is away.

        Otherwise each new set of gradients, as in a mixture of experts, would need a new site.
        """
        series, may_be_absent, tensors = [], [], []
        is_eager = tf.executing_eagerly()
        for name, tensor in gradients.items():
            is_optional = is_eager and (tensor is None or 0 not in tensor.shape)
            if tensor is None:
                self._recorder.note_no_gradient(run, name)
                if not is_eager or (run, name) not in self._last_dtypes:
                    continue
                with tf.device(device):
                    tensor = tf.zeros([0], self._last_dtypes[run, name])
            self._last_dtypes[run, name] = tensor.dtype
            series.append(self.sites.number((name, tensor.dtype.name)))
            may_be_absent.append(is_optional)
            tensors.append(tensor)
        return tuple(series), tuple(may_be_absent), tensors

    def _ring(self, device: str | None, rows: int) -> tuple[int, DeviceRing]:
        if graphs.is_tf1():
            raise RuntimeError("TensorFlow 1 sessions are not supported")

        def new_ring() -> DeviceRing:
            place = (
                graphs.ambient_device() if tf.distribute.has_strategy() or not device else device
            )
            return routes.new_ring(place, capacity_for(max(rows, self._rows_per_step)))

        replica = graphs.replica_id()
        return replica, self._recorder.ring(replica, new_ring)

    def _program(self) -> _Program:
        graph, thread = graphs.function_graph(), self.thread()
        if graph is None:
            if thread not in self._eager:
                self._eager[thread] = _Program(self.sites.new_queue(thread))
            return self._eager[thread]
        if graph not in self._traced:
            program = self._traced[graph] = _Program(self.sites.new_queue(thread))
            graphs.before_each_call(graph, lambda: self._launch(program), saving.keep_out)
        return self._traced[graph]

    def _launch(self, program: _Program) -> None:
        if (pipeline := self._recorder.open_pipeline) and not self._recorder.is_ignoring:
            self.sites.queue_threads[program.queue] = self.thread()
            self._before_step()
            pipeline.before_launch()
            self._recorder.count(program.steps)


@contextlib.contextmanager
def _scope(ring: DeviceRing) -> Iterator[None]:
    rewrites.keep_as_unwatched()
    with tf.name_scope(graphs.NAME_SCOPE), tf.device(ring.device), graphs.untaped():
        yield


def _as_floats(value: Any, device: str) -> tf.Tensor:
    """None gives NaN."""
    if value is None or isinstance(value, int | float):
        return graphs.number_on(device, _NAN if value is None else float(value))
    return value if value.dtype.is_floating else tf.cast(value, tf.float64)
