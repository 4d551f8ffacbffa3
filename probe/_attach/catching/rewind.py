"""Putting the variables back as they were before a call in a journal, for a while."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator

import tensorflow as tf

from probe._attach.catching.journal import Entry, Journal
from probe._attach.catching.store import Values, loaded
from probe._tf import snapshots
from probe._tf.private import accesses


@contextlib.contextmanager
def rewound(
    journal: Journal, index: int, rerun: Callable[[Entry], object], guarded: Collection[int]
) -> Iterator[int]:
    """Goes back to entry `index`, or to an earlier one that made a `guarded` variable non-finite.

    Gives the index that it went to. Afterwards every variable is as it was.
    """
    with snapshots.restoring(journal.handles, journal.read):
        yield _go_back(journal, index, rerun, guarded)


def _go_back(
    journal: Journal, index: int, rerun: Callable[[Entry], object], guarded: Collection[int]
) -> int:
    entries = list(journal.entries)
    whole = [i for i, entry in enumerate(entries[: index + 1]) if entry.is_snapshot]
    sound = (i for i in reversed(whole) if not is_ruined(entries[i].values, guarded))
    at = next(sound, None)
    if at is None:
        at, guarded = whole[-1], ()
    before = entries[at].values
    while at < index and not entries[at + 1].is_snapshot:
        snapshots.restore(journal.handles, before)
        rerun(entries[at])
        after = accesses.read_all(journal.handles)
        if is_ruined(after, guarded):
            break
        at, before = at + 1, after | entries[at + 1].values
    snapshots.restore(journal.handles, before)
    return at


def is_ruined(values: Values, guarded: Collection[int]) -> bool:
    floats = (v for key, v in values.copy().items() if key in guarded and v.dtype.is_floating)
    return not all(tf.reduce_all(tf.math.is_finite(loaded(value))) for value in floats)
