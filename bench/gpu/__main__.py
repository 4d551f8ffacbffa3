"""Builds probe, checks its CUDA path on this machine's GPU, and times it. See docs/gpu.md."""

from __future__ import annotations

import argparse
import dataclasses
import importlib.util
import json
import os
import shutil
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from bench.gpu import build, report
from bench.gpu.stages import Runner, Stage

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / "build/gpu"
CONTENDERS = BUILD / "libcontenders.so"
PYTHON = sys.executable
NVCC = os.environ.get("CUDACXX", "nvcc")
OP_TESTS = ["tests/tf/test_routes.py", "tests/attach/test_record.py"]
STEP_BENCHMARK = "--only record steps --models cnn --modes graph jit --seconds 10"

# In seconds. The training steps, and TensorFlow's stages where they run, come on top of the total.
TOTAL_LIMIT, BUILD_LIMIT, CHECK_LIMIT, STEP_LIMIT, TENSORFLOW_LIMIT = 290, 180, 80, 240, 240

_STEP_FILE = BUILD / "step.json"
_TORCH_GPU = "import torch; exit(not torch.cuda.is_available())"
_NEED_CUPY = ("bench.gpu.timing", "tests.cuda.through_cupy")
_STATUS = "from probe._scan.device import cuda_status as s; ok, why = s(); print(why); exit(not ok)"
_TENSORFLOW_GPU = "import tensorflow as tf; exit(not tf.config.list_physical_devices('GPU'))"


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.gpu", description=__doc__)
    parser.add_argument("--out", type=Path, default=BUILD / "results", help="for the results")
    parser.add_argument("--rehearse", action="store_true", help="succeed even with no GPU")
    options = parser.parse_args()
    out = options.out.resolve()
    # A run that is killed leaves the log and the timings so far.
    log, timings, results_file = out / "log.txt", out / "timings.jsonl", out / "results.json"
    for path in (log, timings, _STEP_FILE, _torch_step_file()):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("")
    results_file.unlink(missing_ok=True)

    runner = Runner(ROOT, log, _environment())
    stages, status = _run_stages(runner, timings, options.rehearse)
    rows = [json.loads(line) for line in timings.read_text().split("\n")[:-1]]
    step, torch_step = (
        json.loads(f.read_text() or "null") for f in (_STEP_FILE, _torch_step_file())
    )
    step_targets = report.step_targets(step) + report.step_targets(torch_step, "PyTorch GPT-2")
    results = {
        "status": status,
        "stages": [dataclasses.asdict(stage) for stage in stages],
        "targets": report.targets(rows) + report.scaled_targets(rows) + step_targets,
        "step": step,
        "torch_step": torch_step,
        "timings": rows,
    }
    results_file.write_text(json.dumps(results, indent=1) + "\n")
    timings.unlink()
    runner.note("summary", summary := report.render(results))
    print(f"\n{summary}\n\nResults: {results_file} and {log}")
    passed = all(stage.outcome in ("passed", "skipped") for stage in stages)
    return 0 if passed and not any(row["errors"] for row in rows) else 1


def _environment() -> dict[str, str]:
    def ahead(name: str, folder: Path) -> str:
        return os.pathsep.join(filter(None, [str(folder), os.environ.get(name)]))

    return os.environ | {
        "PATH": ahead("PATH", Path(PYTHON).parent),
        "PYTHONPATH": ahead("PYTHONPATH", BUILD / "site"),
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # the checks share the GPU
    }


