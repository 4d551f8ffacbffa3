"""The inference pass, saved models, and state that holds inf or NaN."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from probe._tf.replay.explaining import explain
from tests.cases.answers import Answer
from tests.explain.helpers import kinds
from tests.explain.models import X, Y, compiled, head


def normalised():
    norm = keras.layers.BatchNormalization(name="norm")
    return [keras.layers.Dense(8), norm, keras.layers.Dropout(0.5), keras.layers.Dense(1)]


def exponential():
    return [*head(8)(), keras.layers.Lambda(tf.exp, name="grow"), keras.layers.Dense(1)]


def exported(model, folder):
    model.export(folder, verbose=False)
    return tf.saved_model.load(folder)


def with_only_a_signature(model, folder):
    serve = tf.function(
        lambda features: model(features), input_signature=[tf.TensorSpec([None, 8])]
    )
    holder = tf.Module()
    holder.weights = [variable.value for variable in model.variables]
    tf.saved_model.save(holder, str(folder), signatures=serve)
    return tf.saved_model.load(folder)


WAYS = {
    "predict": lambda model, x, folder: explain(model, x),
    "evaluate": lambda model, x, folder: explain(model, x, Y, training=False),
    "function": lambda model, x, folder: explain(lambda x: model(x), x, training=False),
    "export": lambda model, x, folder: explain(exported(model, folder), x),
    "signature": lambda model, x, folder: explain(
        with_only_a_signature(model, folder), {"features": x}
    ),
}


@pytest.mark.parametrize("way", WAYS)
def test_an_overflow_in_inference_is_named(way, tmp_path):
    model = compiled(exponential, policy="mixed_float16")
    assert not WAYS[way](model, X / 9, tmp_path / "sound")
    findings = WAYS[way](model, 9 * X, tmp_path / "broken")
    Answer("overflow", ("layer net/grow, op Exp",)).check(findings)
    assert findings[0].message.startswith("The loss" if way == "evaluate" else "The output")


@pytest.mark.parametrize(
    ("way", "value"), [("predict", np.nan), ("evaluate", np.inf), ("export", np.nan)]
)
def test_ruined_statistics_are_an_error(way, value, tmp_path):
    model = compiled(normalised, policy="mixed_float16")
    model.get_layer("norm").moving_variance.assign(np.full(8, value))
    (finding,) = WAYS[way](model, X, tmp_path)
    assert (finding.severity, finding.kind) == ("error", "non-finite-variable")
    assert "norm/moving_variance, layer net/norm" in finding.where
    assert ", op " in finding.where


def test_training_is_told_of_ruined_statistics_that_it_does_not_use():
    model = compiled(normalised)
    model.get_layer("norm").moving_mean.assign(np.full(8, np.nan))
    Answer("non-finite-variable", ("moving statistics are ruined",)).check(explain(model, X, Y))


def test_a_stale_metric_is_not_the_batchs_fault():
    model = compiled(head())
    model.test_on_batch(X, np.nan * Y)
    model.metrics[0].update_state(np.nan)
    assert kinds(explain(model, X, Y)) == ["stale-metric"]
    assert kinds(explain(model.test_step, (X, Y), training=False)) == ["stale-metric"]


def test_logits_may_rule_a_choice_out():
    model = keras.Sequential(
        [*head(8)(), keras.layers.Lambda(lambda t: tf.where(t > 0, t, -np.inf))]
    )
    assert not explain(model, X)


def test_a_model_that_learns_without_targets_is_trained_unless_told_otherwise():
    class Rooted(keras.layers.Dense):
        def call(self, x):
            self.add_loss(tf.reduce_mean(tf.sqrt(super().call(x))))
            return x

    model = compiled(lambda: [Rooted(1)], None)
    assert kinds(explain(model, X)) == ["non-finite"]
    assert not explain(model, X, training=False)
    with pytest.raises(TypeError, match="training must be"):
        explain(model, X, training="no")
