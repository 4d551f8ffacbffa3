"""`explain_speed`. Nothing here depends on how long anything takes."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from probe._core.progress import Progress
from probe._explain.engine.replayer import Replayer
from probe._tf.replay import timing
from probe._tf.replay.capture import capture
from probe._tf.replay.rebuild import rebuild
from probe._tf.replay.timing import explain_speed
from probe._tf.replay.traced import Traced
from tests.cases import QUESTIONS, healthy
from tests.cases.case import seeded
from tests.explain.helpers import kinds


@pytest.fixture(autouse=True)
def few_rounds(monkeypatch):
    monkeypatch.setattr(timing, "_SECONDS", 0)


def by_kind(findings):
    return {finding.kind: finding for finding in findings}


def test_times_the_step_and_names_unaligned_sizes():
    case = QUESTIONS["slow_mixed_cnn"]("broken")
    before = [weight.copy() for weight in case.model.get_weights()]
    found = by_kind(explain_speed(case.train_step, *case.batches[0]))
    assert "ms in float32" in (found.get("slower") or found["faster"]).message
    assert "conv1 (1); probs (10)." in found["unaligned-sizes"].message
    np.testing.assert_equal(case.model.get_weights(), before)
    assert case.optimizer.iterations.numpy() == 0


def test_names_casts_and_float32_layers_in_a_model():
    with seeded():
        layers = [keras.layers.Dense(8, dtype=d, name=f"as_{d}") for d in (None, "float32")]
        model = keras.Sequential([keras.Input((8,)), *layers, keras.layers.Dense(8)])
    model.compile("sgd", "mse")
    found = by_kind(explain_speed(model, np.ones((8, 8)), np.ones((8, 8))))
    assert "as_float32" in found["float32-products"].message
    assert "1 up, 1 down" in found["casts"].message
    assert "unaligned-sizes" not in found


@pytest.mark.parametrize(("capability", "is_slow"), [((6, 1), True), ((8, 6), False)])
def test_names_a_gpu_without_tensor_cores(monkeypatch, capability, is_slow):
    gpu = tf.config.PhysicalDevice("/physical_device:GPU:0", "GPU")
    details = {"compute_capability": capability, "device_name": "A GPU"}
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind: [gpu])
    monkeypatch.setattr(tf.config.experimental, "get_device_details", lambda device: details)
    case = healthy("mlp", "mixed_float16", steps=1)
    assert ("slow-device" in kinds(explain_speed(case.train_step, *case.batches[0]))) == is_slow


def test_float32_step_is_told_so():
    case = healthy("mlp", "float32", steps=1)
    assert kinds(explain_speed(case.train_step, *case.batches[0])) == ["not-mixed"]


def test_step_that_reads_an_iterator_is_not_timed():
    case = healthy("mlp", "mixed_float16", steps=1)
    iterator = iter(tf.data.Dataset.from_tensors(case.batches[0]))
    assert "not-replayed" in kinds(explain_speed(lambda: case.train_step(*next(iterator))))
    assert len(list(iterator)) == 1


@pytest.mark.parametrize(
    ("policy", "jit_compile"), [("mixed_float16", False), ("mixed_bfloat16", True)]
)
def test_timed_functions_really_train(policy, jit_compile):
    case = healthy("lstm", policy, steps=1)
    step = tf.function(case.train_step, jit_compile=jit_compile)
    trace = capture(step, case.batches[0], inline=False)
    replayer = Replayer(Traced(trace).step, Progress("", False))
    curves = []
    for in_float32 in (False, True):
        run = rebuild(trace, replayer, in_float32=in_float32, fetch=replayer.step.losses)
        curves.append([float(run()[0]) for _ in range(5)])
    real = [float(step(*case.batches[0])) for _ in range(5)]
    assert real[-1] < real[0]
    np.testing.assert_allclose(curves, [real, real], rtol=5e-3)
    assert curves[0] != curves[1]
