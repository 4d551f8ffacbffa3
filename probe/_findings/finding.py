"""What a diagnosis says."""

from __future__ import annotations

import dataclasses
import textwrap
from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

from probe._core.text import printable
from probe._findings.kinds import KINDS, LOG_KINDS, SEVERITIES, Severity
from probe._findings.parts import Cause, Harm, Remedy, Symptom

ALL_CLEAR = "No numerical problem found."


@dataclass(frozen=True)
class Finding:
    """One thing that went wrong, where, and what to change.

    `severity` is "error" (training is being harmed), "warning" (at risk) or "note".
    `step` is the step at which it first showed, where one is known.
    `verified` is True if the fix was tried on that step, and left it near float32.
    """

    severity: Severity
    kind: str
    where: str
    message: str
    fix: str
    step: int | None = None
    _: KW_ONLY
    verified: bool = False
    symptom: Symptom | None = dataclasses.field(default=None, repr=False, compare=False)
    cause: Cause | None = dataclasses.field(default=None, repr=False, compare=False)
    remedy: Remedy | None = dataclasses.field(default=None, repr=False, compare=False)

    def __str__(self) -> str:
        return format_finding(self)


_PARTS: dict[str, Any] = {"symptom": Symptom, "cause": Cause, "remedy": Remedy}


def diagnosis(
    severity: Severity,
    kind: str,
    cause: Cause,
    why: str,
    fix: str,
    *,
    symptom: Symptom | None = None,
    remedy: Remedy | None = None,
    verified: bool = False,
    step: int | None = None,
) -> Finding:
    """How every rule makes its finding. The message is the symptom, and then `why`."""
    if severity not in KINDS[kind].severities:
        raise ValueError(f"a finding of kind {kind!r} cannot be of severity {severity!r}")
    message = sentences(symptom.text if symptom else "", why)
    parts: dict[str, Any] = {"symptom": symptom, "cause": cause, "remedy": remedy}
    return Finding(severity, kind, str(cause), message, fix, step, verified=verified, **parts)


def sentences(*parts: str) -> str:
    return " ".join(filter(None, parts))


def why_of(finding: Finding) -> str:
    """The message, without the symptom that opens it."""
    return finding.message.removeprefix(finding.symptom.text if finding.symptom else "").lstrip()


def to_fields(finding: Finding) -> dict[str, Any]:
    """What JSON can hold."""
    return {key: v._asdict() if v and key in _PARTS else v for key, v in vars(finding).items()}


def from_fields(fields: Mapping[str, Any]) -> Finding:
    """Takes what any version saved: what this one does not know is left out."""
    known = {field.name for field in dataclasses.fields(Finding)}
    return Finding(**{key: _part(key, value) for key, value in fields.items() if key in known})


def _part(key: str, saved: Any) -> Any:
    if key not in _PARTS or not isinstance(saved, Mapping):
        return None if key in _PARTS else saved
    known = {name: saved[name] for name in _PARTS[key]._fields if name in saved}
    if key == "symptom":
        known["harm"] = next((harm for harm in Harm if harm == known["harm"]), None)
        if known["harm"] is None:
            return None
    return _PARTS[key](**{name: _tupled(value) for name, value in known.items()})


def _tupled(saved: Any) -> Any:
    return tuple(map(_tupled, saved)) if isinstance(saved, list) else saved


def is_about_the_log(finding: Finding) -> bool:
    return KINDS.get(finding.kind) in LOG_KINDS


def _rank(finding: Finding) -> tuple[bool, int]:
    return not is_about_the_log(finding), SEVERITIES.index(finding.severity)


class Findings(tuple[Finding, ...]):
    """Findings, worst first, after any that say the log is not whole. Ties keep their order."""

    checked: str
    """What was looked at, and what was not recorded. An all-clear says it."""

    def __new__(cls, findings: Iterable[Finding] = (), *, checked: str = "") -> Findings:
        made = super().__new__(cls, sorted(findings, key=_rank))
        made.checked = checked
        return made

    def __str__(self) -> str:
        return "\n\n".join(map(str, self)) or sentences(ALL_CLEAR, self.checked)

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
