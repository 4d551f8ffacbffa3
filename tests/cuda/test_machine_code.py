"""What the compilers make of the kernel."""

import os
import re
import sys
from pathlib import Path

import pytest

from probe._core.native import library_path
from tests.cuda.tools import cuda_module_path, find_program, require, run

BEFORE_BLACKWELL = {75, 80, 86, 89, 90}
# For each dtype's hot loop on sm_90: (values counted, loads, most instructions for a value).
# To keep up with an H100's memory a float16 value can take about 20 instructions.
HOT_LOOPS = [(4, 2, 60), (16, 4, 23), (32, 4, 20), (32, 4, 20)]


def cuobjdump(*arguments):
    path = f"{Path(find_program('nvdisasm')).parent}{os.pathsep}{os.environ['PATH']}"
    return run(find_program("cuobjdump"), *arguments, PATH=path).stdout


def archs_in(path):
    return {int(arch) for arch in re.findall(r"sm_(\d+)\.cubin", cuobjdump("--list-elf", path))}


def hot_loops(instructions):
    """The bodies of the loops that count vectors and hold no barrier."""
    for address, text in instructions.items():
        branch = re.search(r"BRA\b.*0x(\w+)", text)
        if branch and (start := int(branch[1], 16)) < address:
            body = [text for at, text in instructions.items() if start <= at <= address]
            if any("LDG.E.128" in x for x in body) and not any("BAR" in x for x in body):
                yield body


def assert_fit_for_hopper(path):
    listing = cuobjdump("-arch", "sm_90", "-fun", "probe_scan", "-sass", "-res-usage", path)
    registers, stack, local = re.search(r"REG:(\d+) STACK:(\d+) \S+ LOCAL:(\d+)", listing).groups()
    assert int(registers) <= 40
    assert stack == local == "0"
    assert not re.search(r"\b(LDL|STL)\b", listing)

    instructions = {int(a, 16): text for a, text in re.findall(r"/\*(\w+)\*/ +(.*?);", listing)}
    found = []
    for body in hot_loops(instructions):
        loads = [text for text in body if re.search(r"\bLD[GS]?\b", text)]
        assert all("LDG.E.128" in text for text in loads)
        assert sum("BRA" in text for text in body) == 1
        if values := sum("ATOMS" in text for text in body):  # not float64's loop for its squares
            found.append((values, len(loads), len(body) / values))
    for (values, loads, each), wanted in zip(sorted(found), HOT_LOOPS, strict=True):
        assert (values, loads) == wanted[:2]
        assert each <= wanted[2]


def test_the_installed_libraries_hold_every_architecture_and_ptx():
    for path in filter(None, [cuda_module_path(), library_path("libprobe_xla.so")]):
        assert archs_in(path) >= BEFORE_BLACKWELL
        assert "sm_90.ptx" in cuobjdump("--list-ptx", path)


def test_the_installed_kernel_loads_16_bytes_and_spills_nothing():
    assert_fit_for_hopper(cuda_module_path())


@pytest.mark.parametrize("compiler", ["nvcc", "nvrtc"])
def test_cuda_12_builds_as_good_a_kernel_and_one_for_sm_70(compiler, tmp_path):
    """PROBE_TEST_NVCC12 is the path of a CUDA 12 nvcc."""
    environment = {"PROBE_CUDA": compiler, "PROBE_CUDA_ARCHS": ""}
    if compiler == "nvcc":
        nvcc = os.environ.get("PROBE_TEST_NVCC12")
        environment["CUDACXX"] = require(nvcc, "PROBE_TEST_NVCC12 is not set")
    script = [sys.executable, "cmake/cuda_fatbin.py"]
    settings = run(*script, "configure", check=False, **environment)
    require(settings.returncode == 0, settings.stderr)
    _, _, archs, version, _ = settings.stdout.split(";")
    assert version.startswith("12")
    assert set(map(int, archs.split(","))) >= {70, *BEFORE_BLACKWELL}

    newest = int(archs.split(",")[-1])
    run(*script, compiler, f"70,90,{newest}", tmp_path / "kernels.fatbin", **environment)
    assert archs_in(tmp_path / "kernels.fatbin") == {70, 90, newest}
    assert_fit_for_hopper(tmp_path / "kernels.fatbin")
