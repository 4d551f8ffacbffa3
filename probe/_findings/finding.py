"""What a diagnosis says."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from probe._core.text import printable

Severity = Literal["error", "warning", "note"]
SEVERITIES: tuple[Severity, ...] = ("error", "warning", "note")


@dataclass(frozen=True)
class Finding:
    """One thing that went wrong, where, and what to change.

    `severity` is "error" (training is being harmed), "warning" (at risk) or "note".
    `step` is the step at which it first showed, where one is known.
    """

    severity: Severity
    kind: str
    where: str
    message: str
    fix: str
    step: int | None = None

    def __str__(self) -> str:
        return format_finding(self)


class Findings(tuple[Finding, ...]):
    """Findings, worst first. Those of one severity keep the order they were given in."""

    def __new__(cls, findings: Iterable[Finding] = ()) -> Findings:
        return super().__new__(cls, sorted(findings, key=lambda f: SEVERITIES.index(f.severity)))

    def __str__(self) -> str:
        return "\n\n".join(map(str, self)) or "No numerical problem found."

    __repr__ = __str__


def format_finding(finding: Finding, width: int = 100) -> str:
    paragraphs = [finding.message]
    paragraphs += [f"Where: {finding.where}"] * bool(finding.where)
    paragraphs += [f"Fix: {finding.fix}"] * bool(finding.fix)
    margin = max(map(len, SEVERITIES)) + 2
    lines = [
        line
        for paragraph in paragraphs
        for line in textwrap.wrap(
            printable(paragraph),
            max(width - margin, 20),
            break_long_words=False,
            break_on_hyphens=False,
        )
    ]
    return finding.severity.ljust(margin) + ("\n" + " " * margin).join(lines)
