"""The rule alone, on made-up runs whose gradients go through float16's range."""

import math

import numpy as np
import pytest
import tensorflow as tf

from probe._scaler import rule
from probe._scaler.on_tensorflow import ARRAYS

NAN = math.nan


@tf.function(jit_compile=True)
def _follow(gradients, losses, activations):
    def step(state, inputs):
        (scale, memory, _), (gradient, loss, activation) = state, inputs
        peak, fits = gradient * scale, activation * scale < 65520
        peak = tf.where(fits & (peak < 65520), peak, math.inf)
        peak = tf.where(peak > 2.0**-25, peak, 0)
        return *rule.next_scale(ARRAYS, scale, memory, ARRAYS.log2(peak), ARRAYS.log2(loss)), peak

    start = tf.nest.map_structure(lambda x: tf.constant(x, tf.float32), (16, rule.Memory(), 0))
    scales, _, peaks = tf.scan(step, (gradients, losses, activations), start)
    return scales, peaks


def follow(gradients, losses=None, activations=0.0):
    """The scale after each step, and each step's largest scaled gradient."""
    inputs = np.broadcast_arrays(gradients, gradients if losses is None else losses, activations)
    return map(np.asarray, _follow(*np.float32(inputs)))


def noisy(bits=0.5, steps=1000):
    return 0.1 * 2 ** np.random.default_rng(0).normal(0, bits, steps)


def is_right(peaks):
    return (peaks >= 0.25) & (peaks < math.inf)


@pytest.mark.parametrize("weight", 10.0 ** np.arange(-14, 12))
def test_the_scale_is_right_by_the_third_step(weight):
    scales, peaks = follow(weight * noisy())
    assert is_right(peaks[2:]).all()
    assert 2**5 < np.median(peaks) < 2**8
    assert (np.frexp(scales)[0] == 0.5).all()


@pytest.mark.parametrize("before", [1e-10, 1e-3, 1, 1e7])
@pytest.mark.parametrize("after", [1e-10, 1e-7, 1e-3, 1, 1e3, 1e7])
def test_and_by_the_fourth_after_a_change_of_weight(before, after):
    _, peaks = follow(np.repeat([before, after], 500) * noisy())
    assert is_right(peaks[503:]).all()
    assert np.isinf(peaks[2:]).sum() <= 2


@pytest.mark.parametrize("factor", [1e-10, 1e10])
def test_a_change_that_the_loss_does_not_show(factor):
    _, peaks = follow(np.repeat([1, factor], 500) * noisy(), losses=1.0)
    assert is_right(peaks[504:]).all()


@pytest.mark.parametrize("bits", [0.1, 1, 2, 3])
def test_no_step_is_skipped_for_noise(bits):
    _, peaks = follow(noisy(bits))
    assert np.isfinite(peaks).all()


@pytest.mark.parametrize("start", [0, 1, 500])
@pytest.mark.parametrize("loss", [NAN, math.inf, 0.1])
def test_back_at_once_after_many_nan_batches(start, loss):
    gradients, losses = noisy(), noisy()
    gradients[start : start + 50], losses[start : start + 50] = NAN, loss
    scales, peaks = follow(gradients, losses)
    is_held = not math.isfinite(loss)
    assert (len(set(scales[start : start + 50])) == 1) == is_held
    assert (peaks[start + 50 + (not is_held) :] >= 1).all() and np.isfinite(
        peaks[start + 50 :]
    ).all()
    assert scales.min() >= 2.0**-60


@pytest.mark.parametrize("share", [0.05, 0.2])
def test_nan_gradients_that_no_scale_cures_do_not_wear_it_down(share):
    is_bad = np.random.default_rng(1).random(1000) < share
    _, peaks = follow(np.where(is_bad, NAN, noisy()), noisy())
    assert np.isfinite(peaks[~is_bad]).all()
    assert np.median(peaks[~is_bad]) > 2**-3


@pytest.mark.parametrize("bits", [9, 12, 16, 22])
def test_activations_that_overflow_first_cost_few_steps(bits):
    _, peaks = follow(noisy(), activations=noisy()[::-1] * 2.0**bits)
    assert np.isinf(peaks).mean() <= 0.01
    assert np.median(peaks) > 2.0 ** (8 - bits)


def test_so_does_a_gradient_of_the_loss_that_stays_as_training_converges():
    _, peaks = follow(noisy() * np.logspace(0, -6, 1000), activations=1.0)
    assert np.isinf(peaks).mean() <= 0.005


def test_zero_gradients():
    scales, _ = follow(np.zeros(1000))
    assert (scales == 16).all()
    scales, peaks = follow(np.zeros(1000), losses=1.0, activations=1 / 32)
    assert np.isinf(peaks).mean() <= 0.015 and scales.max() <= 2.0**40
    masked = noisy() * (np.arange(1000) % 10 < 8)
    assert np.isfinite(list(follow(masked, losses=0.1))[1]).all()
