"""The shipped kernel source, run on the host through the shipped launch code."""

import shutil
import sys

import numpy as np
import pytest

from probe._core import record
from tests.cuda.ring_laps import compare
from tests.cuda.ring_scenarios import RING_SCENARIOS
from tests.cuda.scenarios import KERNEL_SCENARIOS, LAUNCH_SCENARIOS
from tests.cuda.tools import ROOT, require, require_stand_in, run
from tests.stand_in_gpu import build

SANITIZERS = ["-O1", "-fsanitize=address,undefined,bounds-strict", "-fno-sanitize-recover=all"]
SANITIZERS += ["-DPROBE_HAS_DPX=0"]  # the other tests run Hopper's arithmetic


@pytest.fixture(autouse=True)
def tools():
    require_stand_in()


def play(driver, *names, **options):
    return run(sys.executable, "-m", "tests.cuda.scenarios", driver, *names, **options)


def mutated(folder, old, new):
    shutil.copytree(ROOT / "csrc", folder / "csrc")
    (path,) = (path for path in folder.glob("csrc/cuda/*.cuh") if old in path.read_text())
    source = path.read_text()
    assert source.count(old) == 1
    path.write_text(source.replace(old, new))
    return folder / "csrc"


@pytest.mark.parametrize("name", [s.__name__ for s in KERNEL_SCENARIOS + LAUNCH_SCENARIOS])
def test_scenario(name):
    assert play(build.driver(), name).stdout == f"passed {name}\n"


def test_the_ring():
    names = [scenario.__name__ for scenario in RING_SCENARIOS]
    assert play(build.driver(), *names).stdout.count("passed") == len(names)


def test_the_check_that_laps_a_ring_on_a_card():
    preload = {"LD_PRELOAD": str(build.driver())}
    output = run(sys.executable, "-m", "tests.cuda.ring_laps", "--small", **preload).stdout
    assert output.count("passed") == 3


def test_that_check_catches_rows_that_are_torn_stale_or_lost_in_silence():
    rows, tags = np.random.default_rng(0).integers(1, 99, (9, record.WIDTH)), np.arange(9)
    rows[:, record.SQUARES :] = np.outer(tags + 1.0, [1, 0, 0, 0]).view(np.int64)
    expected = list(zip(tags.tolist(), rows, strict=True))

    def taken(*places, rows=rows, lost=False):
        return rows[list(places)], tags[list(places)], lost

    assert compare([taken(0, 1), taken(2), taken(lost=True), taken(7, 8)], expected) == 5
    torn, old_norm = rows.copy(), rows.copy()
    torn[8, 64:], old_norm[8, record.SQUARES] = rows[0, 64:], rows[0, record.SQUARES]
    for pieces in (
        [taken(*range(9), rows=torn)],
        [taken(*range(9), rows=old_norm)],
        [taken(0, 1), taken(7, 8)],
        [taken(0, 1, 2), taken(1, 2, 3, 4, 5, 6, 7, 8, lost=True)],
        [taken(0, 1), taken(6, 7, lost=True)],
    ):
        with pytest.raises(AssertionError):
            compare(pieces, expected)


def test_sanitizers_pass_the_kernel_and_catch_a_read_past_the_end(tmp_path):
    runtimes = [
        run("g++", f"-print-file-name={name}").stdout.strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    require("/" in runtimes[0], "g++ has no AddressSanitizer")
    environment = {
        "LD_PRELOAD": " ".join(runtimes),
        "ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0",
    }
    names = [scenario.__name__ for scenario in KERNEL_SCENARIOS + RING_SCENARIOS]
    driver = build.driver(flags=SANITIZERS)
    assert play(driver, *names, **environment).stdout.count("passed") == len(names)

    overrun = mutated(tmp_path, "if (offset < bytes)", "if (offset <= bytes)")
    driver = build.driver(overrun, SANITIZERS)
    result = play(driver, "unaligned_heads_and_tails", check=False, **environment)
    assert "heap-buffer-overflow" in result.stderr


GRIDS, ROWS = "any_grid_and_any_order", "rows_are_right_in_any_order_of_blocks_and_warps"
MISTAKES = {
    "no barrier after clearing": ("__syncthreads();  // the state is clear", "", GRIDS),
    "no barrier after counting": ("__syncthreads();  // every value", "//", GRIDS),
    "no barrier after folding": ("__syncthreads();  // the totals", "//", GRIDS),
    "the first block appends": ("kFinished) != gridDim.x", "kFinished) != 1", ROWS),
    "no barrier after the loss": ("__syncthreads();  // the loss", "//", ROWS),
    "a tile too few": ("tile < block_end;", "tile + 1 < block_end;", GRIDS),
    "a tile too many": (
        "uint32_t block_end = ",
        "uint32_t block_end = (blockIdx.x + 1 < gridDim.x) + ",
        GRIDS,
    ),
    "no early flush": ("tiles = kMaxTilesPerFlush;", ";", "one_block_outlasts_its_16_bit_counts"),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_planted_mistake_is_caught(tmp_path, mistake):
    old, new, scenario = MISTAKES[mistake]
    result = play(build.driver(mutated(tmp_path, old, new)), scenario, check=False)
    assert "AssertionError" in result.stderr, result.stderr
