"""probe report: a saved run's findings, as text, JSON, a page or TensorBoard events."""

from __future__ import annotations

import argparse
import contextlib
import os
import signal
import sys
from pathlib import Path
from typing import Any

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
from probe._storage.reader import read_streams
from probe._storage.run_data import RunData

HELP = "print a run's findings and the tensors most at risk"
_RUNS_LISTED, _PIPE_WIDTH = 8, 120
_ALWAYS_FAILING = ("empty-run", "damaged-log")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("logdir", metavar="DIR", help="a log folder, or one run's folder")
    parser.add_argument(
        "--run", help="which run of several, by its number or label (default: the newest)"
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
                report = follow(local_path(args.logdir, "logdir"), lambda: _report(args))
            except KeyboardInterrupt:
                return 128 + signal.SIGINT
        else:
            report, text = _report(args)
            print(text)
    return int(bool(args.fail_on) and any(_fails(f, args.fail_on) for f in report.findings))


def _report(args: argparse.Namespace) -> tuple[Report, str]:
    folders = find_runs(args.logdir)
    folder = _choose(folders, args.run)
    report = _make_and_write(RunData(read_streams(folder)), args)
    number = run_number(folder)
    if args.json:
        fields = {**report_fields(report), "run": number, "runs": len(folders)}
        return report, to_json(fields, compact=args.watch)
    lead = [latest(report)] * args.watch
    if len(folders) > 1:
        lead += [f"This is run {number} of the {len(folders)} here; choose with --run."]
        lead += [_listing(folders)]
    return report, report_text(
        report,
        width=terminal_width(_PIPE_WIDTH),
        colour=_wants_colour(),
        rows=None if args.all else ROWS,
        lead=" ".join(filter(None, lead)),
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


def _choose(folders: list[Path], choice: str | None) -> Path:
    if choice is None:
        return folders[-1]
    number = int(choice) if choice.isdecimal() else None
    for folder in reversed(folders):
        if choice == folder.name or number == run_number(folder):
            return folder
    for folder in reversed(folders):
        if (run := _if_readable(folder)) and run.label == choice:
            return folder
    raise ValueError(f"there is no run {choice!r}. {_listing(folders)}")


def _listing(folders: list[Path]) -> str:
    entries = ["..."] * (len(folders) > _RUNS_LISTED)
    for folder in folders[-_RUNS_LISTED:]:
        run = _if_readable(folder)
        about = [run.label, counted(len(run.steps), "step")] if run else ["unreadable"]
        entries.append(f"{run_number(folder)} ({', '.join(filter(None, about))})")
    return f"Runs: {', '.join(entries)}."


def _if_readable(folder: Path) -> RunData | None:
    try:
        return RunData(read_streams(folder))
    except (OSError, ValueError):
        return None


def _wants_colour() -> bool:
    is_refused = bool(os.environ.get("NO_COLOR")) or os.environ.get("TERM") == "dumb"
    return sys.stdout.isatty() and not is_refused
