"""Something to say, as data: a key into the tables of phrases, and the facts that fill it in."""

from __future__ import annotations

import configparser
import functools
from pathlib import Path
from typing import Any, NamedTuple


class Phrase(NamedTuple):
    key: str
    facts: dict[str, Any]


def say(key: str, /, **facts: Any) -> Phrase:
    return Phrase(key, facts)


@functools.cache
def read_phrases(*paths: Path) -> dict[str, str]:
    tables = configparser.ConfigParser(interpolation=None, delimiters="=")
    tables.read(paths, "utf-8")
    return {key: " ".join(text.split()) for table in tables.values() for key, text in table.items()}
