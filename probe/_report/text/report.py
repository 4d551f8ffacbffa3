"""A run's report as text."""

from __future__ import annotations

import itertools

from probe._analysis.advice import verdict
from probe._analysis.findings import find
from probe._findings.finding import Finding, Findings, format_finding, is_about_the_log
from probe._report.model.report import Report, make_report
from probe._report.text.fitting import fit, terminal_width, wrap
from probe._report.text.headline import counts_note, headline
from probe._report.text.layer_table import layer_note, layer_table
from probe._report.text.tensor_table import tensor_table
from probe._storage.run_data import RunData

ROWS = 12
_COLOURS = {"error": "1;31", "warning": "1;33", "note": "1;36"}
_TEXT_WIDTH = 100
_NOT_HERE = "The job's findings are in its other runs."


def summary(*runs: RunData) -> str:
    """The headline, the findings and any ranking of layers, of each of a job's runs."""
    reports = [make_report(run) if run.scaled else None for run in runs]
    found = [
        report.findings if report else find(run) for run, report in zip(runs, reports, strict=True)
    ]
    parts = (
        _opening(run, findings, "", _TEXT_WIDTH, False, is_job_clear=not any(found))
        + (_layers(report, _TEXT_WIDTH, ROWS, "probe report --all for the rest") if report else [])
        for run, findings, report in zip(runs, found, reports, strict=True)
    )
    return "\n\n".join(itertools.chain.from_iterable(parts))


def describe_run(run: RunData) -> str:
    """What print(run) shows."""
    report, width = make_report(run), terminal_width(_TEXT_WIDTH)
    text_width = min(width, _TEXT_WIDTH)
    parts = [_finding(f, text_width, False) for f in report.findings if is_about_the_log(f)]
    heading = [headline(run)]
    if found := [f"{f.kind} ({f.severity})" for f in report.findings if not is_about_the_log(f)]:
        heading.append(f"run.findings() has: {', '.join(dict.fromkeys(found))}.")
    parts.append("\n".join(wrap(line, text_width) for line in heading))
    return "\n\n".join(parts + _tensors(report, width, ROWS, "run.to_pandas() has all"))


def report_text(
    report: Report,
    *,
    width: int,
    colour: bool,
    rows: int | None,
    lead: str = "",
    is_job_clear: bool = True,
) -> str:
    """`lead` goes before the headline."""
    text_width = min(width, _TEXT_WIDTH)
    parts = _opening(report.run, report.findings, lead, text_width, colour, is_job_clear)
    is_moot = report.run.scaled and report.run.target == "bfloat16"
    if report.advice.scales and not (report.spectra.failure or is_moot):
        parts.append(wrap(verdict(report.advice), text_width))
    return "\n\n".join(parts + _tensors(report, width, rows, "--all for the rest"))


def _tensors(report: Report, width: int, rows: int | None, for_the_rest: str) -> list[str]:
    run, shown, count = report.run, report.tensors[:rows], len(report.tensors)
    if not (shown and len(run.steps)):
        return []
    some = f", {len(shown):,} of {count:,} ({for_the_rest})" * (len(shown) < count)
    note = "Shares are over all steps. " + counts_note(run)
    if any(row.nonfinite_steps and row.first_harm_step is None for row in shown):
        note += " A routine inf is a mask's, or was skipped by the loss scaler."
    return [
        *_layers(report, width, rows, for_the_rest),
        wrap(f"Tensors most at risk{some}:", min(width, _TEXT_WIDTH)),
        tensor_table(shown, run.target, width),
        wrap(note.replace("\n", " "), min(width, _TEXT_WIDTH)),
    ]


def _layers(report: Report, width: int, rows: int | None, for_the_rest: str) -> list[str]:
    """Those that should stay wider are shown wherever they rank."""
    ranked = report.layer_errors
    first = len(ranked[:rows])
    if not (shown := [row for at, row in enumerate(ranked) if at < first or row.keep_wider]):
        return []
    some = f", {len(shown):,} of {len(ranked):,} ({for_the_rest})" * (len(shown) < len(ranked))
    return [
        wrap(f"Layers by their error in {report.run.target_title}{some}:", min(width, _TEXT_WIDTH)),
        layer_table(shown, width),
        wrap(layer_note(ranked), min(width, _TEXT_WIDTH)),
    ]


def _opening(
    run: RunData, findings: Findings, lead: str, width: int, colour: bool, is_job_clear: bool
) -> list[str]:
    """What is wrong with the log comes even before the headline, whose figures it puts in doubt."""
    blocks = [_finding(finding, width, colour) for finding in findings]
    if not findings:
        blocks = [wrap(str(findings) if is_job_clear else _NOT_HERE, width)]
    first = sum(map(is_about_the_log, findings))
    heading = [wrap(text, width) for text in (lead, headline(run)) if text]
    return [*blocks[:first], *heading, *blocks[first:]]


def _finding(finding: Finding, width: int, colour: bool) -> str:
    text = "\n".join(fit(format_finding(finding, width), width))
    marked = f"\x1b[{_COLOURS[finding.severity]}m{finding.severity}\x1b[0m"
    return marked + text.removeprefix(finding.severity) if colour else text
