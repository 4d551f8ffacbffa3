"""The bytes of a stream: a signature, then chunks."""

from __future__ import annotations

import itertools
import json
import struct
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from probe._storage.sources import Read, Source

VERSION = 3
SIGNATURE = struct.Struct("<8sI")
MAGIC = b"PROBERUN"
CHUNK_MARK = b"CHNK"

STEP = np.dtype([("step", "<i8"), ("loss", "<f8"), ("loss_scale", "<f8"), ("flags", "u1")])
NONFINITE_GRADIENT, OPTIMIZER_SKIPS, HAS_LOSS, RESTATES = 1, 2, 4, 8

_PREFIX = struct.Struct("<4sI")  # the mark, and the checksum of the sizes, notes and steps
_SIZES = struct.Struct("<5I")  # notes' bytes, steps, series, body's bytes; the body's checksum
_SPAN = struct.Struct("<2I")


class Chunk(NamedTuple):
    source: Source
    notes: bytes
    step_table: bytes
    series: int
    body: int
    end: int
    body_checksum: int

    @property
    def steps(self) -> int:
        return len(self.step_table) // STEP.itemsize


def head(log_id: str, steps: int) -> bytes:
    """The signature and the first chunk, which are of one size whatever `steps` is."""
    notes = f'{{"id": "{log_id}", "version": {VERSION}, "steps_before": {steps:19}}}'
    return SIGNATURE.pack(MAGIC, VERSION) + _encode(notes, b"", [])


def encode(
    notes: dict[str, Any], steps: np.ndarray | None = None, segments: Sequence[bytes] = ()
) -> bytes:
    """`segments` is indexed by series, and is empty where a series has no record."""
    return _encode(json.dumps(notes), b"" if steps is None else steps.tobytes(), segments)


def _encode(notes: str, steps: bytes, segments: Sequence[bytes]) -> bytes:
    sealed = [data and data + _seal(data, series) for series, data in enumerate(segments)]
    offsets = itertools.accumulate(map(len, sealed), initial=4 * (len(sealed) + 1))
    body = np.fromiter(offsets, "<u4").tobytes() + b"".join(sealed)
    counts = len(notes), len(steps) // STEP.itemsize, len(sealed), len(body)
    checked = _SIZES.pack(*counts, zlib.crc32(body)) + notes.encode() + steps
    return _PREFIX.pack(CHUNK_MARK, zlib.crc32(checked)) + checked + body


def decode(source: Source, read: Read, at: int, size: int) -> Chunk | None:
    """The chunk at this offset; None if it is torn or its head is corrupt."""
    fixed = read(at, _PREFIX.size + _SIZES.size)
    if len(fixed) < _PREFIX.size + _SIZES.size:
        return None
    mark, checksum = _PREFIX.unpack_from(fixed)
    text_bytes, steps, series, body_bytes, body_checksum = _SIZES.unpack_from(fixed, _PREFIX.size)
    rest_bytes = text_bytes + steps * STEP.itemsize
    body = at + len(fixed) + rest_bytes
    if mark != CHUNK_MARK or body + body_bytes > size:
        return None
    rest = read(at + len(fixed), rest_bytes)
    if len(rest) < rest_bytes or zlib.crc32(rest, zlib.crc32(fixed[_PREFIX.size :])) != checksum:
        return None
    notes, table = rest[:text_bytes], rest[text_bytes:]
    return Chunk(source, notes, table, series, body, body + body_bytes, body_checksum)


def body_is_sound(chunk: Chunk, read: Read) -> bool:
    return zlib.crc32(read(chunk.body, chunk.end - chunk.body)) == chunk.body_checksum


def segment(chunk: Chunk, read: Read, series: int) -> bytes | None:
    """One series' packed records; None if they are corrupt."""
    if series >= chunk.series:
        return b""
    span = read(chunk.body + 4 * series, _SPAN.size)
    if len(span) < _SPAN.size:
        return None
    start, stop = _SPAN.unpack(span)
    first, last = 4 * (chunk.series + 1), chunk.end - chunk.body
    # An empty segment has no checksum. A wrong offset shows in its neighbour's, or here.
    is_adrift = (series == 0 and start != first) or (series == chunk.series - 1 and stop != last)
    if is_adrift or not first <= start <= stop <= last:
        return None
    sealed = read(chunk.body + start, stop - start)
    data = sealed[:-4]
    return data if start == stop or sealed[-4:] == _seal(data, series) else None


def _seal(data: bytes, series: int) -> bytes:
    return zlib.crc32(data, series).to_bytes(4, "little")
