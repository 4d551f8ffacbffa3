"""The real TensorFlow wheel, on the stand-in. To run some of the tests in on_gpu/ by themselves:

python -m tests.stand_in_gpu --gpus 2 -m pytest -s tests/stand_in_gpu/on_gpu -k NAME
"""

import re
import shutil
import sys

import pytest

from tests.cuda.tools import require, require_stand_in, run

STAND_IN = [sys.executable, "-m", "tests.stand_in_gpu"]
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


def test_everything_on_gpu_passes():
    output = run(*STAND_IN, "--gpus", 2, "-m", "pytest", "-qs", "tests/stand_in_gpu/on_gpu").stdout
    assert re.search(r"^\d+ passed", output, re.MULTILINE), output
    assert "skipped" not in output


@pytest.mark.parametrize(
    ("instruction", "output", "culprit"),
    [("wgmma.fence", "", "the kernel odd"), ("membar.gl", "0\n", "cudnnConvolutionForward")],
)
def test_what_cannot_be_run_ends_the_process(tmp_path, instruction, output, culprit):
    (tmp_path / "launch.py").write_text(LAUNCH_OF_PTX)
    done = run(*STAND_IN, tmp_path / "launch.py", instruction, check=False)
    assert (done.returncode, done.stdout) == (70, output)
    assert done.stderr.endswith(f"cannot run {culprit}\n")
