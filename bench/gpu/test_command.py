"""The parts of `python -m bench.gpu` that need no GPU. All times here are made up."""

import itertools
import json
import shutil
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import probe
from bench.gpu import __main__ as command
from bench.gpu import build, report
from bench.gpu.__main__ import ROOT
from bench.gpu.array_statistics import fill_record
from bench.gpu.build import rivals_command
from bench.gpu.contenders import Contender, Library
from bench.gpu.race import race
from bench.gpu.stages import Runner
from bench.gpu.workloads import DTYPES, KINDS, SIZES, make_workload, sample_of
from probe._core import formats, record
from probe._core.stats import stats_from_records

HOST = SimpleNamespace(empty=np.empty, asnumpy=np.copy)


def made_up_rows():
    times = {"probe": 50, "read": 45, "per-block": 60, "per-warp": 55, "cub": 150, "cupy": 9000}
    return [
        {"tensors": tensors, "dtype": dtype, "data": kind, "launches": 1, "bytes": 10**8}
        | {"median_us": times | {"isfinite": 700, "branchless": 65, "ring": 70}, "errors": {}}
        for tensors, dtype, kind in itertools.product(SIZES, DTYPES, KINDS)
    ]


def verdicts(rows):
    return [target["verdict"] for target in report.targets(rows)]


def rendered(rows, step=None):
    stages = [{"name": "CuPy", "outcome": "failed", "seconds": 3.2, "detail": "see the log"}]
    results = {"status": "a GPU", "stages": stages, "timings": rows, "step": step}
    results["targets"] = report.targets(rows) + report.step_targets(step)
    return [
        " ".join(line.split())
        for line in report.render(json.loads(json.dumps(results))).split("\n")
    ]


def test_a_target_is_judged_by_its_worst_data_set():
    rows = made_up_rows()
    assert verdicts(rows) == ["met"] * 5
    rows[1]["median_us"]["read"] = 42  # large float32
    rows[5]["median_us"]["read"] = 42  # large float16
    assert verdicts(rows) == ["missed", "met", "met", "met", "met"]
    rows[12]["median_us"]["ring"] = 81  # ResNet-50
    assert verdicts(rows) == ["missed", "met", "met", "missed", "met"]
    rows[13]["median_us"]["probe"], rows[14]["launches"] = 151, 3
    assert verdicts(rows) == ["missed", "met", "missed", "missed", "missed"]


def test_the_block_formats_are_judged_against_the_read():
    rows = made_up_rows()
    assert [target["verdict"] for target in report.scaled_targets(rows)] == ["not measured"] * 2
    for row in rows:
        row["median_us"] |= {"mxfp8": 100, "nvfp4": 100}  # the read takes 45
    assert [target["verdict"] for target in report.scaled_targets(rows)] == ["missed", "met"]


def test_what_was_not_measured_is_never_met():
    assert verdicts([]) == ["not measured"] * 5
    assert verdicts(made_up_rows()[:5]) == [
        "met",
        "incomplete",
        *["not measured"] * 2,
        "incomplete",
    ]
    rows = made_up_rows()
    del rows[12]["median_us"]["ring"]
    assert verdicts(rows)[3] == "incomplete"
    assert rendered([])[-1] == "Nothing was timed."


def test_the_table_shows_times_failures_and_verdicts():
    rows = made_up_rows()
    del rows[0]["median_us"]["cub"]
    rows[0]["errors"]["cub"] = "out of memory"
    lines = rendered(rows)
    assert "CuPy failed 3 s see the log" in lines
    assert (
        "large float32 normal 2000 90% 50.0 70.0 45.0 65.0 60.0 55.0 failed 9000.0 700.0" in lines
    )
    assert "cub: out of memory" in lines
    assert "ahead of CUB incomplete worst: 3.00x" in lines


@pytest.mark.parametrize(
    ("low", "high", "verdict"), [(0.2, 0.9, "met"), (0.8, 1.1, "too close"), (1.1, 1.3, "missed")]
)
def test_a_step_target_is_judged_by_its_whole_interval(low, high, verdict):
    added = {"value": 0.0085, "low": low / 100, "high": high / 100}
    step = {"device": "H100", "rounds": 40, "unwatched_ms": 50.0}
    lines = rendered([], step | {"overhead": {"gradients": added, "activations": added}})
    assert "GPT-2's training step on H100: 50.0 ms unwatched, in 40 paired rounds." in lines
    assert f"GPT-2, gradients: 1% {verdict} adds 0.85% ({low:.2f}% to {high:.2f}%)" in lines
    assert lines[-1].startswith("GPT-2, activations: 5% met")
    assert [target["verdict"] for target in report.step_targets(None)] == ["not measured"] * 2


