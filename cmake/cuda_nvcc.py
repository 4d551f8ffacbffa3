"""Compiles a fatbin with a CUDA toolkit's nvcc."""

from __future__ import annotations

import re
import subprocess
from pathlib import Path

from cuda_requirements import find_nvcc, nvcc_version


class Nvcc:
    name = "nvcc"

    def __init__(self) -> None:
        """Raises FileNotFoundError where there is no toolkit for CUDA 12 or later."""
        path = find_nvcc()
        if path is None:
            raise FileNotFoundError("nvcc was not found")
        self.path = path
        self.version = nvcc_version(path)
        if self.version < (12, 0):
            raise FileNotFoundError(f"{path} is older than CUDA 12")
        self.known_archs = [int(n) for n in re.findall(r"sm_(\d+)\b", self._run("--list-gpu-code"))]

    @property
    def include_dir(self) -> Path:
        # Asked of nvcc, since it may be a wrapper or a link far from its toolkit.
        headers = self._run("-M", "-x", "c++", "-include", "cuda.h", "/dev/null")
        match = re.search(r"(?:\\ |\S)+/cuda\.h\b", headers)
        if match is None:
            raise FileNotFoundError(f"{self.path} has no cuda.h")
        return Path(match[0].replace("\\ ", " ")).parent.resolve()

    def build(self, source: Path, root: Path, archs: list[int], ptx_arch: int, out: Path) -> None:
        self._run(
            *("-fatbin", "-std=c++17", f"-I{root}", "-Wno-deprecated-gpu-targets"),
            # Newer toolkits compress in a way that older drivers of their series cannot read.
            "--no-compress",
            *(f"-gencode=arch=compute_{arch},code=sm_{arch}" for arch in archs),
            f"-gencode=arch=compute_{ptx_arch},code=compute_{ptx_arch}",
            *(str(source), "-o", str(out)),
        )

    def _run(self, *arguments: str) -> str:
        command = [self.path, *arguments]
        return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
