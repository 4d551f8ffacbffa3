"""What a log may hold. A checksum shows only that bytes are as they were written."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any

import numpy as np

from probe._core.formats import MAX, SOURCES, TARGET_NAMES
from probe._findings.kinds import SEVERITIES
from probe._storage.chunks import RESTATES

Check = Callable[[Any], bool]
_MOST = 2**62
MOST_REPLICAS = 2**16


class ImpossibleContents(ValueError):
    def __init__(self, source: str, what: str) -> None:
        super().__init__(f"{source} is not a valid probe run: {what}")


def _whole(limit: int) -> Check:
    return lambda value: type(value) is int and 0 <= value < limit


def _one_of(*choices: object) -> Check:
    return lambda value: value in choices


def _is_text(value: Any) -> bool:
    return isinstance(value, str)


def _is_number(value: Any) -> bool:
    return type(value) is float or (type(value) is int and abs(value) < _MOST)


def _list_of(check: Check) -> Check:
    return lambda value: isinstance(value, list) and all(map(check, value))


def _tuple_of(*checks: Check) -> Check:
    return lambda value: (
        isinstance(value, list)
        and len(value) == len(checks)
        and all(check(item) for check, item in zip(checks, value, strict=True))
    )


def _optional(check: Check) -> Check:
    return lambda value: value is None or check(value)


def _object_of(required: dict[str, Check], **optional: Check) -> Check:
    return lambda value: (
        isinstance(value, dict)
        and required.keys() <= value.keys()
        and all(check(value[key]) for key, check in (required | optional).items() if key in value)
    )


_is_step = _optional(lambda value: type(value) is int and abs(value) < _MOST)
_is_symptom = _object_of({"harm": _is_text}, text=_is_text, earliest=_is_step, latest=_is_step)
_is_finding = _object_of(
    {"severity": _one_of(*SEVERITIES)}
    | dict.fromkeys(("kind", "where", "message", "fix"), _is_text),
    step=_is_step,
    verified=_one_of(True, False),
    symptom=lambda value: not isinstance(value, dict) or _is_symptom(value),
)

# Keys that are not here are a later release's, and are ignored.
_NOTES: dict[str, Check] = {
    "version": _whole(2**32),
    "about": lambda value: isinstance(value, dict),
    "series": _list_of(
        _tuple_of(_whole(2**31), _is_text, _one_of(None, *(s.name for s in SOURCES)))
    ),
    "findings": _list_of(_is_finding),
    "steps_before": _whole(_MOST),
    "dropped_so_far": _whole(_MOST),
    "dropped": _whole(_MOST),
    "end": _one_of(True, False),
}
_ABOUT: dict[str, Check] = {
    "target": _one_of(*TARGET_NAMES),
    "scale": _one_of(MAX),
    "label": _is_text,
    "job": _is_text,
    "first_step": _whole(_MOST),
    "optimizer": _object_of(
        {},
        kind=_is_text,
        **dict.fromkeys(("learning_rate", "last_learning_rate", "epsilon", "beta_2"), _is_number),
        weight_size=_is_number,
    ),
    "ops_are_measured": _one_of(True, False),
    "framework": _is_text,
    "compute_dtype": _optional(_is_text),
    "scale_is_measured": _one_of(True, False),
    "layers": _list_of(_tuple_of(_is_text, _is_text)),
    "clips_gradients": _one_of(True, False),
    "replicas_are_copies": _one_of(True, False),
    "replicas_are_shards": _one_of(True, False),
    "replica": _whole(MOST_REPLICAS),
    "replicas": _whole(MOST_REPLICAS + 1),
}


def parse_notes(text: bytes, source: str) -> dict[str, Any]:
    try:
        notes = json.loads(text or b"{}")
    except (ValueError, RecursionError):
        notes = None
    if not isinstance(notes, dict):
        raise ImpossibleContents(source, "a chunk's notes are not a JSON object")
    _check(notes, _NOTES, source)
    _check(notes.get("about", {}), _ABOUT, source)
    return notes


def _check(fields: dict[str, Any], checks: dict[str, Check], source: str) -> None:
    for key, value in fields.items():
        if key in checks and not checks[key](value):
            raise ImpossibleContents(source, f"its {key} cannot be {ascii(value)[:80]}")


def check_steps(table: np.ndarray, source: str) -> None:
    steps, is_new = table["step"], table["flags"][1:] & RESTATES == 0
    if ((steps < 0) | (steps >= _MOST)).any() or (np.diff(steps) < is_new).any():
        raise ImpossibleContents(source, "its steps are out of order or out of range")
