"""A build fetches TensorFlow only for someone who is installing it."""

import sys

import pytest

from tests.processes import ROOT, python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the op is built only on Linux")

# As pip does, this asks the backend in a child process.
INSTALLER = """
import os, subprocess, sys
subprocess.run([sys.executable, "-c", os.environ["BACKEND"]], check=True)
"""
BACKEND = """
import tensorflow_requirements as module
module.python_with_tensorflow = lambda: {installed}
print(*module.requirements())
"""


def fetched(*arguments, installed=None, setting=""):
    backend = BACKEND.format(installed=installed)
    options = {"cwd": ROOT / "cmake", "BACKEND": backend, "PROBE_TF_OP": setting}
    return python("-c", INSTALLER, "install", *arguments, **options).stdout.strip()


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["."], ""),
        ([".[jax]"], ""),
        ([".[torch,tensorboard]", "pytest"], ""),
        (["/home/tensorflow/test[jax]", "tensorflow-datasets"], ""),
        ([".[tensorflow]"], "tensorflow"),
        (["-e", ".[lint, test]"], "tensorflow"),
        (["tf-numerics-probe[tensorflow,pandas] @ git+https://example.org/probe"], "tensorflow"),
        ([".[tensorflow]", "tensorflow-cpu==2.20.*"], "tensorflow-cpu==2.20.*"),
        (["tensorflow[and-cuda]<2.21", "."], "tensorflow<2.21"),
    ],
)
def test_tensorflow_is_fetched_if_the_command_installs_it(arguments, expected):
    assert fetched(*arguments) == expected


def test_the_users_own_tensorflow_and_the_setting_come_first():
    assert fetched(".[tensorflow]", installed=["python"]) == ""
    assert fetched(".[tensorflow]", setting="OFF") == ""
    assert fetched(".", setting="ON") == "tensorflow"
    assert fetched(".", setting="ON", installed=["python"]) == ""
