"""python -m tests.stand_in_gpu [--gpus N] [--trace] SCRIPT ARGS: Python, with stand-in GPUs."""

import argparse
import os
import sys

from tests.stand_in_gpu.build import environment

parser = argparse.ArgumentParser(prog="python -m tests.stand_in_gpu", allow_abbrev=False)
parser.add_argument("--gpus", type=int, default=1)
parser.add_argument("--trace", action="store_true", help="print each launch, copy and wait")
parser.add_argument("-m", dest="is_module", action="store_true", help="SCRIPT names a module")
parser.add_argument("script", metavar="SCRIPT")
parser.add_argument("arguments", metavar="ARGS", nargs=argparse.REMAINDER)
args = parser.parse_args()

command = [sys.executable, *["-m"] * args.is_module, args.script, *args.arguments]
os.execve(sys.executable, command, os.environ | environment(args.gpus, args.trace))
