"""The parts of the device path that need no driver."""

import ctypes.util
import importlib.util
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import probe
from probe._core.formats import DTYPES
from probe._scan import device
from probe._scan.device_view import views_of
from tests.cuda import checks
from tests.cuda.emulated_gpu import InterfaceArray
from tests.cuda.tools import kernels_path, require, run


@pytest.mark.skipif(bool(ctypes.util.find_library("cuda")), reason="this machine has a driver")
def test_no_driver_is_an_error_with_a_remedy():
    kernels_path()
    usable, line = device.cuda_status()
    assert not usable
    assert "sm_90" in line
    assert "no NVIDIA driver was found" in line
    with pytest.raises(RuntimeError, match=r"cannot scan x on the GPU: no NVIDIA driver.*Fix: "):
        probe.scan(InterfaceArray(np.ones(3, np.float32)))


def test_missing_kernels_are_an_error_with_a_remedy(monkeypatch):
    load_module = device.load_module
    monkeypatch.setattr(device, "load_module", lambda name: load_module("_absent"))
    usable, line = device.cuda_status()
    assert not usable
    assert "not built" in line
    with pytest.raises(RuntimeError, match="PROBE_CUDA=nvrtc pip install"):
        probe.scan(InterfaceArray(np.ones(3, np.float32)))


def test_host_arrays_are_not_taken_for_device_ones():
    x = np.ones(3)
    exporter = SimpleNamespace(__dlpack__=x.__dlpack__, __dlpack_device__=x.__dlpack_device__)
    assert not any(map(device.is_on_device, [x, exporter, x.__dlpack__(), 1.0, "text"]))


def test_a_used_capsule_is_refused():
    capsule = np.ones(3).__dlpack__()
    np.from_dlpack(SimpleNamespace(__dlpack__=lambda **_: capsule))
    with pytest.raises(TypeError, match="not an unused DLPack capsule"):
        probe.scan(capsule)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(), (3, 0), (2, 1, 3)])
def test_tensorflows_capsules_are_read_right(dtype, shape):
    tf = pytest.importorskip("tensorflow")
    x = np.arange(1, 1 + np.prod(shape)).astype(dtype).reshape(shape)
    with tf.device("CPU"):
        tensor = tf.identity(x)
    assert not device.is_on_device(tensor)
    (view,) = views_of([tensor], ["x"])
    del tensor
    assert (DTYPES[view.dtype], view.shape) == (dtype, shape)
    if x.size:
        assert view.strides == x.strides
        assert ctypes.string_at(view.address, x.nbytes) == x.tobytes()


def test_the_jax_checks_pass_on_the_cpu_handler():
    require(importlib.util.find_spec("jax"), "jax is not installed")
    output = run(sys.executable, "-m", "tests.cuda.through_jax", "cpu", JAX_PLATFORMS="cpu").stdout
    assert output.count("passed") == len(checks.VALUE_CHECKS) + 1
