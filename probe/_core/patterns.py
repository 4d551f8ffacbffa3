"""Choosing names by a pattern, which is either a glob or a regular expression, never both."""

from __future__ import annotations

import fnmatch
import re

_WILDCARD = re.compile(r"[*?]|\[!")
_ONLY_IN_EXPRESSIONS = re.compile(r"[\^$+|(){}\\]|\.[*?]")


def compiled(pattern: str | re.Pattern[str], label: str) -> re.Pattern[str]:
    """For `search`. A glob covers a whole name; a regular expression may match any part of one."""
    if isinstance(pattern, re.Pattern):
        return pattern
    has_wildcard = _WILDCARD.search(pattern)
    if not has_wildcard or _ONLY_IN_EXPRESSIONS.search(pattern):
        try:
            return re.compile(pattern)
        except re.error as error:
            if not has_wildcard:
                raise ValueError(
                    f"{label} is {pattern!r}, which is no glob and no regular expression: {error}"
                ) from None
    return re.compile(rf"\A{fnmatch.translate(pattern)}")
