"""The one way to put variables aside, and back."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import tensorflow as tf

from probe._tf.private import accesses

Handles = Mapping[int, tf.Tensor]


def restore(handles: Handles, values: Mapping[int, Any]) -> None:
    """A value that was put out of memory has a `load` method."""
    for key, value in values.items():
        accesses.write(handles[key], value.load() if hasattr(value, "load") else value)


@contextlib.contextmanager
def restoring(handles: Handles, read: Callable[[], Mapping[int, Any]]) -> Iterator[None]:
    """Afterwards the variables hold what `read` gives now."""
    values = read()
    try:
        yield
    finally:
        restore(handles, values)
