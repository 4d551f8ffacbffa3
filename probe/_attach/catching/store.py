"""Where copies of variables are kept: in memory while all that is kept fits, and else on disk."""

from __future__ import annotations

import os
import shutil
import tempfile
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, TypeAlias

import numpy as np
import tensorflow as tf

from probe._tf.private.call_log import bytes_of
from probe._tf.private.functions import read_only_array

MEMORY_BOUND = 4 << 30
"""For all the steps that a process watches."""
_LARGEST_READ = 1 << 30  # Linux gives under 2 GiB at once


class _File:
    """It has no name, so that not even a crash leaves it behind."""

    def __init__(self, folder: Path | None) -> None:
        self.stream = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        weakref.finalize(self, self.stream.close).atexit = False


class OnDisk:
    def __init__(self, file: _File, tensor: tf.Tensor) -> None:
        array = np.asarray(read_only_array(tensor))
        self.dtype, self.size = tensor.dtype, array.nbytes
        self._file, self._offset, self._shape = file, file.stream.tell(), array.shape
        file.stream.write(array.reshape(-1).view(np.uint8).data)
        file.stream.flush()

    def load(self) -> tf.Tensor:
        array = np.empty(self._shape, self.dtype.as_numpy_dtype)
        raw, done = array.reshape(-1).view(np.uint8), 0
        while done < self.size:
            part = raw[done : done + _LARGEST_READ].data
            if not (count := os.preadv(self._file.stream.fileno(), [part], self._offset + done)):
                raise OSError("a snapshot on disk is cut short")
            done += count
        with tf.device("/CPU:0"):
            return tf.constant(array)


Value: TypeAlias = tf.Tensor | OnDisk
Values = dict[int, Value]
"""By the id of a variable's handle."""


def loaded(value: Value) -> tf.Tensor:
    return value.load() if isinstance(value, OnDisk) else value


def size_of(value: Value) -> int:
    return value.size if isinstance(value, OnDisk) else bytes_of(value)


class Store:
    journals: ClassVar[weakref.WeakSet[Any]] = weakref.WeakSet()

    def __init__(self, folder: Path | None) -> None:
        """A run's own `folder` is the better place, since the temporary one may be memory."""
        self._folder = folder

    def room(self) -> int:
        return MEMORY_BOUND - sum(journal.memory for journal in list(self.journals))

    def to_disk(self, values: Mapping[int, Value]) -> Values:
        """The file lasts as long as any of them."""
        folder = self._folder if self._folder and self._folder.is_dir() else None
        size = sum(size_of(value) for value in values.values() if not _stays(value))
        place = folder or tempfile.gettempdir()
        if 2 * size > shutil.disk_usage(place).free:  # the user's next checkpoint comes first
            raise OSError(f"a snapshot of {size / 2**30:.1f} GiB would leave {place} too full")
        file = _File(folder)
        return {
            key: value if _stays(value) else OnDisk(file, value) for key, value in values.items()
        }


def _stays(value: Value) -> bool:
    return isinstance(value, OnDisk) or value.dtype in (tf.string, tf.variant)
