"""Builds csrc/cuda/kernels.cu into a fatbin, for cuda.cmake.

cuda_fatbin.py configure            prints the settings, as a CMake list
cuda_fatbin.py COMPILER ARCHS OUT   compiles, for example: nvcc 80,90 kernels.fatbin
"""

from __future__ import annotations

import os
import sys
from pathlib import Path

from cuda_nvcc import Nvcc
from cuda_nvrtc import Nvrtc
from cuda_requirements import compilers, requested_mode

_CSRC = Path(__file__).resolve().parent.parent / "csrc"
_COMPILERS: dict[str, type[Nvcc | Nvrtc]] = {"nvcc": Nvcc, "nvrtc": Nvrtc}
_ARCHS_BEFORE_HOPPER = (60, 70, 75, 80, 86, 89)  # sm_61 runs sm_60's code
_HOPPER = 90


def _archs(compiler: Nvcc | Nvrtc) -> list[int]:
    known = sorted(compiler.known_archs)
    asked = os.environ.get("PROBE_CUDA_ARCHS", "").replace(",", " ").split()
    if not asked:
        return [arch for arch in known if arch in _ARCHS_BEFORE_HOPPER or arch >= _HOPPER]
    usable = [str(arch) for arch in known if arch >= min(_ARCHS_BEFORE_HOPPER)]
    if unknown := [arch for arch in asked if arch not in usable]:
        raise SystemExit(f"PROBE_CUDA_ARCHS has {unknown[0]!r}; choose from {','.join(usable)}")
    return sorted({int(arch) for arch in asked})


def _configure() -> list[str]:
    """["off", why], or the compiler, a description, the archs, CUDA_VERSION and cuda.h's folder."""
    objections = []
    for choice in compilers():
        try:
            return _settings(choice, _COMPILERS[choice]())
        except FileNotFoundError as error:
            objections.append(str(error))
    if objections and requested_mode() != "auto":
        raise SystemExit(f"PROBE_CUDA={requested_mode()}, but {objections[0]}")
    return ["off", ", and ".join(objections) or "PROBE_CUDA is off, or this platform has no CUDA"]


def _settings(choice: str, compiler: Nvcc | Nvrtc) -> list[str]:
    archs = _archs(compiler)
    major, minor = compiler.version
    cards = " ".join(f"sm_{arch}" for arch in archs)
    return [
        choice,
        f"{compiler.name} {major}.{minor} for {cards} and PTX",
        ",".join(map(str, archs)),
        str(1000 * major + 10 * minor),
        str(compiler.include_dir),
    ]


def _build(choice: str, arch_list: str, out: str) -> None:
    archs = [int(arch) for arch in arch_list.split(",")]
    # The kernels use nothing newer than Hopper has, so its PTX serves every later card.
    ptx_arch = min(max(archs), _HOPPER)
    _COMPILERS[choice]().build(_CSRC / "cuda/kernels.cu", _CSRC, archs, ptx_arch, Path(out))


if __name__ == "__main__":
    if sys.argv[1:] == ["configure"]:
        print(";".join(_configure()))
    elif len(sys.argv) == 4:
        _build(*sys.argv[1:])
    else:
        raise SystemExit(__doc__)
