"""Further faults, each in a layer named "culprit", with the kind of finding that it should get."""

import keras
import numpy as np
import tensorflow as tf

from tests.cases.case import Case, mse, scaled, seeded


class Apply(keras.layers.Layer):
    def __init__(self, function, **kwargs):
        super().__init__(name="culprit", **kwargs)
        self.function = function

    def call(self, x):
        return self.function(x)


def around(function, *, fixed, policy="mixed_float16", width=16, gain=1.0, offset=0.0):
    """Dense, then `function` (in float32 if `fixed`), then Dense."""
    with seeded(policy) as rng:
        first = keras.layers.Dense(
            width,
            kernel_initializer=keras.initializers.RandomNormal(stddev=gain / 8**0.5),
            bias_initializer=keras.initializers.Constant(offset),
            dtype="float32",
            name="first",
        )
        culprit = Apply(function, dtype="float32" if fixed else None)
        model = keras.Sequential([keras.Input((8,)), first, culprit, keras.layers.Dense(1)])
    x = rng.normal(size=(32, 8)).astype("float32")
    optimizer = keras.optimizers.Adam()
    if policy == "mixed_float16":
        optimizer = scaled(optimizer, initial_scale=256.0)
    return Case(model, mse, optimizer, [(x, x[:, :1])], fixed, "culprit")


def layer_norm(x):
    centred = x - tf.reduce_mean(x, -1, keepdims=True)
    return centred * tf.math.rsqrt(tf.reduce_mean(tf.square(centred), -1, keepdims=True) + 1e-3)


def one_pass_norm(x):
    mean = tf.reduce_mean(x, -1, keepdims=True)
    variance = tf.reduce_mean(x * x, -1, keepdims=True) - mean * mean
    return (x - mean) * tf.math.rsqrt(tf.abs(variance) + 1e-3)


def softmax_by_hand(x):
    return tf.exp(x) / tf.reduce_sum(tf.exp(x), -1, keepdims=True)


def log_of_softmax(x):
    return 0.01 * tf.math.log(tf.nn.softmax(x))


def log_of_one_minus_sigmoid(x):
    return tf.math.log(1 - tf.sigmoid(x))


def running_mean(x):
    counts = tf.cast(tf.range(1, x.shape[1] + 1), x.dtype)
    return tf.cumsum(tf.square(x), axis=1) / counts


def unit_length(x):
    x = x * tf.cast(tf.range(x.shape[0] or 1)[:, None] > 0, x.dtype)
    return x * tf.math.rsqrt(tf.reduce_sum(x * x, -1, keepdims=True) + 1e-12)


def positions(x):
    return x * tf.sin(tf.cast(tf.range(x.shape[1]) + 1000, x.dtype))


def squares_in_a_loop(x):
    def body(i, h):
        return i + 1, h * h + 1

    _, h = tf.while_loop(lambda i, _: i < 3, body, (0, tf.clip_by_value(x, -6, 6)))
    return tf.math.log(h)


def exp_in_a_branch(x):
    return tf.cond(tf.reduce_max(x) > 0, lambda: tf.math.log(1 + tf.exp(x)), lambda: x)


@tf.function
def softmax_in_a_function(x):
    return softmax_by_hand(x)


def high_frequency(x):
    return tf.sin(x)


def gumbel_noise(x):
    return x - tf.math.log(-tf.math.log(tf.random.uniform(tf.shape(x), dtype=x.dtype)))


@tf.custom_gradient
def steep_custom_gradient(x):
    return tf.identity(x), lambda gradient: gradient * tf.exp(4 * x) / (1 + tf.exp(4 * x))


def masked_row(x):
    return tf.nn.softmax(tf.where(tf.range(tf.shape(x)[0])[:, None] > 0, x, -1e9))


BFLOAT16 = {"policy": "mixed_bfloat16"}
FAULTS = {
    layer_norm: ("overflow", {"gain": 300}),
    one_pass_norm: ("cancellation", {"offset": 20, **BFLOAT16}),
    softmax_by_hand: ("overflow", {"gain": 6}),
    log_of_softmax: ("underflow", {"gain": 6}),
    log_of_one_minus_sigmoid: ("rounding", {"gain": 3, **BFLOAT16}),
    running_mean: ("accumulation", {"width": 2048, **BFLOAT16}),
    unit_length: ("constant-lost", {}),
    positions: ("integers-merged", BFLOAT16),
    squares_in_a_loop: ("overflow", {"gain": 3}),
    exp_in_a_branch: ("overflow", {"gain": 6}),
    softmax_in_a_function: ("overflow", {"gain": 6}),
    gumbel_noise: ("rounding", {"width": 64, **BFLOAT16}),
    steep_custom_gradient: ("overflow", {"gain": 2}),
    masked_row: ("constant-lost", {}),
    high_frequency: ("cancellation", {"gain": 500, **BFLOAT16}),
}


def index_out_of_range():
    """The last id rounds up past the end of the table."""
    with seeded():
        model = keras.Sequential(
            [
                keras.Input((1, 1)),
                keras.layers.Flatten(name="culprit"),
                keras.layers.Embedding(20000, 1),
                keras.layers.Flatten(),
            ]
        )
    batch = np.full((4, 1, 1), 19999, "float32"), np.ones((4, 1), "float32")
    return Case(model, mse, scaled(keras.optimizers.SGD()), [batch], False, "culprit")
