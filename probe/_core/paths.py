"""The one check of every path that a user gives."""

from __future__ import annotations

import os
import re
from pathlib import Path

# pathlib turns gs://bucket into gs:/bucket.
_URL = re.compile(r"^[a-z][a-z0-9+.-]*:(/|$)|://", re.IGNORECASE)


def local_path(value: object, label: str) -> Path:
    """With `~` expanded. `label` names the argument in an error."""
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str):
        raise TypeError(f"{label} must be a path, not {value!r}")
    if _URL.search(text):
        raise ValueError(f"{label} must be a local or mounted path, not the URL {text!r}")
    if "\0" in text:
        raise ValueError(f"{label} must be a path with no null character, not {text!r}")
    try:
        return Path(text).expanduser()
    except RuntimeError:
        home = text.partition("/")[0]
        raise ValueError(f"{label} is {text!r}, but there is no home folder {home}") from None
