"""Keras 2 and DeepXDE, in a process of their own: the choice of Keras is made at import."""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(
    not all(map(importlib.util.find_spec, ["tf_keras", "deepxde", "tensorflow_probability"])),
    reason="needs tf-keras, deepxde and tensorflow-probability",
)


@pytest.fixture(scope="module")
def results():
    process = subprocess.run(
        [sys.executable, "-m", "tests.explain.keras_2_steps"],
        cwd=Path(__file__).parents[2],
        env={**os.environ, "TF_USE_LEGACY_KERAS": "1", "DDE_BACKEND": "tensorflow"},
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    everything = json.loads(process.stdout.splitlines()[-1])
    return {
        name: [f for f in found if f["severity"] != "note"] for name, found in everything.items()
    }


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("right", []),
        ("right_legacy", []),
        ("not_scaled", ["loss-scale-forgotten"]),
        ("not_unscaled", ["loss-scale-not-unscaled"]),
        ("neither", ["loss-scale-unused"]),
        ("fit", []),
        ("fit_overflow", ["overflow"]),
        ("deepxde_656", ["count-overflow"]),
    ],
)
def test_kinds(results, name, expected):
    assert [finding["kind"] for finding in results[name]] == expected


def test_layer_is_named(results):
    assert "rescale" in results["fit_overflow"][0]["where"]


def test_deepxde_gets_no_error_one_sample_earlier(results):
    assert all(finding["severity"] == "warning" for finding in results["deepxde_655"])


def test_deepxde_is_told_of_the_count(results):
    (finding,) = results["deepxde_656"]
    assert finding["severity"] == "error"
    assert "65,600" in finding["message"]
    assert "deepxde/" in finding["where"]
