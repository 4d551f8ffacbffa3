"""Reading streams from their bytes, past any damage."""

from __future__ import annotations

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from probe._core.text import counted
from probe._storage import chunks, folder
from probe._storage.contents import MOST_REPLICAS, ImpossibleContents, check_steps, parse_notes
from probe._storage.sources import Read, SavedFile, Source
from probe._storage.stream import Stream

# A crash spoils the end of a file, so that much is checked whole. Segments are checked when read.
_CHECKED_TAIL_BYTES = 4 << 20
_SEARCH_BYTES = 1 << 20


class NotALog(ValueError):
    pass


def read_streams(run: Path) -> list[Stream]:
    """Those in one run's folder. They may still be being written."""
    paths, streams, foreign = folder.stream_paths(run), [], []
    for path, replica in paths.items():
        try:
            streams.append(_read_file(path, replica))
        except NotALog as error:
            foreign.append(error)
    if foreign and not streams:
        raise foreign[0]
    streams = streams or [Stream()]
    for fault in foreign:
        streams[0].report(str(fault))

    replicas = [stream.about.get("replica", 0) for stream in streams]
    if len(set(replicas)) < len(replicas):
        raise ImpossibleContents(str(run), "two of its files are of the same replica")
    if recorded := {r for r, stream in zip(replicas, streams, strict=True) if stream.chunks}:
        total = max(max(replicas) + 1, *(stream.about.get("replicas", 1) for stream in streams))
        streams[0].missing_replicas = sorted(set(range(min(total, MOST_REPLICAS))) - recorded)
    return streams


def read_parts(parts: Sequence[Source], notes: dict[str, Any]) -> Stream:
    """A writer's own stream. `notes` say what it should hold, whatever has become of it."""
    reader = _Reader(Stream())
    for part in parts:
        try:
            with part.reading() as read:
                is_signed = read(0, len(chunks.MAGIC)) == chunks.MAGIC
                reader.read_chunks(part, read, chunks.SIGNATURE.size * is_signed)
        except OSError as error:
            reader.damage.append(f"{part.name} cannot be read ({error.strerror or error})")
    reader.take_notes(notes, 0)
    return reader.finish(parts[0].name)


def _read_file(path: Path, replica: int) -> Stream:
    source, reader = SavedFile(path), _Reader(Stream({"replica": replica}))
    with source.reading() as read:
        signature = read(0, chunks.SIGNATURE.size)
        if len(signature) < chunks.SIGNATURE.size and chunks.MAGIC.startswith(signature[:8]):
            reader.damage += [f"{path}: its signature is torn"] * bool(signature)
        else:
            try:
                reader.read_chunks(source, read, chunks.SIGNATURE.size)
            finally:  # A newer format explains whatever looked impossible.
                reader.settle_version(signature, source.name)
    reader.stream.is_unfinished = reader.stream.version >= 2 and not reader.has_ended
    return reader.finish(source.name)


class _Reader:
    def __init__(self, stream: Stream) -> None:
        self.stream, self.has_ended = stream, False
        self.damage: list[str] = []
        self._steps_written = 0
        self._stated_version: int | None = None

    def read_chunks(self, source: Source, read: Read, at: int) -> None:
        size = source.size
        while at < size:
            chunk = chunks.decode(source, read, at, size)
            if chunk is None:
                resume = _next_chunk(source, read, at + 1, size)
                if resume < size or not _is_growing(source, size):
                    self.damage.append(f"{source.name}: bytes {at} to {resume} are torn or corrupt")
                at = resume
                continue
            self._stated_version = self._stated_version or 1
            self.take_notes(parse_notes(chunk.notes, source.name), chunk.steps)
            if chunk.end > size - _CHECKED_TAIL_BYTES and not chunks.body_is_sound(chunk, read):
                span = f"between bytes {at} and {chunk.end}"
                self.damage.append(f"{source.name}: records {span} are corrupt")
            if chunk.steps:
                self.stream.chunks.append(chunk._replace(notes=b""))
            at = chunk.end

    def take_notes(self, notes: dict[str, Any], steps: int) -> None:
        self.stream.take_notes(notes)
        self.has_ended = notes.get("end", False)
        self._steps_written = max(self._steps_written, notes.get("steps_before", 0) + steps)
        self._stated_version = notes.get("version", self._stated_version)

    def settle_version(self, signature: bytes, name: str) -> None:
        """The signature has no checksum, so the version that the chunks state can correct it."""
        magic, signed = chunks.SIGNATURE.unpack(signature.ljust(chunks.SIGNATURE.size, b"\0"))
        version, stated = signed, self._stated_version
        is_readable = magic == chunks.MAGIC and signed > 0
        if not is_readable and not stated:
            raise NotALog(f"{name} is not a probe run: its signature is wrong")
        if stated and (not is_readable or (stated > 1 and (signed ^ stated).bit_count() == 1)):
            version = stated
            self.damage.append(f"{name}: its signature is corrupt")
        if version > chunks.VERSION:
            raise ValueError(
                f"{name} has format version {version}, newer than this probe reads "
                f"({chunks.VERSION}); upgrade tf-numerics-probe"
            )
        self.stream.version = version

    def finish(self, name: str) -> Stream:
        steps = self.stream.step_table()
        check_steps(steps, name)
        if (lost := self._steps_written - len(steps)) > 0:
            self.stream.dropped += lost
            self.damage.insert(0, f"{name} lacks {counted(lost, 'step')} that had been recorded")
        for damage in self.damage:
            self.stream.report(damage)
        return self.stream


def _next_chunk(source: Source, read: Read, at: int, size: int) -> int:
    for start in range(at, size, _SEARCH_BYTES):
        block = read(start, _SEARCH_BYTES + len(chunks.CHUNK_MARK) - 1)
        found = -1
        while (found := block.find(chunks.CHUNK_MARK, found + 1)) >= 0:
            if chunks.decode(source, read, start + found, size):
                return start + found
    return size


def _is_growing(source: Source, size: int) -> bool:
    """A chunk that is being written looks torn for a moment."""
    if isinstance(source, SavedFile):
        time.sleep(0.05)
    return source.size != size
