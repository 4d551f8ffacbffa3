"""Recording a JAX step with the XLA handler, ring, drain thread and log that TensorFlow's use.

XLA orders calls only by their data, so each takes a "turn" from the one before. The backward pass
carries the turn as its own gradient.
"""

from __future__ import annotations

import ctypes
import functools
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from probe._core import record
from probe._core.native import library_path, load_module
from probe._core.roles import Role
from probe._core.warn import WarnOnce
from probe._recording.options import check_options
from probe._recording.pipeline import Pipeline
from probe._recording.ring import Rows, capacity_for
from probe._recording.sites import RunInfo, Site, Sites
from probe._storage.chunks import HAS_LOSS

_TARGET = "probe_record"


@functools.cache
def _register(on_gpu: bool) -> None:
    library = ctypes.CDLL(str(library_path("libprobe_xla.so")))
    handler = library.ProbeRecordCuda if on_gpu else library.ProbeRecordHost
    jax.ffi.register_ffi_target(_TARGET, jax.ffi.pycapsule(handler), "CUDA" if on_gpu else "cpu")


class _Ring:
    """The caller waits for its own steps, before it closes the watcher."""

    def __init__(self, on_gpu: bool, capacity: int) -> None:
        self.native, self.capacity = load_module("_core").Ring(on_gpu), capacity
        self.set_step, self.unread = self.native.set_step, self.native.unread

    def open(self, limits: tuple[int, ...], every: int) -> None:
        self.native.open(limits, every, self.capacity)

    def take(self) -> Rows:
        rows, *rest = self.native.take()
        return Rows(rows.reshape(-1, record.WIDTH), *rest, self.native.take_complaint())

    def wait(self) -> None:
        pass

    def close(self) -> None:
        self.native.close()
        self.native.release()


class JaxWatcher:
    def __init__(self, logdir: Path, rows_per_step: int) -> None:
        on_gpu = jax.default_backend() != "cpu"
        _register(on_gpu)
        self._sites, self._ring = Sites(), _Ring(on_gpu, capacity_for(rows_per_step))
        self._run = self._sites.new_run(RunInfo({"compute_dtype": "float16"}))
        self._lane = self._sites.new_lane(threading.get_ident())
        self._native_sites: list[Any] = []
        self.pipeline = Pipeline(check_options(logdir=logdir), self._sites, WarnOnce())
        self.pipeline.open()
        self.pipeline.add_ring(0, self._ring)

    def tap(self, name: str, x: jax.Array, turn: jax.Array) -> tuple[jax.Array, jax.Array]:
        def recording(role: Role) -> Any:
            site = self._sites.new_tap(self._series(role, name, x), self._lane, self._run)
            return lambda x, turn: (x, self._call(site, turn, [x]))

        forward, backward = recording(Role.ACTIVATION), recording(Role.ACTIVATION_GRADIENT)
        tapped = jax.custom_vjp(forward)
        tapped.defvjp(lambda *inputs: (forward(*inputs), None), lambda _, flow: backward(*flow))
        return tapped(x, turn)

    def record(
        self, turn: jax.Array, gradients: Mapping[str, jax.Array], loss: jax.Array, scale: jax.Array
    ) -> jax.Array:
        series = [self._series(Role.GRADIENT, name, x) for name, x in gradients.items()]
        site = self._sites.new_step_end(
            series, [False] * len(series), self._lane, self._run, HAS_LOSS
        )
        return self._call(site, turn, [*gradients.values(), loss, scale])

    def _series(self, role: Role, name: str, x: jax.Array) -> int:
        return self._sites.number((role.named(name), x.dtype.name))

    def _call(self, site: Site, turn: jax.Array, operands: Sequence[jax.Array]) -> jax.Array:
        native = load_module("_core").Site(self._ring.native, **vars(site))
        self._native_sites.append(native)  # a site that is dropped stops recording
        result = jax.ShapeDtypeStruct((), np.float32)
        call = jax.ffi.ffi_call(_TARGET, result, input_output_aliases={0: 0})
        return call(turn, *operands, site=np.int64(native.id), padded=np.int64(0))
