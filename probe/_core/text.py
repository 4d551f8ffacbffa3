"""Numbers, names and tables as text."""

from __future__ import annotations

import io
from collections.abc import Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

_UNLIMITED = 100_000


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def number(value: float) -> str:
    """Whole scales in full, anything else to three figures."""
    return f"{value:,.0f}" if 100 <= abs(value) < 1e8 else f"{value:.3g}"


def printable(text: str) -> str:
    """Escape control characters, so that a user's name cannot drive the terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def listing(items: Sequence[str], shown: int = 3, separator: str = ", ") -> str:
    rest = f" and {len(items) - shown:,} more" if len(items) > shown else ""
    return separator.join(items[:shown]) + rest


def table(rows: Sequence[Sequence[str]], align: str) -> str:
    """Lay `rows` out in columns; `align` has a "<" or ">" for each."""
    grid = Table.grid(padding=(0, 2))
    for side in align:
        grid.add_column(justify="left" if side == "<" else "right", no_wrap=True)
    for row in rows:
        grid.add_row(*(Text(printable(cell)) for cell in row))  # Text is never read as markup
    console = Console(file=io.StringIO(), width=_UNLIMITED, force_jupyter=False)
    lines = console.render_lines(grid, pad=False)
    return "\n".join("".join(segment.text for segment in line).rstrip() for line in lines)
