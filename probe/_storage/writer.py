"""Writing what one replica records."""

from __future__ import annotations

import collections
import json
import time
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from probe._core.native import load_module
from probe._core.warn import WarnOnce
from probe._storage import chunks
from probe._storage.folder import RunFolder
from probe._storage.log_file import LogFile
from probe._storage.reader import read_parts
from probe._storage.sink import Sink
from probe._storage.sources import Source
from probe._storage.stream import Stream

_CHUNK_SECONDS = 0.9  # just under the longest wait between drains
_CHUNK_ROWS = 100_000
_RECENT_STEPS, _RECENT_CHUNKS = 256, 4
_CHUNKS_BETWEEN_INDEXES = 64  # an index is about as large as one step's records

SeriesKey = tuple[Hashable, str | None]
"""A name, which is read through str() when first written, and a dtype."""


class StreamWriter:
    """Not thread-safe. A series is named by an index into `known_series`.

    A run's replicas share one `folder`; `about["replica"]` says which this is.
    """

    def __init__(
        self,
        folder: RunFolder | None,
        about: dict[str, Any],
        known_series: Sequence[SeriesKey],
        warn: WarnOnce,
    ) -> None:
        self._sink = Sink(LogFile(folder, about.get("replica", 0)) if folder else None, warn)
        self._known_series = known_series
        self._packer = load_module("_core").Packer()
        self._numbers: dict[int, int] = {}  # from the rows' numbering to this stream's
        self._declared: set[int] = set()
        self._tables: list[np.ndarray] = []
        self._steps = self._rows = self._steps_before = 0
        self._summary = Stream(dict(about))
        self._is_index_stale, self._chunks_since_index = True, 0
        self._has_news, self._is_closed = True, False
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
        self._summary.dropped += steps
        self._has_news = True

    def add_findings(self, findings: Iterable[dict[str, Any]]) -> None:
        self._summary.take_notes({"findings": json.loads(json.dumps(list(findings)))})
        self._is_index_stale = True

    def describe(self, about: dict[str, Any]) -> None:
        self._is_index_stale |= self._summary.about | about != self._summary.about
        self._summary.about.update(about)

    def is_due(self) -> bool:
        return time.monotonic() - self._flushed_at >= _CHUNK_SECONDS

    def declare(self, series: Iterable[int]) -> None:
        """Name these series in the run, even if they never have a record."""
        self._declared.update(series)

    def flush(self) -> None:
        self._flushed_at = time.monotonic()
        segments = self._take_segments()
        if self._steps:
            self._is_closed = False
        if self._is_closed:
            if self._is_index_stale or self._has_news or self._sink.is_behind:
                self._write_end()
            return
        self._is_index_stale |= self._sink.catch_up()
        if self._is_index_stale or self._chunks_since_index >= _CHUNKS_BETWEEN_INDEXES:
            self._write_index()
        if self._steps or self._has_news:
            self._write_steps(segments)

    def close(self) -> None:
        """Mark the end, and let go of the log file. Steps that are added later open it again."""
        self.flush()
        if not self._is_closed:
            self._is_closed = True
            self._write_end()

    def _take_segments(self) -> list[bytes]:
        packed = {series: data for series, data in enumerate(self._packer.take()) if data}
        for series in sorted({*packed, *self._declared} - self._numbers.keys()):
            name, dtype = self._known_series[series]
            self._summary.series[len(self._numbers)] = (str(name), dtype)
            self._numbers[series] = len(self._numbers)
            self._is_index_stale = True
        return [packed.get(series, b"") for series in self._numbers] if packed else []

    def _counts(self) -> dict[str, Any]:
        return {"steps_before": self._steps_before, "dropped_so_far": self._summary.dropped}

    def _index(self) -> dict[str, Any]:
        """All that gives the records their meaning."""
        summary = self._summary
        series = [[number, *described] for number, described in summary.series.items()]
        index = {"about": summary.about, "series": series, "findings": summary.findings}
        return {"version": chunks.VERSION, **index, **self._counts()}

    def _write_index(self, **more: bool) -> None:
        # News is written twice, so that no one corrupt chunk can lose it.
        data = chunks.encode(self._index() | more) * (1 + self._is_index_stale)
        self._is_index_stale = self._sink.append(data, self._steps_before) is None
        self._has_news, self._chunks_since_index = False, 0

    def _write_end(self) -> None:
        self._is_index_stale |= self._sink.catch_up()
        self._write_index(end=True)
        self._sink.release()

    def _write_steps(self, segments: list[bytes]) -> None:
        table = np.concatenate([np.zeros(0, chunks.STEP), *self._tables])
        data = chunks.encode(self._counts(), table, segments)
        self._tables, self._steps, self._rows, self._has_news = [], 0, 0, False
        self._steps_before += len(table)
        self._chunks_since_index += 1
        if (part := self._sink.append(data, self._steps_before)) and len(table):
            self._remember(part, data)

    def _remember(self, part: Source, data: bytes) -> None:
        start = part.size - len(data)
        chunk = chunks.decode(
            part, lambda at, n: data[at - start : at - start + n], start, part.size
        )
        assert chunk
        self._recent.append(chunk)
        self._recent_steps += chunk.steps
        while (
            len(self._recent) > _RECENT_CHUNKS
            and self._recent_steps - self._recent[0].steps >= _RECENT_STEPS
        ):
            self._recent_steps -= self._recent.popleft().steps

    def everything(self) -> Stream:
        stream = read_parts(self._sink.parts, self._index())
        stream.is_unfinished = self._is_closed and self._sink.is_behind
        return stream

    def recent(self) -> Stream:
        """The last few hundred steps and few chunks, at a cost that does not grow with the run."""
        summary = self._summary
        described = dict(summary.about), dict(summary.series), list(summary.findings)
        return Stream(*described, summary.dropped, list(self._recent))
