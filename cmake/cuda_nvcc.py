"""Compiles a fatbin with a CUDA toolkit's nvcc."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
from pathlib import Path


class Nvcc:
    name = "nvcc"

    def __init__(self) -> None:
        """Raises FileNotFoundError where there is no working toolkit for CUDA 12 or later."""
        self.path = _find()
        try:
            release = re.findall(r"release (\d+)\.(\d+)", self._run("--version"))[0]
            self.version = (int(release[0]), int(release[1]))
            # Asked of nvcc, since it may be a wrapper or a link far from its toolkit.
            headers = self._run("-M", "-x", "cu", "-include", "cuda.h", "/dev/null")
            cuda_h = re.findall(r"(?:\\ |\S)+/cuda\.h\b", headers)[0]
        except (subprocess.CalledProcessError, IndexError):
            raise FileNotFoundError(f"{self.path} does not work on this machine") from None
        if self.version < (12, 0):
            raise FileNotFoundError(f"{self.path} is older than CUDA 12")
        self.include_dir = Path(cuda_h.replace("\\ ", " ")).parent.resolve()
        self.known_archs = [int(n) for n in re.findall(r"sm_(\d+)\b", self._run("--list-gpu-code"))]

    def build(self, source: Path, root: Path, archs: list[int], ptx_arch: int, out: Path) -> None:
        self._run(
            *("-fatbin", "-std=c++17", f"-I{root}"),
            # Newer toolkits compress in a way that older drivers of their series cannot read.
            "--no-compress",
            *(f"-gencode=arch=compute_{arch},code=sm_{arch}" for arch in archs),
            f"-gencode=arch=compute_{ptx_arch},code=compute_{ptx_arch}",
            *(str(source), "-o", str(out)),
        )

    def _run(self, *arguments: str) -> str:
        command = [self.path, "-Wno-deprecated-gpu-targets", *arguments]
        return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def _find() -> str:
    """CUDACXX if it is set, as for CMake; otherwise nvcc on PATH or in the toolkit's folder."""
    toolkit = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH") or "/usr/local/cuda"
    named = os.environ.get("CUDACXX")
    for name in [named] if named else ["nvcc", f"{toolkit}/bin/nvcc"]:
        if path := shutil.which(name):
            return path
    raise FileNotFoundError("nvcc was not found")
