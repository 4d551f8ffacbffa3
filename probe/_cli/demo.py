"""probe demo"""

from __future__ import annotations

import argparse

from probe._cli.quiet import import_tensorflow
from probe._core.paths import local_path

HELP = "break two small float16 models, and show how probe catches, mends and scales"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--logdir", help="keep the runs here, for probe report")


def main(args: argparse.Namespace) -> int:
    logdir = args.logdir and local_path(args.logdir, "--logdir")
    import_tensorflow()
    from probe._cli.demos import overflow, underflow

    overflow.show(logdir and logdir / "overflow")
    underflow.show(logdir)
    return 0
