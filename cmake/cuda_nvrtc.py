"""Compiles a fatbin with NVIDIA's NVRTC and nvFatbin wheels, on a machine with no toolkit."""

from __future__ import annotations

import ctypes
import sys
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from pathlib import Path
from typing import Any

from cuda_requirements import NVRTC_PACKAGES


class Nvrtc:
    name = "NVRTC"

    def __init__(self) -> None:
        """Raises FileNotFoundError where a wheel is missing."""
        library = _find("cuda_nvrtc/lib/libnvrtc.so.12")
        # NVRTC opens its built-ins by name, and its folder is on no search path.
        for builtins in library.parent.glob("libnvrtc-builtins.so.*"):
            ctypes.CDLL(str(builtins))
        self._nvrtc = ctypes.CDLL(str(library))
        self._nvfatbin = ctypes.CDLL(str(_find("nvfatbin/lib/libnvfatbin.so.12")))
        self.include_dir = _find("cuda_runtime/include/cuda.h").parent

        major, minor, count = c_int(), c_int(), c_int()
        _call(self._nvrtc.nvrtcVersion, byref(major), byref(minor))
        _call(self._nvrtc.nvrtcGetNumSupportedArchs, byref(count))
        known = (c_int * count.value)()
        _call(self._nvrtc.nvrtcGetSupportedArchs, known)
        self.version = (major.value, minor.value)
        self.known_archs = list(known)

    def build(self, source: Path, root: Path, archs: list[int], ptx_arch: int, out: Path) -> None:
        fatbin, size = c_void_p(), c_size_t()
        name = source.name.encode()
        options = _strings("-compress=false")
        _call(self._nvfatbin.nvFatbinCreate, byref(fatbin), options, c_size_t(len(options)))
        for arch in archs:
            cubin = self._compile(source, root, f"sm_{arch}", "CUBIN")
            add = self._nvfatbin.nvFatbinAddCubin
            _call(add, fatbin, cubin, c_size_t(len(cubin)), b"%d" % arch, name)
        ptx = self._compile(source, root, f"compute_{ptx_arch}", "PTX")
        add = self._nvfatbin.nvFatbinAddPTX
        _call(add, fatbin, ptx, c_size_t(len(ptx)), b"%d" % ptx_arch, name, b"")
        _call(self._nvfatbin.nvFatbinSize, fatbin, byref(size))
        image = ctypes.create_string_buffer(size.value)
        _call(self._nvfatbin.nvFatbinGet, fatbin, image)
        _call(self._nvfatbin.nvFatbinDestroy, byref(fatbin))
        out.write_bytes(image.raw)

    def _compile(self, source: Path, root: Path, target: str, product: str) -> bytes:
        program = c_void_p()
        text, name = source.read_bytes(), source.name.encode()
        _call(self._nvrtc.nvrtcCreateProgram, byref(program), text, name, 0, None, None)
        # NVRTC takes a generic lambda for host code, unless told that there is none.
        options = _strings("-std=c++17", "-default-device", f"-arch={target}", f"-I{root}")
        if self._nvrtc.nvrtcCompileProgram(program, len(options), options):
            raise SystemExit(self._fetch(program, "ProgramLog").decode(errors="replace"))
        result = self._fetch(program, product)
        _call(self._nvrtc.nvrtcDestroyProgram, byref(program))
        return result

    def _fetch(self, program: c_void_p, product: str) -> bytes:
        size = c_size_t()
        _call(self._nvrtc[f"nvrtcGet{product}Size"], program, byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        _call(self._nvrtc[f"nvrtcGet{product}"], program, buffer)
        return buffer.raw


def _find(relative: str) -> Path:
    for folder in sys.path:
        path = Path(folder, "nvidia", relative)
        if path.exists():
            return path.resolve()
    fix = " ".join(f"'{name}'" for name in NVRTC_PACKAGES)
    raise FileNotFoundError(f"nvidia/{relative} is not installed (pip install {fix})")


def _strings(*texts: str) -> ctypes.Array[c_char_p]:
    return (c_char_p * len(texts))(*(text.encode() for text in texts))


def _call(function: Any, *arguments: object) -> None:
    if code := function(*arguments):
        raise SystemExit(f"{function.__name__} failed with code {code}")
