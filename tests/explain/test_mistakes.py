"""What users take for precision trouble, and the look-alikes that are fine."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from probe._tf.replay.explaining import explain
from tests.cases.case import Case, mse, seeded
from tests.explain.helpers import at_first_step, kinds


def kinds_for(loss, *, units=1, activation=None, y=None, **options):
    with seeded("float32") as rng:
        head = keras.layers.Dense(units, activation, **options)
        model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(8), head])
    x = rng.normal(size=(16, 4)).astype("float32")
    y = (x[:, :1] > 0).astype("float32") if y is None else y
    case = Case(model, lambda y, out: loss(y, out, model), keras.optimizers.SGD(), [(x, y)], True)
    return kinds(at_first_step(case))


def test_sample_weights_that_broadcast():
    def loss(y, out, _):
        return tf.reduce_mean(tf.square(y - out) * tf.linspace(0.0, 1.0, 16))

    assert kinds_for(loss) == ["broadcast"]


def test_table_of_all_pairs_is_no_mistake():
    def ranking(y, out, _):
        scores, labels = out[:, 0], y[:, 0]
        return tf.reduce_mean(tf.square((scores[:, None] - scores) - (labels[:, None] - labels)))

    assert kinds_for(ranking) == []


@pytest.mark.parametrize(
    ("activation", "from_logits", "expected"),
    [(None, False, ["logits-as-probabilities"]), (None, True, []), ("sigmoid", False, [])],
)
def test_binary_cross_entropy(activation, from_logits, expected):
    entropy = keras.losses.BinaryCrossentropy(from_logits=from_logits)
    assert kinds_for(lambda y, out, _: entropy(y, out), activation=activation) == expected


def test_log_of_a_regression_output_is_no_mistake():
    assert kinds_for(lambda y, out, _: keras.losses.MeanSquaredLogarithmicError()(y, out)) == []


def test_softmax_given_to_a_loss_that_takes_logits():
    def loss(y, out, _):
        return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(y, out))

    labels = np.arange(16) % 3
    assert kinds_for(loss, units=3, activation="softmax", y=labels) == ["softmax-twice"]


@pytest.mark.parametrize("option", ["kernel_regularizer", "activity_regularizer"])
def test_model_losses(option):
    assert kinds_for(lambda y, out, _: mse(y, out), **{option: "l2"}) == ["losses-left-out"]
    assert kinds_for(lambda y, out, m: mse(y, out) + sum(m.losses), **{option: "l2"}) == []


def test_variables_that_the_loss_does_not_use():
    def loss(y, out, model):
        return tf.reduce_sum(tf.square(model.layers[0].kernel))

    assert kinds_for(loss) == ["no-gradient"]


def test_a_head_that_the_loss_has_no_use_for_is_only_noted():
    x = keras.Input((4,))
    hidden = keras.layers.Dense(4)(x)
    model = keras.Model(x, [hidden, keras.layers.Dense(4, name="pooler")(hidden)])

    def step(x):
        with tf.GradientTape() as tape:
            loss = mse(x, model(x)[0])
        tape.gradient(loss, model.trainable_variables)
        return loss

    (finding,) = explain(step, tf.ones((2, 4)))
    assert (finding.severity, finding.kind) == ("note", "no-gradient")
    assert "pooler/kernel" in finding.where


def test_gradients_that_are_zero_in_float32_too():
    dead = {"activation": "relu", "bias_initializer": keras.initializers.Constant(-100)}
    assert kinds_for(lambda y, out, _: mse(y, out), **dead) == ["zero-gradients"]
