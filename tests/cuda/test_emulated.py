"""The shipped kernel source, run on the host through the shipped launch code."""

import shutil
import sys

import pytest

from tests.cuda.scenarios import KERNEL_SCENARIOS, LAUNCH_SCENARIOS
from tests.cuda.tools import ROOT, cuda_module_path, require, run

EMULATOR = ROOT / "tests/cuda/emulator"
SANITIZERS = ["-O1", "-fsanitize=address,undefined,bounds-strict", "-fno-sanitize-recover=all"]


class Builder:
    def __init__(self, folder, flags):
        cuda_module_path()
        require(shutil.which("g++"), "g++ is not installed")
        settings = run(sys.executable, "cmake/cuda_fatbin.py", "configure").stdout.split(";")
        require(settings[0] != "off", f"there is no cuda.h: {settings[1]}")
        self.command = ["g++", "-std=c++17", "-fPIC", *flags, "-isystem", settings[-1].strip()]
        self.objects = [folder / "driver.o", folder / "threads.o"]
        for path in self.objects:
            run(*self.command, "-c", EMULATOR / f"{path.stem}.cc", "-o", path)
        self.driver = self.link(ROOT / "csrc", folder)

    def link(self, csrc, folder):
        sources = [f"-I{csrc}", EMULATOR / "kernels.cc", *self.objects]
        # Not named libcuda.so.1 on disk, so that nothing can pick it up by accident.
        run(*self.command, "-shared", "-Wl,-soname,libcuda.so.1", *sources, "-o", folder / "gpu.so")
        return folder / "gpu.so"


@pytest.fixture(scope="module")
def builder(tmp_path_factory):
    return Builder(tmp_path_factory.mktemp("emulator"), ["-O2", "-fvisibility-inlines-hidden"])


def play(driver, *names, **options):
    return run(sys.executable, "-m", "tests.cuda.scenarios", driver, *names, **options)


def mutated(folder, old, new):
    shutil.copytree(ROOT / "csrc", folder / "csrc")
    path = folder / "csrc/cuda/scan_block.cuh"
    source = path.read_text()
    assert source.count(old) == 1
    path.write_text(source.replace(old, new))
    return folder / "csrc"


@pytest.mark.parametrize("name", [s.__name__ for s in KERNEL_SCENARIOS + LAUNCH_SCENARIOS])
def test_scenario(builder, name):
    assert play(builder.driver, name).stdout == f"passed {name}\n"


def test_sanitizers_pass_the_kernel_and_catch_a_read_past_the_end(tmp_path):
    builder = Builder(tmp_path, SANITIZERS)
    runtimes = [
        run("g++", f"-print-file-name={name}").stdout.strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    require("/" in runtimes[0], "g++ has no AddressSanitizer")
    environment = {
        "LD_PRELOAD": " ".join(runtimes),
        "ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0",
    }
    names = [scenario.__name__ for scenario in KERNEL_SCENARIOS]
    assert play(builder.driver, *names, **environment).stdout.count("passed") == len(names)

    overrun = mutated(tmp_path, "if (offset < bytes)", "if (offset <= bytes)")
    driver = builder.link(overrun, tmp_path)
    result = play(driver, "unaligned_heads_and_tails", check=False, **environment)
    assert "heap-buffer-overflow" in result.stderr


GRIDS = "any_grid_and_any_order"
MISTAKES = {
    "no barrier after clearing": ("__syncthreads();  // the state is clear", "", GRIDS),
    "no barrier after counting": ("__syncthreads();  // every value", "//", GRIDS),
    "no barrier after folding": ("__syncthreads();  // the totals", "//", GRIDS),
    "a tile too few": ("tile < block_end;", "tile + 1 < block_end;", GRIDS),
    "a tile too many": (
        "(blockIdx.x + 1) / gridDim.x",
        "(blockIdx.x + 1) / gridDim.x + (blockIdx.x + 1 < gridDim.x)",
        GRIDS,
    ),
    "no early flush": ("tiles = kMaxTilesPerFlush;", ";", "one_block_outlasts_its_16_bit_counts"),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_planted_mistake_is_caught(builder, tmp_path, mistake):
    old, new, scenario = MISTAKES[mistake]
    result = play(builder.link(mutated(tmp_path, old, new), tmp_path), scenario, check=False)
    assert "AssertionError" in result.stderr, result.stderr
