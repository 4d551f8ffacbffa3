"""One replica's file, kept at its path whatever happens to the disk or the folder."""

from __future__ import annotations

import contextlib
import os
import secrets
from pathlib import Path

from probe._storage import chunks
from probe._storage.folder import RunFolder
from probe._storage.sources import OpenFile, Read, SavedFile


class LogFile:
    """Bytes keep their offsets for good, so that a `Run` opened earlier reads no others in their
    place. What has been lost is left as a hole, which a reader takes for damage.
    """

    def __init__(self, folder: RunFolder, replica: int) -> None:
        self._folder, self._replica = folder, replica
        self._id = secrets.token_hex(8)
        self._path = folder.logdir
        self._file: OpenFile | None = None
        self._has_head = False
        self.size = len(chunks.head(self._id, 0))

    @property
    def name(self) -> str:
        return str(self._path)

    def repair(self) -> bool:
        """Make the file at the path this one, of this size. True if it may have lost bytes."""
        path = self._folder.stream_path(self._replica)
        if self._file is None or not _is_at(self._file, path):
            self._move_to(path)
        assert self._file
        if self._has_head and os.fstat(self._file.descriptor).st_size == self.size:
            return False
        self._file.write(0, chunks.head(self._id, 0))
        os.ftruncate(self._file.descriptor, self.size)
        self._has_head = True
        return True

    def _move_to(self, path: Path) -> None:
        while (file := self._claim(path)) is None:
            self._folder.abandon()
            path = self._folder.stream_path(self._replica)
        former, self._file, self._path = self._file, file, path
        # A log may be deleted to make room, so it is let go even if it cannot be copied.
        with contextlib.suppress(OSError):
            if former:
                file.copy(0, former.read, self.size)

    def _claim(self, path: Path) -> OpenFile | None:
        """A new file, or this log's own. None if the path has become something else's."""
        try:
            return OpenFile(os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666))
        except FileExistsError:
            if not path.is_file():
                return None
        file = OpenFile(os.open(path, os.O_RDWR))
        return file if file.identity() == self._id.encode() else None

    def append(self, read: Read, length: int) -> None:
        """All or nothing. Call `repair` first."""
        assert self._file
        try:
            self._file.copy(self.size, read, length)
        except OSError:
            with contextlib.suppress(OSError):
                os.ftruncate(self._file.descriptor, self.size)
            raise
        self.size += length

    def note_steps(self, count: int) -> None:
        """Say in the head how many steps there should be. That needs no room on a full disk."""
        if self._file:
            with contextlib.suppress(OSError):
                self._file.write(0, chunks.head(self._id, count))

    def release(self) -> None:
        """Give up the descriptor until the next `repair`."""
        self._file = None

    def reading(self) -> contextlib.AbstractContextManager[Read]:
        if file := self._file:
            return contextlib.nullcontext(file.read)
        return SavedFile(self._path, self._id.encode()).reading()


def _is_at(file: OpenFile, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(file.descriptor), path.stat())
    except OSError:
        return False
