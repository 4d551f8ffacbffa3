"""Finding the blocks that a model repeats, from its layers' paths alone."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Sequence

import numpy as np

from probe._analysis.names import separator
from probe._analysis.reading import stretches

# Not the 2 of conv2d.
_NUMBER = re.compile(r"[_.#-]?\d+(?![a-zA-Z\d])")


def fold(paths: Sequence[str]) -> list[list[int]]:
    """The paths' indices, in groups: the same layer of each repeat of a block is in one."""
    # A block begins where a layer is in another folder than the one before it.
    folders = [path.split(separator(path))[:-1] for path in paths]
    root = [level[0] for level in itertools.takewhile(_are_same, zip(*folders, strict=False))]
    moves = [own != before for before, own in itertools.pairwise([root, *folders])]
    shapes = [(_NUMBER.sub("", path), move) for path, move in zip(paths, moves, strict=True)]
    codes = {shape: code for code, shape in enumerate(shapes)}
    return list(_groups(np.array([codes[shape] for shape in shapes]), 0))


def _are_same(parts: Sequence[str]) -> bool:
    return len(set(parts)) == 1


def _groups(codes: np.ndarray, offset: int) -> Iterator[list[int]]:
    start, stop, period = _longest_repeat(codes)
    if not period:
        yield from ([offset + at] for at in range(len(codes)))
        return
    yield from _groups(codes[:start], offset)
    yield from (list(range(offset + start + at, offset + stop, period)) for at in range(period))
    yield from _groups(codes[stop:], offset + stop)


def _longest_repeat(codes: np.ndarray) -> tuple[int, int, int]:
    """The start, stop and period of the repeat that folds the most away."""
    best, most = (0, 0, 0), 0
    for period in range(1, len(codes) // 2 + 1):
        spans = stretches(codes[period:] == codes[:-period])
        folded = np.diff(spans)[:, 0] // period * period
        if folded.max(initial=0) > most:
            start, most = int(spans[folded.argmax(), 0]), int(folded.max())
            best = start, start + period + most, period
    return best


def pattern(paths: Sequence[str]) -> str:
    """A glob for one group's paths, with a star for each number that differs."""
    mark = separator(paths[0])
    parts = zip(*(path.split(mark) for path in paths), strict=False)
    return mark.join(own[0] if _are_same(own) else _NUMBER.sub("*", max(own)) for own in parts)
