"""Running Python in a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def environment(**extra):
    return {**os.environ, "PYTHONPATH": str(ROOT), **extra}


def python(*arguments, check=True, cwd=None, **extra):
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(
        command, capture_output=True, text=True, env=environment(**extra), cwd=cwd, timeout=900
    )
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done
