"""A fix that is called verified works when it is followed to the letter."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from probe._explain import explain
from tests.cases import ANSWERS, FAILURES
from tests.cases.case import scaled, seeded
from tests.explain.helpers import at_steps, errors
from tests.explain.models import X, Y, compiled


def follow(remedy, case):
    for path in remedy.layers:
        case.model.get_layer(path.rpartition("/")[2]).dtype_policy = "float32"
    if remedy.constant:
        case.model.get_layer(case.culprit).fill = remedy.constant
    if remedy.loss_scale:
        case.optimizer = scaled(
            case.optimizer.from_config(case.optimizer.get_config()), initial_scale=remedy.loss_scale
        )
        case.optimizer.build(case.model.trainable_variables)


@pytest.mark.parametrize(
    "name",
    [
        "bf16_accumulation",
        "empty_row",
        "gradient_underflow",
        "ids_rounded",
        "mask_constant",
        "mean_count_overflow",
        "poisoned_statistics",
        "raw_input_overflow",
        "where_untaken_exp",
    ],
)
def test_a_verified_fix_trains(name):
    ((finding, *_),) = at_steps(FAILURES[name](fixed=False), ANSWERS[name].step)
    assert finding.verified
    assert "tried on this step" in finding.fix
    case = FAILURES[name](fixed=False)
    follow(finding.remedy, case)
    step = tf.function(case.train_step)
    losses = [float(step(*batch)) for batch in case.batches]
    assert np.isfinite(losses).all()
    assert np.median(losses[-5:]) < losses[0] / 4
    assert all(np.isfinite(weight).all() for weight in case.model.get_weights())


def test_a_fix_is_widened_past_the_layer_that_would_overflow_next():
    def layers():
        squash = keras.layers.Activation("tanh", name="c")
        return [*(keras.layers.Dense(8, name=name) for name in "ab"), squash, keras.layers.Dense(1)]

    model = compiled(layers, policy="mixed_float16")
    (finding,) = errors(explain(model, 1e5 * X, Y))
    assert finding.verified
    assert finding.remedy.layers[:2] == ("net/a", "net/b")
    assert {layer.dtype_policy.name for layer in model.layers} == {"mixed_float16"}


def test_a_fix_that_would_crash_the_model_is_not_given():
    class Residual(keras.Model):
        def __init__(self):
            super().__init__()
            self.grow = keras.layers.Lambda(lambda t: tf.math.log1p(tf.exp(t)))
            self.head = keras.layers.Dense(1)

        def call(self, x):
            return self.head(tf.cast(x, tf.float16) + self.grow(x))

    with seeded():
        model = Residual()
    (finding,) = explain(model, 9 * X)
    assert not finding.verified
    assert 'dtype="float32"' not in finding.fix
    assert "was tried, and is not enough" in finding.fix
