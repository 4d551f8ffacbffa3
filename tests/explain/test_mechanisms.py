"""Faults that float32 shares, by the mechanism that finds them. None is among the bug reports."""

import itertools
import re

import keras
import numpy as np
import pytest
import tensorflow as tf

import probe
from probe._core.progress import Progress
from probe._explain.engine import measures
from probe._explain.engine.replayer import Replayer
from probe._explain.program.changes import Change, Form
from probe._tf.replay import kernels
from probe._tf.replay.capture import capture
from probe._tf.replay.explaining import explain
from probe._tf.replay.traced import Traced
from tests.cases import ARCHITECTURES, healthy
from tests.cases.answers import Answer
from tests.cases.case import seeded
from tests.explain.faults import Apply, around, softmax_by_hand
from tests.explain.helpers import at_first_step
from tests.explain.models import X, Y, compiled

Dense = keras.layers.Dense


def explained(function, **options):
    return at_first_step(around(function, fixed=False, policy="float32", **options))


def distances(x):
    squares = tf.reduce_sum(x * x, -1, keepdims=True)
    return squares - 2 * tf.matmul(x, x, transpose_b=True) + tf.transpose(squares)


def covariance(x):
    few = x[:4]
    return tf.matmul(few, few, transpose_a=True)


# What the layer computes, what it is given, and the answer.
FAULTS = {
    "a softmax by hand": (
        softmax_by_hand,
        {"gain": 60},
        Answer("non-finite", ("Exp is given an unbounded value", "tf.nn.softmax")),
    ),
    "a softplus by hand": (
        lambda x: tf.math.log(1 + tf.exp(x)),
        {"gain": 60},
        Answer("non-finite", ("op Exp", "tf.nn.softplus")),
    ),
    "a sigmoid that rounds to 1": (
        lambda x: tf.math.log(1 - tf.sigmoid(x)),
        {"gain": 9},
        Answer("non-finite", ("rounds to exactly 1", "Sub gives 0", "log_sigmoid")),
    ),
    "a bound that rounds to 1": (
        lambda x: tf.math.log(1 - tf.clip_by_value(x, 1e-10, 1 - 1e-10)),
        {},
        Answer("non-finite", ("constant that should keep Minimum", "rounded away")),
    ),
    "a product of many shares": (
        lambda x: tf.math.log(tf.reduce_prod(tf.sigmoid(x), -1, keepdims=True)),
        {"width": 256},
        Answer("non-finite", ("Prod at line", "underflows to 0", "add up the logarithms")),
    ),
    "squared distances under zero": (
        lambda x: tf.reduce_mean(tf.sqrt(distances(x)), -1, keepdims=True),
        {},
        Answer("non-finite", ("cancel", "is negative", "tf.maximum")),
    ),
    "a covariance of too few samples": (
        lambda x: x @ tf.linalg.cholesky(covariance(x)),
        {},
        Answer("non-finite", ("op Cholesky", "singular to float32", "jitter")),
    ),
    "an inverse that raises": (
        lambda x: x @ tf.linalg.inv(covariance(x) * (np.arange(16) > 0)),
        {},
        Answer("non-finite", ("The step fails", "op MatrixInverse", "jitter")),
    ),
    "a mean of nothing": (
        lambda x: x + tf.reduce_mean(tf.boolean_mask(x, x > 99)),
        {},
        Answer("non-finite", ("empty tensor", "divide_no_nan")),
    ),
    "a large offset": (
        lambda x: (x + 3e7) - 3e7,
        {},
        Answer("cancellation", ("float64 replay", "digits cancel", 'dtype="float64"')),
    ),
    "units that are all off": (
        tf.nn.relu,
        {"offset": -20},
        Answer("zero-gradients", ("first is exactly zero", "op Relu", "leaky")),
    ),
    "values that are all clipped": (
        lambda x: tf.clip_by_value(x, 0, 1),
        {"offset": 20},
        Answer("zero-gradients", ("every value is clipped", "stop_gradient")),
    ),
    "a sign": (tf.sign, {}, Answer("zero-gradients", ("op Sign", "flat", "stop_gradient"))),
    "a saturated layer": (
        tf.tanh,
        {"offset": 20},
        Answer("zero-gradients", ("op Tanh", "saturated", "normalise the input of Tanh")),
    ),
    "bytes past their range": (
        lambda x: x + tf.cast(tf.cast(tf.cast(100 + 90 * x, tf.int32), tf.uint8), x.dtype) / 99,
        {},
        Answer("overflow", ("range of uint8", "wrap round", "clip the values")),
    ),
}


