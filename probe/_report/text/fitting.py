"""Keeping text within a terminal's width."""

from __future__ import annotations

import shutil
import textwrap

from rich.cells import cell_len

from probe._core.text import printable

_NARROWEST = 32


def terminal_width(in_a_pipe: int) -> int:
    return max(shutil.get_terminal_size((in_a_pipe, 0)).columns, _NARROWEST)


def wrap(text: str, width: int) -> str:
    return "\n".join(fit(textwrap.fill(printable(text), width), width))


def fit(text: str, width: int) -> list[str]:
    """Break the lines that a long name or wide characters have left too long."""
    lines = []
    for line in text.split("\n"):
        indent = " " * min(len(line) - len(line.lstrip()), width // 2)
        while cell_len(line) > width:
            head = _leading(line, width)
            lines.append(head)
            line = indent + line[len(head) :].lstrip()
        lines.append(line)
    return lines


def _leading(text: str, width: int) -> str:
    text = text[: 2 * width]
    while cell_len(text) > width:
        text = text[:-1]
    return text


def elided(name: str, width: int) -> str:
    """The end of a path says most."""
    if cell_len(name) <= width:
        return name
    head = _leading(name, (width - 3) // 3)
    return f"{head}...{_leading(name[::-1], width - 3 - cell_len(head))[::-1]}"
