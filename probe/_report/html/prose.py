"""The page's findings and advice, as markup. All text goes through `escaped`."""

from __future__ import annotations

import html
import re

from probe._analysis.advice import describe_fit, verdict
from probe._core.text import printable
from probe._findings.finding import Finding, is_about_the_log
from probe._report.model.report import Report
from probe._report.text.layer_table import layer_cells, layer_note

# What a call would give in Python, a part of the page shows.
_SECTIONS = {
    "advise_scale()": '<a href="#loss-scale">the Loss scale section</a>',
    "findings()": '<a href="#findings">the Findings section</a>',
    "damage": '<a href="#damage">the list below</a>',
}
_CALL = re.compile(r"\b(?:run\.|(?=\w+\(\)))(advise_scale\(\)|findings\(\)|damage\b)")


def escaped(text: str) -> str:
    return html.escape(printable(text))


def _linked(text: str) -> str:
    return _CALL.sub(lambda call: _SECTIONS[call[1]], escaped(text))


def findings(report: Report) -> str:
    cards = [_finding(report, number, finding) for number, finding in enumerate(report.findings)]
    return "\n".join(cards) or f'<p class="finding healthy">{escaped(str(report.findings))}</p>'


def _finding(report: Report, number: int, finding: Finding) -> str:
    details = {"Where": escaped(finding.where), "Fix": _linked(finding.fix)}
    parts = [
        f'<p><b class="severity">{escaped(finding.severity)}</b> '
        f"<code>{escaped(finding.kind)}</code></p>",
        f"<p>{_linked(finding.message)}</p>",
        *(f"<p><b>{key}:</b> {value}</p>" for key, value in details.items() if value),
    ]
    if is_about_the_log(finding) and "run.damage" in finding.message:
        items = "".join(f"<li>{escaped(damage)}</li>" for damage in report.run.damage)
        parts.append(f'<ul id="damage">{items}</ul>')
    places = [f"step {finding.step:,}"] if finding.step is not None else []
    if (places := places + report.subjects[number][:1]) and len(report.run.steps):
        label = escaped(f"Go to {', '.join(places)}")
        parts.append(f'<p><button data-finding="{number}">{label}</button></p>')
    return f'<div class="finding {escaped(finding.severity)}">{"".join(parts)}</div>'


def layer_errors(report: Report) -> str:
    """A section, where the run's target is a scaled format. Each cell is a bar of its figure."""
    if not (ranked := report.layer_errors):
        return ""
    titles, *rows = layer_cells(ranked)
    largest = max(max(row.errors.values()) for row in ranked) or 1
    costliest = max((row.cost for row in ranked if row.cost > 0), default=1)

    def cell(title: str, text: str) -> str:
        if text == "-":
            return "<td>-</td>"
        width = float(text[:-1]) / (costliest if title == "cost" else largest)
        return f'<td style="--bar: {width:.0f}%">{text}</td>'

    body = "".join(
        f"<tr{' class=wider' * row.keep_wider}><td>{escaped(name)}</td>"
        f"{''.join(map(cell, titles[1:], cells))}</tr>"
        for row, (name, *cells) in zip(ranked, rows, strict=True)
    )
    head = "".join(f"<th>{title}</th>" for title in titles)
    return (
        '<section id="layer-errors">'
        f"<h2>Layers by their error in {escaped(report.run.target_title)}</h2>"
        f'<div tabindex="0"><table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>'
        f'</div><p class="aside">{escaped(layer_note(ranked))}</p></section>'
    )


def advice(report: Report) -> str:
    # They are of the gradients alone, and would read as an all-clear for a run in trouble.
    formats = {} if report.advice.obstacle or report.spectra.failure else report.advice.formats
    fits = ", ".join(f"{name}: {describe_fit(fit)}" for name, fit in formats.items())
    asides = [
        *report.advice.caveats,
        *[f"Predicted fit of the gradients to each format, under one scale. {fits}."] * bool(fits),
    ]
    return f"<p>{_linked(verdict(report.advice))}</p>" + "".join(
        f'<p class="aside">{_linked(aside)}</p>' for aside in asides
    )