@pytest.mark.parametrize("name", FAULTS)
def test_the_cause_is_named_and_its_fix_is_verified(name):
    function, options, answer = FAULTS[name]
    findings = explained(function, **options)
    answer.check(findings)
    assert "/culprit," in findings[0].where
    assert findings[0].verified, findings


def sigmoids():
    return [*(Dense(8, "sigmoid") for _ in range(14)), Dense(1)]


def amplifiers():
    large = keras.initializers.RandomNormal(stddev=30, seed=0)
    return [*(Dense(8, "relu", kernel_initializer=large) for _ in range(14)), Dense(1)]


def lone_norm():
    return [Dense(1, name="one"), keras.layers.LayerNormalization(name="norm"), Dense(1)]


class Temperature(keras.layers.Layer):
    def build(self, shape):
        start = keras.initializers.Constant(95.0)
        self.scale = self.add_weight(shape=(), initializer=start, name="log_scale")

    def call(self, x):
        return x * tf.exp(self.scale)


class Total(keras.layers.Layer):
    def build(self, shape):
        start = keras.initializers.Constant(1e20)
        self.total = self.add_weight(shape=(), initializer=start, trainable=False, name="total")

    def call(self, x):
        self.total.assign(self.total + tf.reduce_sum(tf.abs(x)) * self.total)
        return x * self.total


def byte_difference(x):
    pixels = tf.cast(tf.clip_by_value(128 + 50 * x, 0, 255), tf.uint8)
    return tf.cast(pixels - pixels[::-1], tf.float32) / 128


MODELS = {
    sigmoids: Answer("vanishing-gradients", ("shrinks at each of", "Sigmoid ops")),
    amplifiers: Answer("non-finite", ("grows from layer to layer", "MatMul enlarges", "Relu has")),
    lone_norm: Answer("zero-gradients", ("layer net/norm", "averages a single value")),
    lambda: [Dense(1), Temperature()]: Answer("non-finite", ("op Exp", "log_scale", "clamp")),
    lambda: [Dense(1), Total()]: Answer("non-finite", ("total has grown", "at every step")),
    lambda: [Apply(byte_difference), Dense(1)]: Answer("overflow", ("op Sub", "range of uint8")),
}


@pytest.mark.parametrize("layers", MODELS)
def test_growth_and_loss_are_traced_to_the_op_that_allows_them(layers):
    MODELS[layers].check(explain(compiled(layers), X, Y))


def test_a_loss_that_rewards_growth_is_named_beside_the_overflow():
    def apart(y, out):
        return -tf.reduce_mean(tf.square(tf.cast(out, tf.float32) - y))

    large = keras.initializers.RandomNormal(stddev=90, seed=0)
    model = compiled(
        lambda: [Dense(8, kernel_initializer=large) for _ in "ab"], apart, "mixed_float16"
    )
    Answer("overflow", ("no lower bound", "Neg at line", "bound that term")).check(
        explain(model, X, Y)
    )


def hashed(x):
    ids = tf.cast(1000 * tf.abs(x), tf.int32)
    return tf.cast(ids * 2_000_000_011 % 7, tf.float32)


LOOK_ALIKES = {
    "a hash": lambda: [Apply(hashed), Dense(1)],
    "rounding": lambda: [
        Apply(lambda x: tf.cast(tf.cast(x * x + 0.5, "int32"), x.dtype)),
        Dense(1),
    ],
    "bins": lambda: [Apply(lambda x: tf.one_hot(tf.cast(x[:, 0] ** 2, tf.int32), 9)), Dense(1)],
    "a head of zeros": lambda: [Dense(8, "tanh"), Dense(1, kernel_initializer="zeros")],
    "a bias before a norm": lambda: [Dense(8), keras.layers.BatchNormalization(), Dense(1)],
}


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_what_is_meant_is_no_fault(name):
    assert not explain(compiled(LOOK_ALIKES[name]), X, Y)


def test_a_constant_is_not_offered_where_it_would_hide_an_underflow():
    (finding,) = explained(lambda x: tf.math.log(tf.exp(x) @ tf.ones((16, 1))), offset=-150)
    assert "underflows to 0" in finding.message
    assert (finding.verified, finding.remedy.form) == (True, "")
    assert 'dtype="float64"' in finding.fix


