"""probe doctor"""

from __future__ import annotations

import argparse
import os
import platform
import warnings

import probe
from probe._cli.quiet import import_tensorflow
from probe._core import private
from probe._core.native import load_module
from probe._core.text import table
from probe._scan.device import cuda_status

HELP = "show which native paths are active here, and how to get the missing ones"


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
    x = jax.numpy.array([0, 1e-9, 1, 1e9])
    with warnings.catch_warnings(record=True) as caught, probe.Probe() as watcher:
        warnings.simplefilter("always")
        jax.jit(watcher.record)(x)
        run = watcher.history()
    counts = [(run[n].zeros[0], run[n].underflow[0], run[n].overflow[0]) for n in run.names]
    verdict = "the XLA handler" if counts == [(1, 1, 1)] else "none: a test step was not recorded"
    rows = [["JAX", jax.__version__], [f"{jax.default_backend().upper()} route, JAX", verdict]]
    return rows + [["", str(w.message)] for w in caught if str(w.message).startswith("probe")]
