"""Writing what one replica records."""

from __future__ import annotations

import collections
import dataclasses
import os
import tempfile
import time
from collections.abc import Hashable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from probe._core.native import load_module
from probe._core.warn import WarnOnce
from probe._storage import chunks
from probe._storage.sources import GrowingFile, Memory
from probe._storage.stream import Stream, read_stream

_CHUNK_SECONDS = 0.9  # just under the longest wait between drains
_CHUNK_ROWS = 100_000
_MEMORY_BYTES = 4 << 20
_RECENT_STEPS, _RECENT_CHUNKS = 256, 4

SeriesKey = tuple[Hashable, str | None]
"""A name, which is read through str() when first written, and a dtype."""


class Sink:
    """Appends to the log file; failing that, to memory and then to a temporary file."""

    def __init__(self, path: Path | None, warn: WarnOnce) -> None:
        self._warn = warn
        self.parts: list[GrowingFile | Memory] = []
        signature = chunks.SIGNATURE.pack(chunks.MAGIC, chunks.VERSION)
        if path is not None:
            try:
                flags = os.O_RDWR | os.O_CREAT | os.O_EXCL
                log = GrowingFile(os.open(path, flags, 0o666), str(path))
                log.append(signature)
                self.parts.append(log)
            except OSError as error:
                warn_unwritable(warn, path, error)
        if not self.parts:
            self.parts.append(Memory())
            self.parts[0].append(signature)

    def append(self, data: bytes) -> bool:
        """Add `data` to the last part. False if there is nowhere left to put it."""
        try:
            if isinstance(self.parts[-1], Memory) and self.parts[-1].size > _MEMORY_BYTES:
                descriptor, name = tempfile.mkstemp(prefix="probe-")
                os.unlink(name)
                self.parts.append(GrowingFile(descriptor, name))
            self.parts[-1].append(data)
        except OSError as error:
            warn_unwritable(self._warn, self.parts[-1].name, error)
            if any(isinstance(part, Memory) for part in self.parts):
                return False
            self.parts.append(Memory())
            self.parts[-1].append(data)
        return True


def warn_unwritable(warn: WarnOnce, where: object, error: OSError) -> None:
    warn(
        "write",
        f"cannot write to {where} ({error.strerror or error}); training goes on. history() keeps "
        "the steps while there is temporary space, and counts the rest in run.dropped",
    )


class StreamWriter:
    """Not thread-safe. A series is named by an index into `known_series`."""

    def __init__(
        self,
        path: Path | None,
        about: dict[str, Any],
        known_series: Sequence[SeriesKey],
        warn: WarnOnce,
    ) -> None:
        self._sink = Sink(path, warn)
        self._known_series = known_series
        self._packer = load_module("_core").Packer()
        self._numbers: dict[int, int] = {}  # from the rows' numbering to this stream's
        self._notes: dict[str, Any] = {"about": dict(about)}
        self._declared: set[int] = set()
        self._tables: list[np.ndarray] = []
        self._steps = self._rows = 0
        self._summary = Stream()
        self._recent: collections.deque[chunks.Chunk] = collections.deque()
        self._recent_steps = 0
        self.flush()

    def add_steps(
        self,
        table: np.ndarray,
        rows: np.ndarray,
        series: np.ndarray,
        begins: list[int],
        ends: list[int],
    ) -> None:
        """Step i has the records `rows[begins[i]:ends[i]]`."""
        self._packer.add_steps(self._steps, rows, series, begins, ends)
        self._tables.append(table)
        self._steps += len(table)
        self._rows += sum(ends) - sum(begins) + len(table)
        if self._rows >= _CHUNK_ROWS:
            self.flush()

    def add_dropped(self, steps: int) -> None:
        self._notes["dropped"] = self._notes.get("dropped", 0) + steps

    def add_findings(self, findings: Iterable[dict[str, Any]]) -> None:
        self._notes.setdefault("findings", []).extend(findings)

    def describe(self, about: dict[str, Any]) -> None:
        if about.items() - self._summary.about.items():
            self._notes.setdefault("about", {}).update(about)

    def is_due(self) -> bool:
        return time.monotonic() - self._flushed_at >= _CHUNK_SECONDS

    def declare(self, series: Iterable[int]) -> None:
        """Name these series in the run, even if they never have a record."""
        self._declared.update(series)

    def flush(self) -> None:
        self._flushed_at = time.monotonic()
        packed = {series: data for series, data in enumerate(self._packer.take()) if data}
        for series in sorted({*packed, *self._declared} - self._numbers.keys()):
            self._numbers[series] = len(self._numbers)
            name, dtype = self._known_series[series]
            entry = [self._numbers[series], str(name), dtype]
            self._notes.setdefault("series", []).append(entry)
        if not self._steps and not self._notes:
            return
        table = np.concatenate([np.zeros(0, chunks.STEP), *self._tables])
        self._tables, self._steps, self._rows = [], 0, 0
        segments = [packed.get(series, b"") for series in self._numbers] if packed else []
        data = chunks.encode(self._notes, table, segments)
        if self._sink.append(data):
            self._summary.take_notes(self._notes)
            self._notes = {}
            self._remember(len(data))
        else:
            self.add_dropped(len(table))

    def close(self) -> None:
        self.flush()

    def _remember(self, length: int) -> None:
        part = self._sink.parts[-1]
        with part.reading() as read:
            decoded = chunks.decode(part, read, part.size - length, part.size)
        if decoded and decoded[0].steps:
            self._recent.append(decoded[0])
            self._recent_steps += decoded[0].steps
            while (
                len(self._recent) > _RECENT_CHUNKS
                and self._recent_steps - self._recent[0].steps >= _RECENT_STEPS
            ):
                self._recent_steps -= self._recent.popleft().steps

    def everything(self) -> Stream:
        stream = read_stream(self._sink.parts)
        stream.take_notes(self._notes)
        return stream

    def recent(self) -> Stream:
        """The last few hundred steps and few chunks, at a cost that does not grow with the run."""
        series = dict(self._summary.series)
        return dataclasses.replace(self._summary, series=series, chunks=list(self._recent))
