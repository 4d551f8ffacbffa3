"""probe report: a saved run's findings, as text, JSON, a page or TensorBoard events."""

from __future__ import annotations

import argparse
import contextlib
import os
import signal
import sys
from pathlib import Path
from typing import Any

from probe._analysis.job import Folder
from probe._cli.quiet import without_damage_warnings
from probe._cli.watch import follow
from probe._core.paths import local_path
from probe._core.text import counted
from probe._findings.finding import SEVERITIES, Finding
from probe._report.json import report_fields, to_json
from probe._report.model.report import Report, make_report
from probe._report.text.fitting import terminal_width
from probe._report.text.headline import latest
from probe._report.text.report import ROWS, report_text
from probe._storage.folder import find_runs, run_number
from probe._storage.run_data import RunData

HELP = "print a run's findings and the tensors most at risk"
_RUNS_LISTED, _PIPE_WIDTH = 8, 120
_ALWAYS_FAILING = ("empty-run", "damaged-log")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("logdir", metavar="DIR", help="a log folder, or one run's folder")
    parser.add_argument(
        "--run", help="one run, by its number or label (default: all of the newest job)"
    )
    parser.add_argument("--all", action="store_true", help="list every tensor")
    parser.add_argument(
        "--watch", action="store_true", help="follow a run that is being recorded, until it ends"
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of text")
    parser.add_argument(
        "--html", metavar="FILE", help="write a page to explore, which works offline"
    )
    parser.add_argument("--tensorboard", metavar="DIR", help="write TensorBoard events")
    parser.add_argument(
        "--fail-on",
        choices=SEVERITIES[:2],
        help="exit with status 1 if there is a finding this bad, or the run is empty or damaged",
    )


def main(args: argparse.Namespace) -> int:
    args.html = args.html and local_path(args.html, "--html")
    args.tensorboard = args.tensorboard and local_path(args.tensorboard, "--tensorboard")
    if args.watch and args.tensorboard:
        raise ValueError("--watch cannot write events; record with tensorboard= to follow a run")
    with without_damage_warnings():
        if args.watch:
            try:
                reports = follow(local_path(args.logdir, "logdir"), lambda: _report(args))
            except KeyboardInterrupt:
                return 128 + signal.SIGINT
        else:
            reports, text = _report(args)
            print(text)
    findings = [finding for report in reports for finding in report.findings]
    return int(bool(args.fail_on) and any(_fails(f, args.fail_on) for f in findings))


def _report(args: argparse.Namespace) -> tuple[list[Report], str]:
    """One for each optimizer of the job, the worst first. That one has the page and the events."""
    folder = Folder(find_runs(args.logdir))
    chosen = folder.newest_job() if args.run is None else [_choose(folder, args.run)]
    runs = {index: RunData(folder.training(index).streams) for index in chosen}
    reports = {index: make_report(run) for index, run in runs.items() if len(runs) > 1}
    order = sorted(runs, key=lambda index: (_gravity(reports.get(index)), -index))
    if args.html or args.tensorboard or not reports:
        reports[order[0]] = _make_and_write(runs[order[0]], args)
    ordered = {run_number(folder.runs[index]): reports[index] for index in order}
    text = _json(ordered, folder, args) if args.json else _text(ordered, folder, args)
    return list(ordered.values()), text


def _gravity(report: Report | None) -> int:
    findings = report.findings if report else ()
    return min((SEVERITIES.index(f.severity) for f in findings), default=len(SEVERITIES))


def _json(reports: dict[int, Report], folder: Folder, args: argparse.Namespace) -> str:
    worst, *others = ({**report_fields(r), "run": number} for number, r in reports.items())
    return to_json({**worst, "runs": len(folder.runs), "others": others}, compact=args.watch)


def _text(reports: dict[int, Report], folder: Folder, args: argparse.Namespace) -> str:
    lead = [latest(next(iter(reports.values())))] * args.watch
    if len(folder.runs) > len(reports):
        numbers = ", ".join(map(str, sorted(reports)))
        these = f"This job has runs {numbers}" if len(reports) > 1 else f"This is run {numbers}"
        lead += [f"{these} of the {len(folder.runs)} here; choose with --run.", _listing(folder)]
    return "\n\n".join(
        report_text(
            report,
            width=terminal_width(_PIPE_WIDTH),
            colour=_wants_colour(),
            rows=None if args.all else ROWS,
            lead=" ".join(filter(None, lead)) * (place == 0),
            is_job_clear=not any(each.findings for each in reports.values()),
        )
        for place, report in enumerate(reports.values())
    )


def _fails(finding: Finding, fail_on: str) -> bool:
    return finding.kind in _ALWAYS_FAILING or finding.severity in ("error", fail_on)


def _make_and_write(run: RunData, args: argparse.Namespace) -> Report:
    # The outputs are opened first, so that a bad path does not waste a long read.
    with contextlib.ExitStack() as stack:
        outputs: list[tuple[Path, Any]] = []
        if args.html:
            from probe._report.html.page import Page

            outputs.append((args.html, Page(run, args.html)))
        if args.tensorboard:
            from probe._report.tensorboard.export import Export

            export = stack.enter_context(contextlib.closing(Export(run, args.tensorboard)))
            outputs.append((args.tensorboard, export))
        report = make_report(run, [output.add for _, output in outputs])
        for path, output in outputs:
            output.finish(report)
            print(f"probe: wrote {path}", file=sys.stderr)
    return report


def _choose(folder: Folder, choice: str) -> int:
    number = int(choice) if choice.isdecimal() else None
    newest_first = range(len(folder.runs) - 1, -1, -1)
    for index in newest_first:
        if choice == folder.runs[index].name or number == run_number(folder.runs[index]):
            return index
    for index in newest_first:
        if (run := folder.if_readable(index)) and run.label == choice:
            return index
    raise ValueError(f"there is no run {choice!r}. {_listing(folder)}")


def _listing(folder: Folder) -> str:
    entries = ["..."] * (len(folder.runs) > _RUNS_LISTED)
    for index in range(len(folder.runs))[-_RUNS_LISTED:]:
        run = folder.if_readable(index)
        about = [run.label, counted(len(run.steps), "step")] if run else ["unreadable"]
        entries.append(f"{run_number(folder.runs[index])} ({', '.join(filter(None, about))})")
    return f"Runs: {', '.join(entries)}."


def _wants_colour() -> bool:
    is_refused = bool(os.environ.get("NO_COLOR")) or os.environ.get("TERM") == "dumb"
    return sys.stdout.isatty() and not is_refused
