"""probe run"""

from __future__ import annotations

import argparse
import os
import runpy
import signal
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from probe._core.formats import TARGETS
from probe._core.warn import WarnOnce
from probe._findings.errors import NumericsError
from probe._recording.options import Options, check_options
from probe._run import data_of

if TYPE_CHECKING:
    from probe._attach.script import ScriptWatch

HELP = "record an unmodified training script"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--logdir", help="where to keep the runs; without it, only the summary is printed")
    add("--target", choices=TARGETS, default="float16", help="the format to count losses against")
    add("--activations", action="store_true", help="tap every layer")
    add("--layers", metavar="PATTERN", help="tap the layers whose names match")
    add("--every", type=int, default=1, metavar="N", help="record one step in N")
    add("--first-step", type=int, default=0, metavar="N", help="number the steps from N")
    add("--stop-on-error", action="store_true", help="stop once training is being harmed")
    add("--explain", action="store_true", help="replay a step to find the cause of an error")
    add("--tensorboard", metavar="DIR", help="write TensorBoard events here during training")
    add("script", nargs=argparse.PARSER, metavar="SCRIPT", help="the script, and its arguments")


def main(args: argparse.Namespace) -> int:
    command = args.script[1:] if args.script[0] == "--" else args.script
    if not command or not os.path.exists(command[0]):
        raise FileNotFoundError(f"cannot find the script {' '.join(command[:1])}")
    options = check_options(
        logdir=args.logdir,
        target=args.target,
        activations=args.layers or args.activations,
        every=args.every,
        first_step=args.first_step,
        stop_on_error=args.stop_on_error,
        tensorboard=args.tensorboard,
    )
    attachment = _Attachment(options, args.explain)
    try:
        return _execute(command)
    finally:
        attachment.summarise()


class _Attachment:
    """Waits for the script to import Keras, because the script may first set it up."""

    def __init__(self, options: Options, explains: bool) -> None:
        import wrapt

        self._options, self._explains = options, explains
        self._watch: ScriptWatch | None = None
        self._warn = WarnOnce()
        self._process = os.getpid()
        for name in ("keras", "tf_keras"):
            wrapt.register_post_import_hook(self._attach, name)

    def _attach(self, package: ModuleType) -> None:
        with self._warn.on_failure(f"attach to {package.__name__}"):
            from probe._attach.script import ScriptWatch

            self._watch = self._watch or ScriptWatch(self._options, self._explains)
            self._watch.watch(package)

    def summarise(self) -> None:
        if os.getpid() != self._process:
            return
        with self._warn.on_failure("print the summary"):
            from probe._report.report_text import summary

            runs = self._watch.finish() if self._watch else []
            parts = [summary(data_of(run)) for run in runs] or [
                "nothing was recorded: no Keras optimizer applied gradients in TensorFlow 2."
            ]
            if runs and self._options.logdir:
                parts.append(f"For more: probe report {self._options.logdir}")
            sys.stdout.flush()
            print("\nprobe: " + "\n\n".join(parts), file=sys.stderr)


def _execute(command: list[str]) -> int:
    """Run the script as `python` would. SystemExit passes through."""
    script = command[0]
    sys.argv = command
    sys.path[0] = str(Path(script).resolve().parent)
    try:
        runpy.run_path(os.path.abspath(script), run_name="__main__")
    except NumericsError:
        print("probe: training was stopped by --stop-on-error", file=sys.stderr)
        return 1
    except (Exception, KeyboardInterrupt) as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        return 128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1
    return 0
