"""Reading what one replica recorded."""

from __future__ import annotations

import itertools
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from probe._core import record
from probe._core.native import load_module
from probe._core.warn import warn
from probe._storage import chunks
from probe._storage.chunks import Chunk
from probe._storage.sources import Read, SavedFile, Source

# A crash spoils the end of a file, so that much is checked whole. Segments are checked when read.
_CHECKED_TAIL_BYTES = 4 << 20
_SEARCH_BYTES = 1 << 20


@dataclass
class Stream:
    about: dict[str, Any] = field(default_factory=dict)
    series: dict[int, tuple[str, str | None]] = field(default_factory=dict)
    """Each series' name and dtype. A variable with no gradient has no dtype."""
    findings: list[dict[str, Any]] = field(default_factory=list)
    dropped: int = 0
    chunks: list[Chunk] = field(default_factory=list)
    damage: list[str] = field(default_factory=list)
    version: int = field(default_factory=lambda: chunks.VERSION)

    def take_notes(self, notes: dict[str, Any]) -> None:
        self.about.update(notes.get("about", {}))
        self.series.update((n, (name, dtype)) for n, name, dtype in notes.get("series", ()))
        self.findings += notes.get("findings", ())
        self.dropped += notes.get("dropped", 0)

    def step_table(self) -> np.ndarray:
        return np.frombuffer(b"".join(chunk.step_table for chunk in self.chunks), chunks.STEP)

    def records(self, series: int) -> tuple[np.ndarray, np.ndarray]:
        """A series' records, and their positions in `step_table()`."""
        segments, starts, position = [], [], 0
        for source, group in itertools.groupby(self.chunks, lambda chunk: chunk.source):
            with source.reading() as read:
                for chunk in group:
                    segment = chunks.segment(chunk, read, series)
                    if segment is None:
                        name = self.series[series][0]
                        self.report(f"{source.name}: some records of {name!r} are corrupt")
                    elif segment:
                        segments.append(segment)
                        starts.append(position)
                    position += chunk.steps
        positions, records = load_module("_core").unpack(segments, self.version, starts, position)
        return positions, records.reshape(-1, record.WIDTH)

    def report(self, damage: str) -> None:
        if damage not in self.damage:
            self.damage.append(damage)
            warn(f"{damage}; the rest of the run is kept")


def read_stream(sources: Sequence[Source]) -> Stream:
    """The first source has the signature; the others go on where the last left off."""
    stream = Stream()
    for index, source in enumerate(sources):
        size = source.size
        with source.reading() as read:
            at = 0 if index else _check_signature(stream, source, read)
            while at < size:
                at = _read_chunk(stream, source, read, at, size)
    return stream


def _check_signature(stream: Stream, source: Source, read: Read) -> int:
    """The offset of the first chunk."""
    signature = read(0, chunks.SIGNATURE.size)
    if not chunks.MAGIC.startswith(signature[: len(chunks.MAGIC)]):
        raise ValueError(f"{source.name} is not a probe run: its signature is wrong")
    if len(signature) < chunks.SIGNATURE.size:
        return 0
    _, version = chunks.SIGNATURE.unpack(signature)
    if version > chunks.VERSION:
        raise ValueError(
            f"{source.name} has format version {version}, newer than this probe reads "
            f"({chunks.VERSION}); upgrade tf-numerics-probe"
        )
    stream.version = version
    return len(signature)


def _read_chunk(stream: Stream, source: Source, read: Read, at: int, size: int) -> int:
    """Add the chunk at this offset to the stream, and give the offset of the next."""
    if decoded := chunks.decode(source, read, at, size):
        chunk, notes = decoded
        stream.take_notes(notes)
        if chunk.end > size - _CHECKED_TAIL_BYTES and not chunks.body_is_sound(chunk, read):
            stream.report(f"{source.name}: records between bytes {at} and {chunk.end} are corrupt")
        if chunk.steps:
            stream.chunks.append(chunk)
        return chunk.end
    resume = _next_chunk(source, read, at + 1, size)
    if resume < size or not _is_growing(source, size):
        stream.report(f"{source.name}: bytes {at} to {resume} are torn or corrupt")
    return resume


def _next_chunk(source: Source, read: Read, at: int, size: int) -> int:
    while at < size:
        found = read(at, _SEARCH_BYTES + len(chunks.CHUNK_MARK)).find(chunks.CHUNK_MARK)
        if found >= 0 and chunks.decode(source, read, at + found, size):
            return at + found
        at += found + 1 if found >= 0 else _SEARCH_BYTES
    return size


def _is_growing(source: Source, size: int) -> bool:
    """A chunk that is being written looks torn for a moment."""
    if isinstance(source, SavedFile):
        time.sleep(0.05)
    return source.size != size
