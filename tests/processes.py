"""Running Python in a process of its own."""

import contextlib
import importlib
import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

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


@contextlib.contextmanager
def functions_of(module, **extra):
    """Gives `call(name, *arguments)`. The calls share one other process, with these variables."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with mock.patch.dict(os.environ, environment(**extra)):
            pool.submit(int).result()
        yield lambda name, *arguments: pool.submit(_call, module, name, arguments).result()


def _call(module, name, arguments):
    try:
        return getattr(importlib.import_module(module), name)(*arguments)
    except BaseException as error:  # pytest's own do not survive pickling
        raise AssertionError(repr(error)) from error
