"""The command line's entry point."""

from __future__ import annotations

import argparse
import importlib
import io
import os
import sys
from collections.abc import Sequence

import probe
from probe._core.text import printable

_COMMANDS = ("demo", "run", "report", "compare", "plan", "doctor")


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="probe", description=probe.__doc__.splitlines()[0])
    parser.add_argument("--version", action="version", version=f"probe {probe.__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    commands = {name: importlib.import_module(f"probe._cli.{name}") for name in _COMMANDS}
    for name, command in commands.items():
        command.add_arguments(
            subparsers.add_parser(name, help=command.HELP, description=command.HELP)
        )
    arguments = list(sys.argv[1:] if argv is None else argv)
    script: list[str] = []
    if arguments[:1] == ["run"]:
        arguments[1:], script = commands["run"].split_off_script(arguments[1:])
    args = parser.parse_args(arguments)
    args.script = script
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return commands[args.command].main(args)
    except BrokenPipeError:  # such as `| head`; Python would complain again on the way out
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (OSError, ValueError, ImportError) as error:
        print(f"probe {args.command}: {printable(str(error))}", file=sys.stderr)
        return 2
