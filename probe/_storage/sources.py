"""Where a stream's bytes can be read from."""

from __future__ import annotations

import contextlib
import os
import tempfile
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Protocol

Read = Callable[[int, int], bytes]
"""Takes an offset and a length; gives fewer bytes only at the end."""

IDENTITY = slice(48, 64)
"""The bytes that tell one log from another: from version 2 on, its random id."""
_COPY_BYTES, _MEMORY_BYTES = 1 << 20, 4 << 20


class Source(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def size(self) -> int: ...

    def reading(self) -> contextlib.AbstractContextManager[Read]: ...


class OpenFile:
    """A descriptor, which is closed once no thread refers to this."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        # Not at exit, when the last steps have yet to be written.
        weakref.finalize(self, os.close, descriptor).atexit = False

    def read(self, offset: int, length: int) -> bytes:
        return os.pread(self.descriptor, length, offset)

    def write(self, offset: int, data: bytes) -> None:
        written = 0
        while written < len(data):
            written += os.pwrite(self.descriptor, data[written:], offset + written)

    def copy(self, offset: int, read: Read, length: int) -> None:
        for at in range(0, length, _COPY_BYTES):
            self.write(offset + at, read(at, min(_COPY_BYTES, length - at)))

    def identity(self) -> bytes:
        return self.read(0, IDENTITY.stop)[IDENTITY]


class SavedFile:
    """Opened only while it is read, so that any number of runs can be loaded."""

    def __init__(self, path: Path, identity: bytes = b"") -> None:
        self.name = str(path)
        self._path, self._identity = path.absolute(), identity

    @property
    def size(self) -> int:
        return self._path.stat().st_size

    @contextlib.contextmanager
    def reading(self) -> Iterator[Read]:
        file = OpenFile(os.open(self._path, os.O_RDONLY))
        identity = file.identity()
        if not identity.startswith(self._identity):
            raise FileNotFoundError(f"{self.name} has been replaced since its run was opened")
        self._identity = identity
        yield file.read


class Scratch:
    """Bytes that have no log file to go to: in memory, and past a few MB in a temporary file."""

    name = "memory"

    def __init__(self) -> None:
        self.size = 0
        self._memory = bytearray()
        self._file: OpenFile | None = None

    def append(self, data: bytes) -> None:
        if len(self._memory) <= _MEMORY_BYTES:
            self._memory += data
        else:
            if self._file is None:
                descriptor, name = tempfile.mkstemp(prefix="probe-")
                self._file = OpenFile(descriptor)
                os.unlink(name)
            self._file.write(self.size - len(self._memory), data)
        self.size += len(data)

    def read(self, offset: int, length: int) -> bytes:
        data = bytes(self._memory[offset : offset + length])
        if self._file and len(data) < length:
            data += self._file.read(offset + len(data) - len(self._memory), length - len(data))
        return data

    def reading(self) -> contextlib.AbstractContextManager[Read]:
        return contextlib.nullcontext(self.read)
