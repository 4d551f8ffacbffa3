"""probe report: a saved run's findings, as text, JSON, a page or TensorBoard events."""

from __future__ import annotations

import argparse
import contextlib
import os
import shutil
import sys
from pathlib import Path
from typing import Any

from probe._core.text import counted
from probe._findings.finding import SEVERITIES
from probe._report.report import Report, make_report
from probe._report.report_json import report_fields, to_json
from probe._report.report_text import report_text, wrap
from probe._run import load
from probe._storage.folder import find_runs
from probe._storage.run_data import RunData, read_streams

HELP = "print a run's findings and the tensors most at risk"
_ROWS, _RUNS_LISTED = 12, 8
_PIPE_WIDTH, _NARROWEST = 120, 32


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("logdir", metavar="DIR", help="a log folder, or one run's folder")
    parser.add_argument(
        "--run", help="which run of several, by its number or label (default: the newest)"
    )
    parser.add_argument("--all", action="store_true", help="list every tensor")
    parser.add_argument("--json", action="store_true", help="print JSON instead of text")
    parser.add_argument("--html", type=Path, metavar="FILE", help="write a self-contained page")
    parser.add_argument("--tensorboard", type=Path, metavar="DIR", help="write TensorBoard events")
    parser.add_argument(
        "--fail-on",
        choices=SEVERITIES[:2],
        help="exit with status 1 if there is a finding this bad, or worse",
    )


def main(args: argparse.Namespace) -> int:
    folders = find_runs(args.logdir)
    index = _choose(folders, args.run)
    report = _make_and_write(RunData(read_streams(folders[index])), args)
    if args.json:
        print(to_json({**report_fields(report), "run": index, "runs": len(folders)}))
    else:
        width = max(shutil.get_terminal_size((_PIPE_WIDTH, 0)).columns, _NARROWEST)
        if len(folders) > 1:
            choice = f"This is run {index} of the {len(folders)} here; choose with --run. "
            print(wrap(choice + _listing(folders), width), end="\n\n")
        rows = None if args.all else _ROWS
        print(report_text(report, width=width, colour=_wants_colour(), rows=rows))
    failing = SEVERITIES[: SEVERITIES.index(args.fail_on) + 1] if args.fail_on else ()
    return int(any(finding.severity in failing for finding in report.findings))


def _make_and_write(run: RunData, args: argparse.Namespace) -> Report:
    # The outputs are opened first, so that a bad path does not waste a long read.
    with contextlib.ExitStack() as stack:
        outputs: list[tuple[Path, Any]] = []
        if args.html:
            from probe._report.page import Page

            outputs.append((args.html, Page(run, args.html)))
        if args.tensorboard:
            from probe._report.tensorboard import Export

            export = stack.enter_context(contextlib.closing(Export(run, args.tensorboard)))
            outputs.append((args.tensorboard, export))
        report = make_report(run, [output.add for _, output in outputs])
        for path, output in outputs:
            output.finish(report)
            print(f"probe: wrote {path}", file=sys.stderr)
    return report


def _choose(folders: list[Path], choice: str | None) -> int:
    if choice is None:
        return len(folders) - 1
    if choice.isdecimal() and int(choice) < len(folders):
        return int(choice)
    for index in reversed(range(len(folders))):
        if choice in (folders[index].name, load(folders[index]).label):
            return index
    raise ValueError(f"there is no run {choice!r}. {_listing(folders)}")


def _listing(folders: list[Path]) -> str:
    entries = ["..."] * (len(folders) > _RUNS_LISTED)
    for index, folder in list(enumerate(folders))[-_RUNS_LISTED:]:
        try:
            run = load(folder)
        except (OSError, ValueError):
            entries.append(f"{index} (unreadable)")
        else:
            about = filter(None, [run.label, counted(len(run.steps), "step")])
            entries.append(f"{index} ({', '.join(about)})")
    return f"Runs: {', '.join(entries)}."


def _wants_colour() -> bool:
    is_refused = bool(os.environ.get("NO_COLOR")) or os.environ.get("TERM") == "dumb"
    return sys.stdout.isatty() and not is_refused
