"""Reports for scripts."""

from __future__ import annotations

import json
import math
from typing import Any


def to_json(value: Any, *, compact: bool = False) -> str:
    """Strict JSON, in ASCII. It has no NaN or inf, so they become null."""
    layout: dict[str, Any] = {"separators": (",", ":")} if compact else {"indent": 2}
    return json.dumps(_finite(value), allow_nan=False, **layout)


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
