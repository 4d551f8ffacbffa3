"""Where a stream's bytes can be: a file, or memory."""

from __future__ import annotations

import contextlib
import os
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path

Read = Callable[[int, int], bytes]
"""Takes an offset and a length; gives fewer bytes only at the end."""


class SavedFile:
    """Opened only while it is read, so that any number of runs can be loaded."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self.name = str(path)

    @property
    def size(self) -> int:
        return self.path.stat().st_size

    @contextlib.contextmanager
    def reading(self) -> Iterator[Read]:
        with open(self.path, "rb") as file:
            yield _reader(file.fileno())


class GrowingFile:
    """Takes over a descriptor, and keeps it while any `Run` may still read it."""

    def __init__(self, descriptor: int, name: str) -> None:
        self._descriptor = descriptor
        self.name = name
        self.size = 0
        # Not at exit, when the last steps have yet to be written.
        weakref.finalize(self, os.close, descriptor).atexit = False

    def append(self, data: bytes) -> None:
        written = 0
        try:
            while written < len(data):
                written += os.pwrite(self._descriptor, data[written:], self.size + written)
        except OSError:
            with contextlib.suppress(OSError):
                os.ftruncate(self._descriptor, self.size)
            raise
        self.size += written

    @contextlib.contextmanager
    def reading(self) -> Iterator[Read]:
        yield _reader(self._descriptor)


class Memory:
    name = "memory"

    def __init__(self) -> None:
        self._data = bytearray()

    @property
    def size(self) -> int:
        return len(self._data)

    def append(self, data: bytes) -> None:
        self._data += data

    @contextlib.contextmanager
    def reading(self) -> Iterator[Read]:
        yield lambda offset, length: bytes(self._data[offset : offset + length])


def _reader(descriptor: int) -> Read:
    return lambda offset, length: os.pread(descriptor, length, offset)


Source = SavedFile | GrowingFile | Memory
