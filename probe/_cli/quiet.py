"""Keeping a command's output to what it has to say."""

from __future__ import annotations

import contextlib
import os
import sys
import tempfile
import warnings
from collections.abc import Iterator
from types import ModuleType


@contextlib.contextmanager
def without_damage_warnings() -> Iterator[None]:
    """For a command that tells of the damage itself."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s)probe: .*run.damage")
        yield


def import_tensorflow() -> ModuleType:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    try:
        with _held_back_stderr():
            import tensorflow as tf

            tf.config.list_physical_devices()
    except ModuleNotFoundError as error:
        if error.name != "tensorflow":
            raise
        raise ImportError("TensorFlow is not installed: pip install tensorflow") from None
    return tf


@contextlib.contextmanager
def _held_back_stderr() -> Iterator[None]:
    """Shows what was written only if there is an exception."""
    with tempfile.TemporaryFile() as held:
        original = os.dup(2)
        os.dup2(held.fileno(), 2)
        try:
            yield
        except BaseException:
            held.seek(0)
            os.write(original, held.read())
            raise
        finally:
            sys.stderr.flush()
            os.dup2(original, 2)
            os.close(original)
