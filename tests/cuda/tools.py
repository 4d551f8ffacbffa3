"""Finding and running what the CUDA tests need."""

import importlib.util
import os
import platform
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from probe._core.native import library_path

ROOT = Path(__file__).resolve().parents[2]


def require(found, reason):
    """Skips without a tool, unless PROBE_REQUIRE_CUDA_TOOLS is set, as it is in CI."""
    if not found:
        (pytest.fail if os.environ.get("PROBE_REQUIRE_CUDA_TOOLS") else pytest.skip)(reason)
    return found


def kernels_path():
    """The library that holds the fatbin."""
    path = library_path("_cuda" + sysconfig.get_config_var("EXT_SUFFIX"))
    require(path, "probe was built without its CUDA kernels")
    return library_path("libprobe_runtime.so")


def require_stand_in():
    kernels_path()
    require(platform.machine() == "x86_64", "the stand-in GPU needs x86-64")
    require("f16c" in Path("/proc/cpuinfo").read_text(), "the stand-in GPU needs F16C")
    require(shutil.which("g++"), "g++ is not installed")
    require(importlib.util.find_spec("tensorflow"), "the stand-in GPU needs TensorFlow's headers")


def find_program(name):
    """On PATH, or from NVIDIA's wheel."""
    wheels = (str(folder) for entry in sys.path for folder in Path(entry).glob("nvidia/*/bin"))
    path = shutil.which(name) or shutil.which(name, path=os.pathsep.join(wheels))
    return require(path, f"{name} is not installed (pip install nvidia-cuda-{name})")


def run(*command, check=True, **environment):
    result = subprocess.run(
        [str(part) for part in command],
        cwd=ROOT,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result
