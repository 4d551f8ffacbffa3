"""TensorFlow's wheel and JAX's CUDA plugin, on the stand-in. To run some tests by themselves:

python -m tests.stand_in_gpu --gpus 2 -m pytest -s tests/stand_in_gpu/on_gpu -k NAME
"""

import re
import shutil
import sys

import pytest

import probe
from tests.cuda.tools import ROOT, require, require_stand_in, run
from tests.stand_in_gpu.build import JAX_PLUGIN

STAND_IN = [sys.executable, "-m", "tests.stand_in_gpu"]
# Those of the CPU's tests that reach the most, and need no NCCL.
ALSO_WITH_JAX = [
    "tests/on_jax/test_devices.py::test_shards_are_scanned_where_they_lie",
    "tests/on_jax/test_devices.py::test_a_run_keeps_its_steps_when_it_moves_between_devices",
    "tests/on_jax/test_steps.py::test_a_step_that_outlives_its_probe_or_is_exported_runs_without_it",
    "tests/on_jax/test_steps.py::test_steps_within_one_program_keep_their_order_and_their_taps[scan]",
    "tests/on_jax/test_steps.py::test_wrap_records_what_the_optimizer_did_and_keeps_its_state[jit]",
]
LAUNCH_OF_PTX = """
import ctypes, sys
cuda, context, module, kernel = ctypes.CDLL("libcuda.so.1"), *(ctypes.c_void_p() for _ in range(3))
ptx = b".version 8.0 .entry odd() { %s; ret; }" % sys.argv[1].encode()
cuda.cuInit(0)
cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
cuda.cuCtxSetCurrent(context)
cuda.cuModuleLoadData(ctypes.byref(module), ptx)
cuda.cuModuleGetFunction(ctypes.byref(kernel), module, b"odd")
print(cuda.cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, None, None, None), flush=True)
cuda.cudnnConvolutionForward()
"""


@pytest.fixture(autouse=True)
def tools():
    require_stand_in()
    require(shutil.which("nvcc"), "XLA needs libdevice, which comes with nvcc")


@pytest.fixture
def jax_on_cuda(monkeypatch):
    require(JAX_PLUGIN, "needs the folder of JAX's CUDA plugin in PROBE_TEST_JAX_CUDA")
    monkeypatch.setenv("JAX_PLATFORMS", "cuda")  # so that it cannot fall back to the CPU


def assert_all_pass(gpus, *tests):
    output = run(*STAND_IN, "--gpus", gpus, "-m", "pytest", "-qs", *tests).stdout
    assert re.search(r"^\d+ passed", output, re.MULTILINE), output
    assert "skipped" not in output


def test_everything_on_gpu_passes():
    assert_all_pass(2, "tests/stand_in_gpu/on_gpu")


def test_everything_with_jax_passes(jax_on_cuda):
    assert_all_pass(4, "tests/stand_in_gpu/with_jax", *ALSO_WITH_JAX)


def test_the_cuda_kernel_records_every_step_of_the_flax_transformer(jax_on_cuda, tmp_path):
    example = ROOT / "examples/flax_transformer.py"
    trace = run("env", "-C", tmp_path, f"PYTHONPATH={ROOT}", *STAND_IN, "--trace", example).stderr
    assert "probe:" not in trace
    assert trace.count("\tprobe_scan\t") == 50 * 5  # two taps, each way, and the gradients
    logdir = tmp_path / "runs/flax_transformer"
    recorded = probe.load(logdir)
    assert (recorded.steps.tolist(), len(recorded.names)) == (list(range(50)), 30)
    assert all((recorded[name].size > 0).all() for name in recorded.names)
    assert recorded.loss[-1] < recorded.loss[0] / 2
    report = run(sys.executable, "-m", "probe", "report", logdir).stdout
    assert "act_grad/block0" in report
    assert "No numerical problem found" in report


@pytest.mark.parametrize(
    ("instruction", "output", "culprit"),
    [("wgmma.fence", "", "the kernel odd"), ("membar.gl", "0\n", "cudnnConvolutionForward")],
)
def test_what_cannot_be_run_ends_the_process(tmp_path, instruction, output, culprit):
    (tmp_path / "launch.py").write_text(LAUNCH_OF_PTX)
    done = run(*STAND_IN, tmp_path / "launch.py", instruction, check=False)
    assert (done.returncode, done.stdout) == (70, output)
    assert done.stderr.endswith(f"cannot run {culprit}\n")
