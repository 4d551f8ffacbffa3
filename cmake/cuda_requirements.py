"""Chooses what compiles the CUDA kernels on this machine.

PROBE_CUDA is "auto" (the default), "nvcc", "nvrtc" or "off". "auto" takes nvcc where it makes code
that this machine's driver can run, and otherwise NVRTC 12 from PyPI, which needs no toolkit.
"""

from __future__ import annotations

import ctypes
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

# The compiler, the library that packs its output, and cuda.h. CUDA 12, as TensorFlow uses.
NVRTC_PACKAGES = [
    "nvidia-cuda-nvrtc-cu12>=12.8",
    "nvidia-nvfatbin-cu12>=12.8",
    "nvidia-cuda-runtime-cu12>=12.8",
]
_MODES = ("auto", "nvcc", "nvrtc", "off")


def requirements() -> list[str]:
    """The build requirements beyond pyproject.toml's."""
    return NVRTC_PACKAGES if choose()[0] == "nvrtc" else []


def choose() -> tuple[str, str]:
    """The compiler ("nvcc", "nvrtc" or "off") and why."""
    mode = requested_mode()
    if mode != "auto":
        return mode, f"PROBE_CUDA={mode}"
    if sys.platform != "linux" or platform.machine() not in ("x86_64", "aarch64"):
        return "off", f"there is no CUDA for {sys.platform} on {platform.machine()}"
    objection = _objection_to(find_nvcc())
    return ("nvrtc", objection) if objection else ("nvcc", "nvcc was found")


def requested_mode() -> str:
    mode = os.environ.get("PROBE_CUDA", "").lower() or "auto"
    if mode not in _MODES:
        raise SystemExit(f"PROBE_CUDA is {mode!r}; it must be one of {', '.join(_MODES)}")
    return mode


def find_nvcc() -> str | None:
    """CUDACXX if it is set, as for CMake; otherwise nvcc on PATH or in the toolkit's folder."""
    if os.environ.get("CUDACXX"):
        return shutil.which(os.environ["CUDACXX"])
    toolkit = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH") or "/usr/local/cuda"
    return shutil.which("nvcc") or shutil.which(f"{toolkit}/bin/nvcc")


def nvcc_version(nvcc: str) -> tuple[int, int]:
    output = subprocess.run([nvcc, "--version"], capture_output=True, text=True).stdout
    match = re.search(r"release (\d+)\.(\d+)", output)
    return (int(match[1]), int(match[2])) if match else (0, 0)


def _objection_to(nvcc: str | None) -> str | None:
    if nvcc is None:
        return "nvcc was not found"
    major = nvcc_version(nvcc)[0]
    if major < 12:
        return f"{nvcc} is older than CUDA 12"
    driver = _driver_major()
    if driver and driver < major:
        return f"the driver runs CUDA {driver} and {nvcc} is CUDA {major}"
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "trial.cu").write_text("__global__ void trial() {}")
        command = [nvcc, "-std=c++17", "-ptx", "trial.cu"]
        if subprocess.run(command, cwd=folder, capture_output=True).returncode:
            return f"{nvcc} cannot compile with this machine's C++ compiler"
    return None


def _driver_major() -> int:
    """0 where there is no driver."""
    version = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return 0
    return version.value // 1000
