"""Watching and steering the stand-in driver from the process that it serves.

gpu = StandIn()
gpu.take()
step()
print(Traffic.of(gpu.take()))
"""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Callable, Iterable, Iterator
from ctypes import byref, c_bool, c_char_p, c_size_t, c_void_p
from typing import NamedTuple

_GLOBAL_CAPTURE_MODE = 0


class Event(NamedTuple):
    kind: str  # "kernel", "memset", "copy", "wait", "allocation" or "graph launch"
    detail: str  # a kernel's name, or a copy's direction, such as "host to device"
    bytes: int
    in_graph: bool


class Traffic(NamedTuple):
    launches: int = 0  # kernels and memsets, in a graph or not
    device_copies: int = 0
    host_copies: int = 0
    host_bytes: int = 0
    waits: int = 0

    @classmethod
    def of(cls, events: Iterable[Event]) -> Traffic:
        events = list(events)
        copies = [event for event in events if event.kind == "copy"]
        with_host = [copy.bytes for copy in copies if "host" in copy.detail]
        return cls(
            launches=sum(event.kind in ("kernel", "memset") for event in events),
            device_copies=len(copies) - len(with_host),
            host_copies=len(with_host),
            host_bytes=sum(with_host),
            waits=sum(event.kind == "wait" for event in events),
        )

    def beyond(self, other: Traffic) -> Traffic:
        return Traffic(*(mine - theirs for mine, theirs in zip(self, other, strict=True)))


class StandIn:
    """Loading it is for good: it is then what anything gets on asking for libcuda.so.1."""

    def __init__(self, path: str = "libcuda.so.1") -> None:
        self.driver = ctypes.CDLL(path)
        self.driver.StandInTakeLog.restype = c_char_p
        self.driver.StandInVectorLoads.restype = ctypes.c_uint64
        self.driver.StandInAllocate.restype = self.driver.StandInNewStream.restype = c_void_p

    def take(self) -> list[Event]:
        """What was asked of the driver since this was last called."""
        rows = (line.split("\t") for line in self.driver.StandInTakeLog().decode().splitlines())
        return [Event(kind, what, int(size), way == "graph") for kind, what, size, way in rows]

    def calls(self, function: str) -> int:
        """How often an entry point was called, by its symbol, such as "cuMemAlloc_v2"."""
        return self.driver.StandInCalls(function.encode())

    def bytes_scanned(self) -> int:
        """How much probe's kernels have read so far, not counting the ragged ends of tensors."""
        return 16 * self.driver.StandInVectorLoads()

    def fail(self, function: str, error: int) -> None:
        """Makes an entry point give this error from now on. 0 mends it."""
        self.driver.StandInFail(function.encode(), error)

    def set(self, **settings: int) -> None:
        """Takes `version`, `multiprocessors`, `generation` (of contexts) and `order` (of warps)."""
        for name, value in settings.items():
            self.driver.StandInSet(name.encode(), value)

    def after_next_block(self, action: Callable[[], None]) -> None:
        """Interrupts the next of probe's kernels to run."""
        self._action = ctypes.CFUNCTYPE(None)(action)
        self.driver.StandInAfterNextBlock(self._action)

    def allocations(self) -> int:
        return self.driver.StandInAllocations()

    def allocate(self, size: int, device: int = 0, pooled: bool = False) -> int:
        return self.driver.StandInAllocate(c_size_t(size), device, c_bool(pooled))

    def new_stream(self, device: int = 0) -> int:
        self._check(self.driver.cuInit(0))
        return self.driver.StandInNewStream(device)

    def copy_later(self, to: int, source: int, size: int, stream: int) -> None:
        addresses = c_void_p(to), c_void_p(source)
        self.driver.StandInCopyLater(*addresses, c_size_t(size), c_void_p(stream))

    def finish(self, stream: int) -> None:
        self._check(self.driver.cuStreamSynchronize(c_void_p(stream)))

    @contextlib.contextmanager
    def capture(self, stream: int) -> Iterator[c_void_p]:
        """Gives a graph, which afterwards holds what was queued meanwhile."""
        graph = c_void_p()
        self._check(self.driver.cuStreamBeginCapture_v2(c_void_p(stream), _GLOBAL_CAPTURE_MODE))
        yield graph
        self._check(self.driver.cuStreamEndCapture(c_void_p(stream), byref(graph)))

    def replay(self, graph: c_void_p, stream: int) -> None:
        self._check(self.driver.cuGraphLaunch(graph, c_void_p(stream)))
        self.finish(stream)

    @staticmethod
    def _check(result: int) -> None:
        if result:
            raise RuntimeError(f"the stand-in driver gave CUDA error {result}")
