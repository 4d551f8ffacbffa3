"""Numbers, names and tables as text."""

from __future__ import annotations

import unicodedata
from collections.abc import Sequence


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def number(value: float) -> str:
    """Whole scales in full, anything else to three figures."""
    return f"{value:,.0f}" if 100 <= abs(value) < 1e8 else f"{value:.3g}"


def printable(text: str) -> str:
    """Escape control characters, so that a user's name cannot drive the terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def display_width(text: str) -> int:
    return sum(
        0 if unicodedata.combining(c) else 2 if unicodedata.east_asian_width(c) in "WF" else 1
        for c in text
    )


def table(rows: Sequence[Sequence[str]], align: str) -> str:
    """Lay `rows` out in columns; `align` has a "<" or ">" for each."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(display_width, column)) for column in zip(*cells, strict=True)]

    def pad(cell: str, width: int, side: str) -> str:
        gap = " " * (width - display_width(cell))
        return cell + gap if side == "<" else gap + cell

    return "\n".join("  ".join(map(pad, row, widths, align)).rstrip() for row in cells)
