"""Which compiler a build takes, on machines with and without a toolkit."""

import importlib
import sys

import pytest

from tests.cuda.tools import ROOT, run

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="CUDA is built only on Linux")


@pytest.fixture
def toolchain(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(ROOT / "cmake")
    monkeypatch.delenv("PROBE_CUDA", raising=False)
    monkeypatch.setenv("CUDACXX", str(tmp_path / "nvcc"))
    return importlib.import_module("cuda_requirements")


def install_nvcc(folder, release, compiles=True):
    script = f'[ "$1" = --version ] && echo "release {release}," || exit {int(not compiles)}'
    (folder / "nvcc").write_text(f"#!/bin/sh\n{script}\n")
    (folder / "nvcc").chmod(0o755)


@pytest.mark.parametrize(
    ("release", "compiles", "driver", "choice", "reason"),
    [
        (None, True, 12, "nvrtc", "not found"),
        ("13.0", True, 0, "nvcc", "found"),
        ("13.0", True, 13, "nvcc", "found"),
        ("12.4", True, 13, "nvcc", "found"),
        ("13.0", True, 12, "nvrtc", "the driver runs CUDA 12"),
        ("11.8", True, 12, "nvrtc", "older than CUDA 12"),
        ("12.4", False, 12, "nvrtc", "cannot compile"),
    ],
)
def test_nvrtc_is_required_unless_nvcc_will_do(
    toolchain, monkeypatch, tmp_path, release, compiles, driver, choice, reason
):
    if release:
        install_nvcc(tmp_path, release, compiles)
    monkeypatch.setattr(toolchain, "_driver_major", lambda: driver)
    assert toolchain.choose()[0] == choice
    assert reason in toolchain.choose()[1]
    assert toolchain.requirements() == (toolchain.NVRTC_PACKAGES if choice == "nvrtc" else [])


def test_off_requires_nothing(toolchain, monkeypatch):
    monkeypatch.setenv("PROBE_CUDA", "OFF")
    assert toolchain.requirements() == []


def configure_without_packages(**environment):
    script = [sys.executable, "-S", "cmake/cuda_fatbin.py", "configure"]
    return run(*script, check=False, PYTHONPATH="", **environment)


def test_with_no_compiler_the_build_goes_on_and_says_why(toolchain):
    result = configure_without_packages()
    assert result.returncode == 0
    assert result.stdout.startswith("off;nvcc was not found")
    assert "pip install 'nvidia-cuda-nvrtc-cu12" in result.stdout


@pytest.mark.parametrize(
    ("mode", "cause"),
    [("nvcc", "nvcc was not found"), ("nvrtc", "is not installed"), ("yes", "must be one of")],
)
def test_a_demand_that_cannot_be_met_stops_the_build(toolchain, mode, cause):
    result = configure_without_packages(PROBE_CUDA=mode)
    assert result.returncode != 0
    assert cause in result.stderr


def test_an_unknown_architecture_is_refused(toolchain, monkeypatch):
    class Compiler:
        known_archs = (60, 75, 90)

    archs = importlib.import_module("cuda_fatbin")._archs
    monkeypatch.setenv("PROBE_CUDA_ARCHS", "90,75")
    assert archs(Compiler()) == [75, 90]
    monkeypatch.setenv("PROBE_CUDA_ARCHS", "90,60")
    with pytest.raises(SystemExit, match="has '60'; choose from 75,90"):
        archs(Compiler())
