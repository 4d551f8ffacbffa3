"""A ring that the native library owns (csrc/ring)."""

from __future__ import annotations

from typing import Any

from probe._core import formats, record
from probe._core.native import load_module
from probe._recording.ring import Rows
from probe._recording.sites import Site


class NativeRing:
    """Each framework adds its way to `wait` for the device."""

    waits_by_thread = False
    keeps_order = False
    """As `Recorder` has it, once the ring has been opened."""

    def __init__(self, capacity: int, *, on_gpu: bool) -> None:
        self.capacity, self.is_on_gpu = capacity, on_gpu
        self._ring = load_module("_core").Ring(on_gpu)

    def open(self, limits: tuple[int, ...], every: int, *, is_drained: bool = True) -> None:
        """With no thread to drain it, no step waits, and it keeps only its latest rows."""
        self.keeps_order = formats.has_blocks(limits)
        self._ring.open(limits, every, self.capacity, is_drained)

    def set_step(self, run: int, step: int) -> None:
        self._ring.set_step(run, step)

    def unread(self) -> int:
        return self._ring.unread()

    def take(self) -> Rows:
        rows, tags, lost_before = self._ring.take()
        return Rows(rows.reshape(-1, record.WIDTH), tags, lost_before, self._ring.take_complaint())

    def wait(self) -> None:
        raise NotImplementedError

    def close(self) -> None:
        self._ring.close()
        self.wait()
        self._ring.release()

    def connect(self, site: Site, **options: Any) -> Any:
        """The native site, whose `id` an op holds. It records for as long as it is kept."""
        return load_module("_core").Site(self._ring, **vars(site), **options)
