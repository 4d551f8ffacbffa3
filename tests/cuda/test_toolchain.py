"""Which compiler a build takes, on machines with and without a toolkit."""

import importlib
import re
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
    (folder / "nvcc").write_text(f"""#!/bin/sh
case $2 in
  --version) echo "release {release}," ;;
  --list-gpu-code) echo sm_75 sm_87 sm_90 ;;
  *) echo "null.o : /toolkit/include/cuda.h"; exit {int(not compiles)} ;;
esac
""")
    (folder / "nvcc").chmod(0o755)


def configure_without_packages(**environment):
    script = [sys.executable, "-S", "cmake/cuda_fatbin.py", "configure"]
    return run(*script, check=False, PYTHONPATH="", **environment)


@pytest.mark.parametrize(("mode", "fetches"), [("", 1), ("nvrtc", 1), ("nvcc", 0), ("OFF", 0)])
def test_nvrtc_is_fetched_unless_it_is_ruled_out(toolchain, monkeypatch, mode, fetches):
    monkeypatch.setenv("PROBE_CUDA", mode)
    assert toolchain.requirements() == toolchain.NVRTC_PACKAGES * fetches


def test_the_default_is_cuda_12_from_sm_60_even_beside_nvcc_13(toolchain, tmp_path):
    install_nvcc(tmp_path, "13.0")
    settings = run(sys.executable, "cmake/cuda_fatbin.py", "configure", PROBE_CUDA_ARCHS="").stdout
    compiler, _, archs, version, _ = settings.split(";")
    assert (compiler, version[:2]) == ("nvrtc", "12")
    assert archs.startswith("60,70,75,80,86,89,90,100,")


@pytest.mark.parametrize(
    ("release", "compiles", "outcome"),
    [
        ("13.0", True, "nvcc;nvcc 13.0 for sm_75 sm_90 and PTX;75,90;13000;/toolkit/include"),
        (None, True, "off;.*pip install 'nvidia-cuda-nvrtc-cu12.*nvcc was not found"),
        ("11.8", True, "off;.*older than CUDA 12"),
        ("12.4", False, "off;.*does not work"),
    ],
)
def test_without_nvrtc_a_build_takes_nvcc_or_says_why_not(
    toolchain, tmp_path, release, compiles, outcome
):
    if release:
        install_nvcc(tmp_path, release, compiles)
    result = configure_without_packages(PROBE_CUDA_ARCHS="")
    assert result.returncode == 0
    assert re.match(outcome, result.stdout), result.stdout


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
        known_archs = (52, 75, 90)

    archs = importlib.import_module("cuda_fatbin")._archs
    monkeypatch.setenv("PROBE_CUDA_ARCHS", "90,75")
    assert archs(Compiler()) == [75, 90]
    monkeypatch.setenv("PROBE_CUDA_ARCHS", "90,52")
    with pytest.raises(SystemExit, match="has '52'; choose from 75,90"):
        archs(Compiler())