def test_workloads_outgrow_l2_and_keep_their_tensors_aligned():
    workload = make_workload(np, [5, 3000, 64], "bfloat16", "half-zero", l2_bytes=10_000)
    assert workload.bytes == 2 * 3069
    assert (len(workload.copies) - 1) * workload.bytes > 3 * 10_000
    first, second = workload.copies[:2]
    assert [(x.ctypes.data - first[0].ctypes.data, x.size) for x in first] == [
        (0, 5),
        (256, 3000),
        (6400, 64),
    ]
    assert np.array_equal(first[1], second[1])
    assert not np.shares_memory(first[1], second[1])


def test_a_race_rotates_buffers_and_times_only_right_answers():
    workload = make_workload(np, [64], "float32", "normal", l2_bytes=128)
    used = []

    def writing(value):
        def prepare(tensors, dtype, records):
            return lambda: (used.append(id(tensors)), records.fill(value + 0))

        return prepare

    def time_us(call):
        call()
        return next(ticks)

    ticks = itertools.count(1)
    contenders = [
        Contender("probe", writing(7), rounds=3),
        Contender("right", writing(7), np.array_equal, rounds=1),
        Contender("wrong", writing(8), np.array_equal),
        Contender("idle", lambda *_: lambda: None, np.array_equal),
        Contender("broken", writing(None)),
    ]
    result = race(HOST, workload, contenders, time_us)
    assert result["samples_us"] == {"probe": [1, 3, 4], "right": [2]}
    assert result["median_us"] == {"probe": 3, "right": 2}
    assert result["errors"].keys() == {"wrong", "idle", "broken"}
    assert used[-4:] == [id(workload.copies[i]) for i in (1, 2, 0, 1)]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kind", KINDS)
def test_the_array_baseline_computes_the_same_statistics(dtype, kind):
    x = sample_of(kind, dtype, 20_000)
    dtype = x.dtype
    records = np.full((1, record.WIDTH), -1)
    with np.errstate(all="ignore"):
        fill_record(np, x.view(f"u{x.itemsize}"), dtype, formats.limits("float16"), records[0])
    stats = stats_from_records(records, [formats.DTYPES.index(dtype)], "float16", 1.0)[0]
    assert stats == probe.scan(x)
    assert stats.norm == pytest.approx(probe.scan(x).norm, rel=1e-4)


def test_a_stage_reports_how_it_ended(tmp_path):
    runner = Runner(ROOT, tmp_path / "log", {})
    good, bad = [sys.executable, "-c", "print(1)"], [sys.executable, "-c", "exit('the cause')"]
    assert runner.run("good", [good, good], 600).outcome == "passed"
    failed = runner.run("bad one", [bad, good], 600)
    assert failed.outcome == "failed"
    assert failed.detail.startswith("the cause")
    assert runner.run("absent", [[tmp_path / "tool"]], 600).detail.endswith("is not installed")
    endless = [sys.executable, "-c", "import signal; signal.pause()"]
    assert runner.run("endless", [endless], 0).outcome == "timed out"
    assert runner.log.read_text().startswith(
        "==== good: passed\n1\n1\n\n==== bad one: failed\nthe c"
    )


def test_a_run_on_a_card_checks_the_ring_under_the_sanitizer_and_leaves_two_files(
    tmp_path, monkeypatch
):
    commands = []

    def run_echo(runner, name, listed, limit_s, run=Runner.run):
        commands.extend(" ".join(map(str, parts)) for parts in listed)
        return run(runner, name, [["echo", f"output of {name}"]], limit_s)

    monkeypatch.setattr(Runner, "run", run_echo)
    monkeypatch.setattr(shutil, "which", lambda name: name)
    monkeypatch.setattr(build, "probe_commands", lambda *_: [])
    monkeypatch.setattr(command, "_STEP_FILE", tmp_path / "step.json")
    monkeypatch.setattr(sys, "argv", ["bench.gpu", "--out", str(tmp_path / "out")])
    assert command.main() == 0
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["log.txt", "results.json"]
    assert "output of racecheck, ring" in (tmp_path / "out/log.txt").read_text()
    assert f"{sys.executable} -m tests.cuda.ring_laps" in commands
    for tool in ("memcheck", "racecheck"):
        assert any(tool in line and "ring_laps --small" in line for line in commands)


@pytest.mark.skipif(not shutil.which("nvcc"), reason="nvcc is not installed")
def test_the_rivals_build_and_plan_as_probe_does(tmp_path):
    subprocess.run(rivals_command("nvcc", "sm_90", tmp_path / "rivals.so"), cwd=ROOT, check=True)
    library = Library(str(tmp_path / "rivals.so"))
    assert library.launches(SIZES["resnet50"], "float32") == 1
    assert library.launches([1] * 500, "float16") == 3
