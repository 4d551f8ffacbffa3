"""probe compare: where two runs' gradients differ."""

from __future__ import annotations

import argparse
import dataclasses
import sys

from probe._analysis.completeness import shortcomings
from probe._cli.quiet import without_damage_warnings
from probe._core.text import printable
from probe._report.json import to_json
from probe._run import compare, data_of, load

HELP = "show where two runs' gradients differ"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for side in "ab":
        parser.add_argument(
            side, metavar=side.upper(), help="a log folder (its newest run), or one run's folder"
        )
    parser.add_argument(
        "--tolerance",
        type=float,
        default=0.1,
        help="the relative difference that counts as parting (default: 0.1)",
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of text")


def main(args: argparse.Namespace) -> int:
    with without_damage_warnings():
        a, b = load(args.a), load(args.b)
        comparison = compare(a, b, tolerance=args.tolerance)
    for side, run in (("A", a), ("B", b)):
        for finding in shortcomings(data_of(run)):
            print(f"probe: run {side}: {printable(finding.message)}", file=sys.stderr)
    print(to_json(dataclasses.asdict(comparison)) if args.json else comparison)
    return 0
