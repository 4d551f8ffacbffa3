"""What the compilers make of the kernel."""

import os
import re
import shutil
import sys
from pathlib import Path

import pytest

from tests.cuda.tools import find_program, kernels_path, require, run

BEFORE_BLACKWELL = {60, 70, 75, 80, 86, 89, 90}
# Each dtype's hot loop on sm_90, by an instruction that only it has: the values in a turn, and the
# most instructions for each. The second figure is for a turn that meets overflow, inf or NaN.
HOT_LOOPS = {
    "HADD2.F32": (32, 9, 13),
    "F2F.F64.BF16": (32, 9.5, 13.5),
    "F2F.F64.F32": (16, 14, 22),
    "ISETP.LT.U32.AND.EX": (4, 36, 55),
}


def cuobjdump(*arguments):
    path = f"{Path(find_program('nvdisasm')).parent}{os.pathsep}{os.environ['PATH']}"
    return run(find_program("cuobjdump"), *arguments, PATH=path).stdout


def archs_in(path):
    return {int(arch) for arch in re.findall(r"sm_(\d+)\.cubin", cuobjdump("--list-elf", path))}


def branches(instructions):
    found = {at: re.search(r"BRA\b.*0x(\w+)", text) for at, text in instructions.items()}
    return [(at, int(branch[1], 16)) for at, branch in found.items() if branch]


def hot_loops(instructions):
    """The bodies of the loops that count vectors and hold no barrier."""
    for end, start in branches(instructions):
        body = {at: text for at, text in instructions.items() if start <= at <= end}
        code = " ".join(body.values())
        if "LDG.E.128" in code and "ATOMS" in code and "BAR" not in code:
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
        (mark,) = (mark for mark in HOT_LOOPS if any(mark in text for text in body.values()))
        found.append(mark)
        values, most, most_if_rare = HOT_LOOPS[mark]
        (skip, to), _ = branches(body)  # past the rare path, and back to the top
        common = [text for at, text in body.items() if not skip < at < to]
        assert all("LDG.E.128" in text for text in body.values() if re.search(r"\bLD[GS]?\b", text))
        assert sum("ATOMS" in text for text in common) == values
        assert len(common) <= most * values and len(body) <= most_if_rare * values, mark
    assert sorted(found) == sorted(HOT_LOOPS)


def test_the_installed_libraries_hold_every_architecture_and_ptx():
    path = kernels_path()
    assert archs_in(path) >= BEFORE_BLACKWELL
    assert "sm_90.ptx" in cuobjdump("--list-ptx", path)


def test_the_installed_kernel_loads_16_bytes_and_spills_nothing():
    assert_fit_for_hopper(kernels_path())


@pytest.mark.parametrize("kernel", ["probe_scan", "probe_largest", "probe_round"])
def test_no_card_before_sm_120_spills_or_copies_the_kernels_argument(kernel):
    listing = cuobjdump("-fun", kernel, "-res-usage", kernels_path())
    usage = re.findall(
        r"arch = sm_(\d+)\n(?:(?!arch =).*\n)*.*STACK:(\d+) \S+ LOCAL:(\d+)", listing
    )
    unspilt = {int(arch) for arch, stack, local in usage if stack == local == "0"}
    assert unspilt >= {arch for arch in archs_in(kernels_path()) if arch < 120}, listing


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
