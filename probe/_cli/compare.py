"""probe compare: where two runs' gradients differ."""

from __future__ import annotations

import argparse
import dataclasses

from probe._report.report_json import to_json
from probe._run import compare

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
    comparison = compare(args.a, args.b, tolerance=args.tolerance)
    print(to_json(dataclasses.asdict(comparison)) if args.json else comparison)
    return 0