def _run_stages(runner: Runner, timings: Path, rehearse: bool) -> tuple[list[Stage], str]:
    deadline = time.monotonic() + TOTAL_LIMIT
    with_tensorflow = bool(importlib.util.find_spec("tensorflow")) and (
        runner.run("TensorFlow GPU", [[PYTHON, "-c", _TENSORFLOW_GPU]], 60).outcome == "passed"
    )
    builds = {
        "build": build.probe_commands(BUILD / "cmake", BUILD / "site", with_tensorflow),
        "build rivals": [build.rivals_command(NVCC, "sm_90" if rehearse else "native", CONTENDERS)],
    }
    stages = _together(runner, builds, BUILD_LIMIT)
    if stages[0].outcome != "passed":
        return stages, "not built"

    self_test = runner.run("self-test", [[PYTHON, "-c", _STATUS]], 30)
    status = self_test.detail
    if self_test.outcome != "passed":
        stages.append(Stage("GPU stages", "skipped" if rehearse else "failed", 0, "no usable GPU"))
        rehearsals: dict[str, list[list[object]]] = {
            "JAX on the CPU": [_module("tests.cuda.through_jax", "cpu")],
            "step on the CPU": [_module("bench.gpu.step", os.devnull, "--tiny")],
            "imports": [[PYTHON, "-c", f"import {name}"] for name in _NEED_CUPY],
        }
        return stages + _together(runner, rehearsals, CHECK_LIMIT), status

    stages += [self_test, *_check(runner, min(CHECK_LIMIT, deadline - time.monotonic()))]
    timing = _module("bench.gpu.timing", CONTENDERS, timings)
    stages.append(runner.run("timing", [timing], deadline - time.monotonic()))
    step = _module("bench.gpu.step", _STEP_FILE)
    stages.append(runner.run("training step", [step], STEP_LIMIT))
    return [*stages, _torch(runner), *_tensorflow(runner, with_tensorflow)], status


def _torch_step_file() -> Path:
    return _STEP_FILE.with_name("torch_step.json")


def _torch(runner: Runner) -> Stage:
    if runner.run("PyTorch GPU", [[PYTHON, "-c", _TORCH_GPU]], 60).outcome != "passed":
        return Stage("PyTorch step", "skipped", 0, "no PyTorch with a GPU")
    step = _module("bench.gpu.torch_step", _torch_step_file())
    return runner.run("PyTorch step", [step], STEP_LIMIT)


def _check(runner: Runner, limit_s: float) -> list[Stage]:
    checks = {
        "CuPy": [_module("tests.cuda.through_cupy")],
        "JAX": [_module("tests.cuda.through_jax", "cuda")],
        "ring": [_module("tests.cuda.ring_laps")],
    }
    watched = {
        f"{tool}, {part}": (tool, module)
        for tool in ("memcheck", "racecheck")
        for part, module in {"scan": "through_cupy", "ring": "ring_laps"}.items()
    }
    sanitizer = shutil.which("compute-sanitizer")
    if sanitizer is None:
        why = "compute-sanitizer is not installed"
        return _together(runner, checks, limit_s) + [Stage(n, "skipped", 0, why) for n in watched]
    for name, (tool, module) in watched.items():
        # CuPy makes calls that it expects to fail, and probe checks its own.
        options = ["--tool", tool, "--error-exitcode", 1, "--report-api-errors", "no"]
        checks[name] = [[sanitizer, *options, *_module(f"tests.cuda.{module}", "--small")]]
    return _together(runner, checks, limit_s)


def _tensorflow(runner: Runner, present: bool) -> list[Stage]:
    commands = {
        "TensorFlow tests": _module("pytest", "-q", *OP_TESTS),
        "TensorFlow step": _module("bench", *STEP_BENCHMARK.split()),
    }
    if not present:
        return [Stage(name, "skipped", 0, "no TensorFlow with a GPU") for name in commands]
    return [runner.run(name, [command], TENSORFLOW_LIMIT) for name, command in commands.items()]


def _module(*arguments: object) -> list[object]:
    return [PYTHON, "-m", *arguments]


def _together(runner: Runner, work: dict[str, list[list[object]]], limit_s: float) -> list[Stage]:
    with ThreadPoolExecutor(len(work)) as pool:
        return list(pool.map(lambda name: runner.run(name, work[name], limit_s), work))


if __name__ == "__main__":
    sys.exit(main())
