"""Keras's backend is chosen at import, so JAX needs a process of its own."""

import os

import keras
import pytest
import tensorflow as tf

import probe
from tests.processes import functions_of
from tests.scaler import uses
from tests.scaler.steps import descend, scale_of


def scales_on_tensorflow():
    w, optimizer = tf.Variable([0.0]), probe.LossScaleOptimizer(keras.optimizers.SGD(0.0))

    @tf.function
    def step(size, offset):
        def loss():
            return tf.reduce_sum(tf.cast(tf.cast(w, tf.float16), tf.float32) * size) + offset

        descend(optimizer, [w], loss)

    scales = []
    for size, offset in zip(*uses.uneven_run(), strict=True):
        step(tf.constant(size), tf.constant(offset))
        scales.append(scale_of(optimizer))
    return scales


@pytest.fixture(scope="module")
def on_jax():
    with functions_of("tests.scaler.on_jax", KERAS_BACKEND="jax", JAX_NUM_CPU_DEVICES="2") as call:
        yield call


@pytest.mark.parametrize("seed", range(int(os.environ.get("PROBE_TEST_USES", 6))))
def test_a_random_use_trains_as_with_keras_s_scaler(on_jax, seed):
    on_jax("a_random_use_trains_as_with_keras_s_scaler", seed)


def test_the_scales_are_tensorflow_s(on_jax):
    scales = scales_on_tensorflow()
    assert len(set(scales)) > 15
    on_jax("the_scales_are_tensorflow_s_and_the_step_has_no_effect_and_leaks_no_tracer", scales)


def test_fit_learns_and_resumes(on_jax, tmp_path):
    on_jax("fit_learns_from_a_tiny_loss_and_resumes_exactly_with_either_scaler", tmp_path)


@pytest.mark.parametrize(
    "check",
    [
        "a_model_that_was_saved_on_tensorflow_loads",
        "devices_take_one_decision_from_all_gradients",
        "a_long_stall_is_told_once_before_fit_ends",
        "apply_works_too_and_leaves_an_overwriting_gradient_unscaled",
        "another_backend_or_an_older_keras_is_refused",
    ],
)
def test_on_jax(on_jax, check):
    on_jax(check)
