"""probe doctor"""

from __future__ import annotations

import argparse
import platform

import probe
from probe._cli.quiet import import_tensorflow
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
    ]
    print(table(rows, "<<"))
    return 0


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
