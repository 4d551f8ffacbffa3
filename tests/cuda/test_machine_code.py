"""What the compilers make of the kernel."""

import os
import re
import shutil
import sys
from pathlib import Path

import pytest

from tests.cuda.tools import find_program, kernels_path, require, run

BEFORE_BLACKWELL = {60, 70, 75, 80, 86, 89, 90}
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
    path = kernels_path()
    assert archs_in(path) >= BEFORE_BLACKWELL
    assert "sm_90.ptx" in cuobjdump("--list-ptx", path)


def test_the_installed_kernel_loads_16_bytes_and_spills_nothing():
    assert_fit_for_hopper(kernels_path())


def test_the_oldest_card_reads_the_kernels_argument_in_place():
    # Newer cuobjdumps refuse "-arch sm_60", but still list it.
    listing = cuobjdump("-fun", "probe_scan", "-res-usage", kernels_path())
    usage = listing.split("arch = sm_60")[1].split("arch =")[0]
    assert re.search(r"STACK:0 \S+ LOCAL:0", usage), usage


@pytest.mark.parametrize("nvcc", ["nvcc", os.environ.get("PROBE_TEST_NVCC12")], ids=["path", "12"])
def test_nvcc_builds_as_good_a_kernel(nvcc, tmp_path):
    require(nvcc and shutil.which(nvcc), "needs nvcc, and a CUDA 12 one in PROBE_TEST_NVCC12")
    environment = {"PROBE_CUDA": "nvcc", "PROBE_CUDA_ARCHS": "", "CUDACXX": nvcc}
    script = [sys.executable, "cmake/cuda_fatbin.py"]
    archs = list(map(int, run(*script, "configure", **environment).stdout.split(";")[2].split(",")))
    assert set(archs) >= BEFORE_BLACKWELL - {60, 70}  # CUDA 13 has dropped these

    fatbin = tmp_path / "kernels.fatbin"
    run(*script, "nvcc", f"{archs[0]},90,{archs[-1]}", fatbin, **environment)
    assert archs_in(fatbin) == {archs[0], 90, archs[-1]}
    assert_fit_for_hopper(fatbin)
