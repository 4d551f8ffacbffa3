"""probe run: becomes `python SCRIPT ARGS`, so that the script starts and ends as it always does.

Recording is attached from inside the new process: see startup/sitecustomize.py.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from probe._core.formats import MAX, TARGET_NAMES
from probe._recording.jobs import JOB_VARIABLE, new_name
from probe._recording.options import check_options
from probe._storage.folder import next_run_number

HELP = "record an unmodified training script"
_STARTUP = Path(__file__).absolute().with_name("startup")
_FLAGS_WITH_A_VALUE = (
    "--logdir",
    "--target",
    "--scale",
    "--layers",
    "--every",
    "--first-step",
    "--tensorboard",
)
_FLAGS_THAT_HIDE_STARTUP = {"-E", "-I", "-S"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--logdir", help="where to keep the runs; without it, only the summary is printed")
    add("--target", choices=TARGET_NAMES, help="the format to count against (default: the model's)")
    add("--scale", choices=[MAX], help="take each tensor's largest value to the target's")
    add("--activations", action="store_true", help="tap every layer")
    add("--layers", metavar="PATTERN", help="tap the layers whose names match")
    add("--weights", action="store_true", help="record weights, updates and optimizer state too")
    add("--every", type=int, default=1, metavar="N", help="record one step in N")
    add("--first-step", type=int, metavar="N", help="number the steps from N")
    add("--stop-on-error", action="store_true", help="stop once training is being harmed")
    add("--explain", action="store_true", help="replay a step to find the cause of an error")
    add("--tensorboard", metavar="DIR", help="write TensorBoard events here during training")
    add("script", nargs="*", metavar="SCRIPT", help="a script, -m MODULE or -c CODE, and arguments")


def split_off_script(arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """probe's own flags, and the script with its arguments, which argparse must never see."""
    at = 0
    while at < len(arguments) and arguments[at] != "--":
        flag = arguments[at]
        if flag in ("-", "") or flag[0] != "-" or flag[1] in "mc":
            return list(arguments[:at]), list(arguments[at:])
        at += 1 + any(whole.startswith(flag) for whole in _FLAGS_WITH_A_VALUE)
    return list(arguments[:at]), list(arguments[at + 1 :])


def main(args: argparse.Namespace) -> NoReturn:
    if not args.script:
        raise ValueError("give the script to run, or -m MODULE")
    first = args.script[0]
    if first[:2] not in ("-", "-m", "-c") and not os.path.exists(first):
        raise FileNotFoundError(f"cannot find the script {first}")
    options = check_options(
        logdir=args.logdir,
        target=args.target,
        scale=args.scale,
        activations=args.layers or args.activations,
        every=args.every,
        first_step=args.first_step,
        stop_on_error=args.stop_on_error,
        tensorboard=args.tensorboard,
        weights=args.weights,
    )
    first_run = next_run_number(options.logdir) if options.logdir else 0
    settings = {"options": vars(options), "explain": args.explain, "first_run": first_run}
    environment = os.environ | {
        "PROBE_RUN_SETTINGS": json.dumps(settings, default=os.fspath),
        JOB_VARIABLE: os.getenv(JOB_VARIABLE) or new_name(),
        "PROBE_RUN_PROCESS": str(os.getpid()),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(_STARTUP), os.getenv("PYTHONPATH")])),
    }
    os.execve(sys.executable, [sys.executable, *_interpreter_flags(), *args.script], environment)


def _interpreter_flags() -> list[str]:
    """Those of `python -u -W error -m probe run` hold for the script too."""
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    flags += ["-u"] * getattr(sys.stdout, "write_through", False)
    return [flag for flag in flags if flag not in _FLAGS_THAT_HIDE_STARTUP]
