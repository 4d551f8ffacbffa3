"""The commands that build probe and its rivals, with no network."""

from __future__ import annotations

import os
import sys
from pathlib import Path


def probe_commands(folder: Path, site: Path, with_op: bool) -> list[list[object]]:
    """Leaves the compiled libraries under `site`, and the environment as it was."""
    import pybind11  # only a build needs it

    settings = {
        "CMAKE_BUILD_TYPE": "Release",
        "PROBE_TF_OP": "ON" if with_op else "OFF",
        "Python_EXECUTABLE": sys.executable,
        "pybind11_DIR": pybind11.get_cmake_dir(),
    }
    definitions = [f"-D{name}={value}" for name, value in settings.items()]
    spare_cores = max(1, len(os.sched_getaffinity(0)) - 1)  # one builds the rivals
    return [
        ["cmake", "--fresh", "-S", ".", "-B", folder, *definitions],
        ["cmake", "--build", folder, "--parallel", spare_cores],
        ["cmake", "--install", folder, "--prefix", site],
    ]


def rivals_command(nvcc: str, arch: str, library: Path) -> list[object]:
    flags = ["-std=c++17", "-O2", "-shared", "-Xcompiler=-fPIC", "-Icsrc", f"-arch={arch}"]
    return [nvcc, *flags, "bench/gpu/contenders.cu", "csrc/cuda/plan.cc", "-o", library]
