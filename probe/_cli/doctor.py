"""probe doctor"""

from __future__ import annotations

import argparse
import os
import platform
import warnings
from collections.abc import Callable

import probe
from probe._cli.quiet import import_tensorflow
from probe._core import private
from probe._core.native import load_module
from probe._core.text import table
from probe._scan.device import cuda_status

HELP = "show which native paths are active here, and how to get the missing ones"
_TEST_VALUES = [0, 1e-9, 1, 1e9]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def main(args: argparse.Namespace) -> int:
    core = load_module("_core")
    available = ", ".join(core.instruction_sets())
    rows = [
        ["probe", f"{probe.__version__}, Python {platform.python_version()}, {platform.machine()}"],
        ["instruction set", f"{core.active_instruction_set()} (this CPU runs {available})"],
        ["CUDA kernels", cuda_status()[1]],
        *_tensorflow_rows(),
        *_jax_rows(),
        *_torch_rows(),
        *_private_name_rows(),
    ]
    print(table(rows, "<<"))
    return 0


def _private_name_rows() -> list[list[str]]:
    rows = []
    for framework in private.TABLES:
        try:
            features = private.features_of(framework)
        except ImportError:
            continue
        lacks = [f"cannot {f.action}: {name} is missing" for f in features for name in f.missing()]
        first, *rest = lacks or ["all are there"]
        rows += [[f"private names, {framework}", first], *(["", lack] for lack in rest)]
    return rows


def _tensorflow_rows() -> list[list[str]]:
    try:
        tf = import_tensorflow()
    except ImportError as error:
        return [["TensorFlow", f"{error}. scan, load and report work without it"]]
    from probe._tf import routes

    rows = [["TensorFlow", tf.__version__]]
    for kind in ("CPU", "GPU"):
        if not tf.config.list_physical_devices(kind):
            rows.append([f"{kind} route", f"TensorFlow sees no {kind}"])
            continue
        device, all_faults = f"/{kind}:0", []
        for mode, jit in (("eager and graph", False), ("jit_compile", True)):
            name, faults = routes.choose(device, jit=jit)
            rows.append([f"{kind} route, {mode}", routes.TITLES[name]])
            all_faults += faults
        rows += [["", fault] for fault in dict.fromkeys(all_faults)]
        if all_faults:
            rows.append(["", routes.remedy(device)])
    return rows


def _jax_rows() -> list[list[str]]:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # a job may be using the card
    try:
        import jax
    except ImportError as error:
        return [["JAX", str(error)]]
    route = f"{jax.default_backend().upper()} route, JAX"
    step = lambda watcher: jax.jit(watcher.record)(jax.numpy.array(_TEST_VALUES))  # noqa: E731
    return [["JAX", jax.__version__], *_tried(route, "the XLA handler", step)]


def _torch_rows() -> list[list[str]]:
    try:
        import torch
    except ImportError as error:
        return [["PyTorch", str(error)]]
    x = torch.tensor(_TEST_VALUES, device="cuda" if torch.cuda.is_available() else "cpu")
    route = f"{'GPU' if x.is_cuda else 'CPU'} route, PyTorch"
    rows = _tried(route, "a direct launch", lambda watcher: watcher.record(x))
    return [["PyTorch", torch.__version__], *rows]


def _tried(route: str, name: str, step: Callable[[probe.Probe], object]) -> list[list[str]]:
    with warnings.catch_warnings(record=True) as caught, probe.Probe() as watcher:
        warnings.simplefilter("always")
        step(watcher)
        run = watcher.history()
    counts = [(run[n].zeros[0], run[n].underflow[0], run[n].overflow[0]) for n in run.names]
    rows = [[route, name if counts == [(1, 1, 1)] else "none: a test step was not recorded"]]
    return rows + [["", str(w.message)] for w in caught if str(w.message).startswith("probe")]