def test_the_offending_values_are_counted_and_their_sample_is_named():
    x = np.abs(X)
    x[[5, 9], 2] = -1
    (finding,) = explain(compiled(lambda: [Apply(tf.sqrt), Dense(1)]), x, Y)
    assert "is negative in 2 of 256 values, first in sample 5" in finding.message


def test_harm_that_hangs_on_a_draw_is_found_though_the_replay_draws_anew(tmp_path, monkeypatch):
    monkeypatch.setattr(kernels, "_private_seeds", itertools.count(1))

    def noisy(x):
        return x + 1e-3 * tf.reduce_mean(tf.math.log(tf.random.uniform([2**20])))

    with seeded("float32"):
        model = keras.Sequential([keras.Input((8,)), Dense(1), Apply(noisy)])
    model.compile("sgd", "mse", jit_compile=False)
    callback = probe.Callback(logdir=tmp_path, explain=True)
    model.fit(X, Y, batch_size=1, epochs=2, verbose=0, callbacks=[callback])
    first = probe.load(tmp_path).findings()[0]
    assert "culprit, op Log" in first.where
    assert "a uniform draw was made exactly 0" in first.message


def test_harm_that_needs_a_rare_draw_is_found_by_drawing_again(tmp_path, monkeypatch):
    monkeypatch.setattr(kernels, "_private_seeds", itertools.count(1))
    model = compiled(lambda: [Dense(1), Apply(lambda x: x + tf.sqrt(tf.random.normal([]) + 1.5))])
    model.compile("sgd", "mse", jit_compile=False)
    callback = probe.Callback(logdir=tmp_path, explain=True)
    model.fit(X, Y, batch_size=1, epochs=3, verbose=0, callbacks=[callback])
    words = ("culprit, op Sqrt", "is negative", "only with other draws")
    Answer("non-finite", words).check(probe.load(tmp_path).findings())


def test_harm_that_only_the_optimised_graph_does_is_put_down_to_that(tmp_path):
    def regrouped(x):
        return 1e-3 * tf.math.rsqrt((x[:, :1] - x[:, 1:2]) + 1e-5)

    model = compiled(lambda: [Apply(regrouped), Dense(1)])
    model.compile("sgd", "mse", jit_compile=False)
    callback = probe.Callback(logdir=tmp_path, explain=True)
    model.fit(np.full_like(X, 4e6), Y, verbose=0, callbacks=[callback])
    words = ("an op-by-op replay does not", "regroups", "culprit, op Rsqrt", "tf.maximum")
    Answer("non-finite", words).check(probe.load(tmp_path).findings())


@pytest.mark.parametrize(
    ("function", "mended", "options"),
    [
        (tf.acos, lambda x, low, high: tf.acos(tf.clip_by_value(x, low, high)), {}),
        (lambda x: tf.sqrt(x * x * (np.arange(16) > 0)), None, {}),
        (tf.exp, lambda x, low, high: tf.exp(tf.clip_by_value(x, low, high)), {"gain": 99}),
    ],
)
def test_the_numbers_in_a_verified_fix_mend_the_step(function, mended, options):
    finding = explained(function, **options)[0]
    change = finding.fix.partition("(tried on this step")[0].rpartition("first")[2]
    numbers = [float(found) for found in re.findall(r"-?\d[\d.]*(?:e-\d+)?", change)]
    mended = mended or (lambda x, shift: tf.sqrt(x * x * (np.arange(16) > 0) + shift))
    assert finding.verified
    case = around(lambda x: mended(x, *numbers), fixed=False, policy="float32", **options)
    assert all(each.severity != "error" for each in at_first_step(case))


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_changed_step_has_the_gradients_of_the_traced_one(architecture):
    case = healthy(architecture, "mixed_float16", steps=1)
    step = Traced(capture(case.train_step, case.batches[0])).step
    traced = Replayer(step, Progress("", False))
    changed = traced.but(changes=(Change(Form.SHIFTED, step.losses[0], None, (0.0,)),))
    for is_finer in (False, True):
        results = (each.but(is_finer=is_finer).run_wide() for each in (changed, traced))
        found, exact = (measures.measure(step, result) for result in results)
        assert found.keys() == exact.keys()
        assert max(measures.errors(found, exact).values()) < 1e-4
