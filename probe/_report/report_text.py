"""A run's report as text."""

from __future__ import annotations

import textwrap

from rich.cells import cell_len

from probe._analysis.advice import verdict
from probe._analysis.findings import find
from probe._core.formats import TARGETS
from probe._core.tables import PREDICTION_NOTE, share, sparkline
from probe._core.text import printable, table
from probe._findings.finding import Finding, Findings, format_finding, is_about_the_log
from probe._report.report import Report
from probe._report.risk import SHARES, Totals
from probe._report.run_table import headline
from probe._storage.run_data import RunData

_COLOURS = {"error": "1;31", "warning": "1;33", "note": "1;36"}
_NAME_WIDTH, _TEXT_WIDTH = 28, 100
# Columns that a narrow terminal goes without, the first to go first.
_SPARE = ("histogram", "values", "max |x|", "underflow", "overflow", "subnormal")


def summary(run: RunData) -> str:
    """The headline and the findings."""
    return "\n\n".join(_opening(run, find(run), "", _TEXT_WIDTH, False))


def report_text(
    report: Report, *, width: int, colour: bool, rows: int | None, choice: str = ""
) -> str:
    """`choice` says which of a folder's runs this is."""
    run, text_width = report.run, min(width, _TEXT_WIDTH)
    parts = _opening(run, report.findings, choice, text_width, colour)
    if report.advice.scales and not report.spectra.failure:
        parts.append(wrap(verdict(report.advice), text_width))
    if report.tensors and len(run.steps):
        shown, count = report.tensors[:rows], len(report.tensors)
        some = f", {len(shown):,} of {count:,} (--all for the rest)" * (len(shown) < count)
        note = "Shares are over all steps. " + PREDICTION_NOTE.format(target=run.target)
        parts += [
            wrap(f"Tensors most at risk{some}:", text_width),
            _table(shown, run.target, width),
            wrap(note.replace("\n", " "), text_width),
        ]
    return "\n\n".join(parts)


def wrap(text: str, width: int) -> str:
    return "\n".join(_fit(textwrap.fill(printable(text), width), width))


def _opening(run: RunData, findings: Findings, choice: str, width: int, colour: bool) -> list[str]:
    """What is wrong with the log comes even before the headline, whose figures it puts in doubt."""
    blocks = [_finding(finding, width, colour) for finding in findings] or [str(findings)]
    first = sum(map(is_about_the_log, findings))
    heading = [wrap(text, width) for text in (choice, headline(run)) if text]
    return [*blocks[:first], *heading, *blocks[first:]]


def _finding(finding: Finding, width: int, colour: bool) -> str:
    text = "\n".join(_fit(format_finding(finding, width), width))
    marked = f"\x1b[{_COLOURS[finding.severity]}m{finding.severity}\x1b[0m"
    return marked + text.removeprefix(finding.severity) if colour else text


def _fit(text: str, width: int) -> list[str]:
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


def _elided(name: str, width: int) -> str:
    """The end of a path says most."""
    if cell_len(name) <= width:
        return name
    head = _leading(name, (width - 3) // 3)
    return f"{head}...{_leading(name[::-1], width - 3 - cell_len(head))[::-1]}"


def _table(rows: list[Totals], target: str, width: int) -> str:
    def column(title: str, cells: list[str]) -> list[str]:
        return [title, *(c if row.dtype else "-" for c, row in zip(cells, rows, strict=True))]

    first = [row.first_nonfinite_step for row in rows]
    columns = {
        "values": column("values", [f"{row.values:,}" for row in rows]),
        "non-finite": column("inf/NaN at", ["-" if at is None else f"step {at:,}" for at in first]),
        **{
            field: column(field, [share(row.counts[field], row.counts["size"]) for row in rows])
            for field in SHARES
        },
        "max |x|": column("max |x|", [f"{row.max_abs:.3g}" for row in rows]),
        "histogram": column(
            f"under|{target}|over", [sparkline(row.histogram, TARGETS[target]) for row in rows]
        ),
    }
    names = ["tensor", *(printable(row.name) for row in rows)]

    def room() -> int:
        return width - sum(2 + max(map(len, cells)) for cells in columns.values())

    for spare in _SPARE:
        if room() < min(max(map(cell_len, names)), _NAME_WIDTH):
            del columns[spare]
    names = [_elided(name, max(room(), 8)) for name in names]
    align = "<" + "".join("<" if key == "histogram" else ">" for key in columns)
    return table(list(zip(names, *columns.values(), strict=True)), align)
