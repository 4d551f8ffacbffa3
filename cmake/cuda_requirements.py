"""What may compile the CUDA kernels, by PROBE_CUDA: "auto" (the default), "nvcc", "nvrtc" or "off".

"auto" takes NVRTC 12 from PyPI. TensorFlow is built with CUDA 12, so the kernels then run wherever
it does. nvcc serves where a build can fetch nothing.
"""

from __future__ import annotations

import os
import platform
import sys

# The compiler, the library that packs its output, and cuda.h.
NVRTC_PACKAGES = [
    "nvidia-cuda-nvrtc-cu12>=12.8",
    "nvidia-nvfatbin-cu12>=12.8",
    "nvidia-cuda-runtime-cu12>=12.8",
]
_COMPILERS = {"auto": ["nvrtc", "nvcc"], "nvcc": ["nvcc"], "nvrtc": ["nvrtc"], "off": []}


def requested_mode() -> str:
    mode = os.environ.get("PROBE_CUDA", "").lower() or "auto"
    if mode not in _COMPILERS:
        raise SystemExit(f"PROBE_CUDA is {mode!r}; it must be one of {', '.join(_COMPILERS)}")
    has_cuda = sys.platform == "linux" and platform.machine() in ("x86_64", "aarch64")
    return mode if has_cuda or mode != "auto" else "off"


def compilers() -> list[str]:
    """Those to try, in order."""
    return _COMPILERS[requested_mode()]


def requirements() -> list[str]:
    """The build requirements beyond pyproject.toml's."""
    return NVRTC_PACKAGES if "nvrtc" in compilers() else []
