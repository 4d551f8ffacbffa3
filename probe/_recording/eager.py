"""Sites, rings and replicas, where steps run in Python and give their tensors by address."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from probe._core.formats import DTYPES
from probe._core.roles import Role
from probe._recording.native_ring import NativeRing
from probe._recording.recorder import Recorder
from probe._recording.ring import capacity_for

Operand = tuple[int, ...]
"""A tensor's address, its size, its dtype's code, and perhaps the length of its last axis."""
Device = Hashable

_ROWS_IF_UNKNOWN = 1000  # in a step, where a tap comes before the step's end


class Job(NamedTuple):
    rank: int = 0
    ranks: int = 1
    name: str | None = None
    """The same on every rank."""


class EagerRing(NativeRing):
    def launch(self, site: int, operands: Sequence[Operand]) -> None:
        raise NotImplementedError


class EagerWriter:
    """Each device of each rank is a replica. A subclass gives the rings."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._replicas: dict[Device, int] = {}
        self._sites: dict[Hashable, tuple[EagerRing, int, Any]] = {}
        self._devices: dict[int, set[Device]] = collections.defaultdict(set)
        self._places: dict[int, dict[str, tuple[Device, int]]] = collections.defaultdict(dict)
        """For each run, the device and dtype of every gradient that it has had."""
        self.sharded_runs: set[int] = set()
        """In the others, the ranks have copies of the same gradients and weights."""

    def job(self) -> Job:
        raise NotImplementedError

    def new_ring(self, device: Any, capacity: int) -> EagerRing:
        raise NotImplementedError

    def _ring(self, device: Device, rows: int = _ROWS_IF_UNKNOWN) -> EagerRing:
        if device not in self._replicas:
            replica = self.job().rank + self.job().ranks * len(self._replicas)
            self._recorder.ring(
                replica, functools.partial(self.new_ring, device, capacity_for(rows))
            )
            self._replicas[device] = replica
        return self._recorder.rings[self._replicas[device]]

    def _connect(self, key: Hashable, device: Device, site: Any) -> tuple[EagerRing, int, Any]:
        native = (ring := self._ring(device)).connect(site)
        return self._sites.setdefault(key, (ring, native.id, native))

    def _series(self, names: Sequence[Hashable], operands: Sequence[Operand]) -> list[int]:
        pairs = zip(names, operands, strict=True)
        return [self._recorder.sites.number((name, DTYPES[x[2]].name)) for name, x in pairs]

    def write_part(
        self,
        run: int,
        queue: int,
        device: Device,
        names: tuple[Hashable, ...],
        operands: list[Operand],
        follows_end: bool = False,
    ) -> None:
        """Tensors that are not gradients."""
        key = run, queue, device, follows_end, names, *[x[2] for x in operands]
        if (found := self._sites.get(key)) is None:
            series = self._series(names, operands)
            site = self._recorder.sites.new_part(series, queue, run, follows_end)
            found = self._connect(key, device, site)
        found[0].launch(found[1], operands)

    def write_end(
        self,
        run: int,
        queue: int,
        gradients: Mapping[str, tuple[Device, Operand] | None],
        scalars_on: Callable[[Any], list[Operand]],
        flags: int,
        host: Device,
    ) -> None:
        """`gradients` are by path. `scalars_on` gives the loss and its scale on a device."""
        places, by_device = self._places[run], collections.defaultdict[Device, dict](dict)
        for path, found in gradients.items():
            if found is not None:
                by_device[found[0]][path] = found[1]
                if path not in places or len(self._replicas) > 1:
                    places[path] = found[0], found[1][2]
            elif path in places:  # it keeps its row, or each mix of experts would need a site
                by_device[places[path][0]][path] = 0, 0, places[path][1]
            else:
                self._recorder.note_no_gradient(run, Role.GRADIENT.named(path))
        devices = {*by_device, *self._replicas} or {host}
        if not devices <= self._devices[run]:
            self._join(run, devices, len(gradients))
        for device in devices:
            paths, operands = tuple(by_device[device]), list(by_device[device].values())
            key = run, queue, device, flags, len(devices), paths, *[x[2] for x in operands]
            if (found_site := self._sites.get(key)) is None:
                series = self._series(list(map(Role.GRADIENT.named, paths)), operands)
                may_lack = [by_device[device][p][1] > 0 or gradients[p] is None for p in paths]
                share = 1 / (self.job().ranks * len(devices)) if self._are_shards(run) else 1
                site = self._recorder.sites.new_step_end(series, may_lack, queue, run, flags, share)
                found_site = self._connect(key, device, site)
            found_site[0].launch(found_site[1], operands + scalars_on(device))

    def _are_shards(self, run: int) -> bool:
        return run in self.sharded_runs or self.job().ranks == 1

    def _join(self, run: int, devices: set[Device], rows: int) -> None:
        recorder, job = self._recorder, self.job()
        if (replicas := job.ranks * len(devices)) > 1:
            kind = "replicas_are_shards" if self._are_shards(run) else "replicas_are_copies"
            recorder.describe(run, **{kind: True})
        for device in sorted(devices, key=str):
            self._ring(device, rows)
            recorder.begin(run, self._replicas[device], replicas, job.name)
        if self._devices[run] and recorder.pipeline:
            recorder.pipeline.level(run)
        self._devices[run] = devices
