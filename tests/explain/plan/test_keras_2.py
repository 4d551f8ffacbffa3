"""The choice of Keras is made at import, so Keras 2 needs a process of its own."""

import importlib.util
from pathlib import Path

import pytest

from tests.processes import ROOT, python


@pytest.mark.skipif(not importlib.util.find_spec("tf_keras"), reason="needs tf-keras")
def test_every_plan_holds_with_keras_2():
    tests = [Path(__file__).with_name(name) for name in ("test_plan.py", "test_survival.py")]
    arguments = ["-m", "pytest", "-q", "-p", "no:cacheprovider", *tests]
    done = python(*arguments, check=False, cwd=ROOT, TF_USE_LEGACY_KERAS="1")
    assert done.returncode == 0, done.stdout
