"""A ring for each of JAX's devices, and the sites of a compiled program in those rings."""

from __future__ import annotations

import collections
import contextlib
import functools
import hashlib
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np

from probe._jax import private
from probe._jax.primitives import Write
from probe._recording.native_ring import NativeRing
from probe._recording.recorder import Recorder
from probe._recording.ring import capacity_for
from probe._recording.sites import Site

_namesakes = collections.Counter[str]()


class Call(NamedTuple):
    """Each device adds its ordinal to the `number`."""

    number: int
    write: Write
    dtypes: tuple[str, ...]


def new_call(write: Write, dtypes: Sequence[str]) -> Call:
    """Its number comes from what it records. So another process that compiles the same program
    finds it in JAX's persistent cache, and what it finds there can only write to the same names."""
    meaning = repr([*map(str, write.names), *dtypes, write.end_flags, write.follows_end])
    _namesakes[meaning] += 1
    digest = hashlib.sha256(f"{meaning}{_namesakes[meaning]}".encode()).digest()
    return Call(1 << 62 | int.from_bytes(digest[:7], "big"), write, tuple(dtypes))


def _ordinal(device: jax.Device) -> int:
    """As XLA tells it to a handler."""
    return device.id if device.platform == "cpu" else device.local_hardware_id


class DeviceRing(NativeRing):
    def __init__(self, device: jax.Device, capacity: int) -> None:
        super().__init__(capacity, on_gpu=device.platform != "cpu")
        self.waits_by_thread = not self.is_on_gpu  # a CPU keeps each thread's programs in order
        self._ring.start(_ordinal(device))
        self.empty_programs: set[Callable[[], jax.Array]] = set()

    def wait(self) -> None:
        for program in list(self.empty_programs):
            program().block_until_ready()
        # Another thread's steps can be waited for only by their results.
        for array in jax.live_arrays() if self.waits_by_thread else ():
            with contextlib.suppress(RuntimeError):  # donated meanwhile, or of a failed step
                array.block_until_ready()


@functools.cache
def _empty_program(*devices: jax.Device) -> Callable[[], jax.Array]:
    """To wait by: the programs of one set of devices run in order."""

    def compile() -> Any:
        there = jax.NamedSharding(jax.sharding.Mesh(devices, "all"), jax.P())
        return jax.jit(lambda: np.zeros(0, np.float32), out_shardings=there).lower().compile()

    with ThreadPoolExecutor(1) as pool:  # a thread with no trace, and no mesh in force
        return pool.submit(compile).result()


class _Placement:
    """One recorder's. Sites are kept for as long as it is, since a launch outlives its function."""

    def __init__(self) -> None:
        self.replicas: dict[jax.Device, int] = {}
        self.devices_of_run: dict[int, set[jax.Device]] = {}
        self.sites: list[Any] = []


_placements: weakref.WeakKeyDictionary[Recorder, _Placement] = weakref.WeakKeyDictionary()


def place(calls: Sequence[Call], devices: Sequence[jax.Device]) -> None:
    """Joins one recorder's calls in a program to the rings of that program's devices."""
    recorder = calls[0].write.recorder
    placement = _placements.setdefault(recorder, _Placement())
    replicas = [placement.replicas.setdefault(d, len(placement.replicas)) for d in devices]
    capacity = capacity_for(sum(len(call.dtypes) + 1 for call in calls))
    rings = {
        part: recorder.ring(replicas[part], functools.partial(DeviceRing, device, capacity))
        for part, device in enumerate(devices)
        if device.process_index == device.client.process_index()
    }
    for ring in rings.values():
        ring.empty_programs.add(_empty_program(*(devices[part] for part in rings)))
    for call in calls:
        site = _site(call, len(devices))
        for part, ring in rings.items():
            number = call.number + _ordinal(devices[part])
            placement.sites.append(ring.connect(site, id=number, part=part))
    for run in {call.write.run for call in calls if call.write.end_flags is not None}:
        if len(devices) > 1:
            recorder.describe(run, replicas_are_shards=True)
        for part in rings:
            recorder.begin(run, replicas[part], len(placement.replicas), private.cluster())
        has_moved = placement.devices_of_run.get(run, set(devices)) != set(devices)
        placement.devices_of_run[run] = set(devices)
        if has_moved and (pipeline := recorder.open_pipeline):
            pipeline.level(run)


def _site(call: Call, parts: int) -> Site:
    write, sites = call.write, call.write.recorder.sites
    series = [sites.number(key) for key in zip(write.names, call.dtypes, strict=True)]
    if write.end_flags is None:
        return sites.new_part(series, 0, write.run, write.follows_end)
    # A device gives an empty record for the values that another counts.
    may_be_absent = [parts > 1] * len(series)
    return sites.new_step_end(series, may_be_absent, 0, write.run, write.end_flags, 1 / parts)
