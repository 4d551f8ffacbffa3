"""Pairing the tensors of two runs whose names need not be the same."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence

from probe._core.roles import path_of, role_of

_NUMBERING = re.compile(r"(_\d+)?(#\d+)?$")


def match(
    a: Sequence[str], b: Sequence[str], size_a: Callable[[str], int], size_b: Callable[[str], int]
) -> dict[str, str]:
    """For each name of `a` that has one, its partner in `b`."""
    pairs: dict[str, str] = {}
    for role in dict.fromkeys(map(role_of, a)):
        left, right = ([name for name in side if role_of(name) is role] for side in (a, b))
        pairs |= by_name(left, right)
        taken = set(pairs.values())
        left, right = [n for n in left if n not in pairs], [n for n in right if n not in taken]
        # Unnamed lists, or layers that were renamed: the same sizes in the same order.
        if len(left) == len(right) and all(
            size_a(one) == size_b(other) for one, other in zip(left, right, strict=True)
        ):
            pairs.update(zip(left, right, strict=True))
    return {name: pairs[name] for name in a if name in pairs}


def by_name(left: list[str], right: list[str]) -> dict[str, str]:
    """Keras numbers layers through a process, so dense_1 may be another run's dense or dense_7."""
    if set(left) == set(right):
        return {name: name for name in left}
    pairs: dict[str, str] = {}
    # By the whole path first, then by less of it: Keras 2 leaves the model's name out.
    for depth in (0, 2):
        taken = set(pairs.values())
        ours = _groups([name for name in left if name not in pairs], depth)
        theirs = _groups([name for name in right if name not in taken], depth)
        for key, group in ours.items():
            others = theirs.get(key, [])
            if set(group) <= set(others) or set(others) <= set(group):
                pairs.update((name, name) for name in group if name in others)
            elif len(group) == len(others):
                pairs.update(zip(group, others, strict=True))
    return pairs


def _groups(tensors: list[str], depth: int) -> dict[tuple[str, ...], list[str]]:
    groups: dict[tuple[str, ...], list[str]] = {}
    for name in tensors:
        key = tuple(unnumbered(path_of(name)).split("/")[-depth:])
        groups.setdefault(key, []).append(name)
    return groups


def unnumbered(path: str) -> str:
    return "/".join(_NUMBERING.sub("", part) for part in path.split("/"))
