"""What findings, explain and the pictures make of a measured scale."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import probe
from tests.training import data, small_model

X, Y = data(256)
BATCHES = list(zip(X.reshape(8, 32, 4), Y.reshape(8, 32, 1), strict=True))


class Training:
    def __init__(self, scaler=probe.LossScaleOptimizer, forgets=False):
        model, self.optimizer = (
            small_model(),
            scaler(keras.optimizers.Adam(1e-3, epsilon=1e-7 if forgets else 1e-20)),
        )
        self.watcher = probe.Probe(model, self.optimizer)
        self.weight = tf.Variable(1.0, trainable=False)

        @tf.function
        def step(x, y):
            with tf.GradientTape() as tape:
                loss = self.weight * tf.reduce_mean(tf.square(tf.cast(model(x), tf.float32) - y))
                scaled = self.optimizer.scale_loss(loss)
            grads = tape.gradient(loss if forgets else scaled, model.trainable_variables)
            self.watcher.record(grads, loss=loss)
            self.optimizer.apply(grads, model.trainable_variables)
            return loss

        self.step = step

    def run(self, weights):
        for index, weight in enumerate(weights):
            self.weight.assign(weight)
            self.step(*BATCHES[index % 8])
        return self.watcher.history()


def complaints(findings):
    return [finding.kind for finding in findings if finding.severity != "note"]


@pytest.mark.parametrize(("weight", "bits"), [(2e-10, 40), (2e5, -10)])
def test_an_extreme_scale_is_no_fault(weight, bits):
    training = Training()
    training.weight.assign(weight)
    assert complaints(probe.explain(training.step, *BATCHES[0])) == []
    for steps in (1, 1, 3, 75):
        run = training.run([weight] * steps)
        assert complaints(run.findings()) == []
    assert abs(np.log2(run.loss_scale[-1]) - bits) <= 2
    assert complaints(probe.explain(training.step, *BATCHES[0])) == []
    low, high = run.plot_timeline().axes[0].get_ylim()
    assert low < 8 < 16 < high


def test_nor_is_a_change_of_weight():
    run = Training().run(np.repeat([1e-8, 1e7, 1.0], 30))
    assert [kind for kind in complaints(run.findings()) if "scale" in kind] == []


def test_nan_batches_are_the_batches_fault_and_keras_s_collapse_names_this_scaler():
    weights = np.where(np.arange(90) % 3 == 2, np.nan, 1.0)
    assert complaints(Training().run(weights).findings()) == ["non-finite-loss"]
    worst = Training(keras.optimizers.LossScaleOptimizer).run(weights).findings()[0]
    assert worst.severity == "error" and "probe.LossScaleOptimizer" in worst.fix


def test_a_stall_is_an_error_until_it_ends():
    training = Training()
    (finding,) = training.run([1.0] * 10 + [np.nan] * 10).findings()
    assert (finding.severity, finding.kind, finding.step) == ("error", "non-finite", 10)
    assert complaints(training.run([1.0] * 10).findings()) == ["non-finite-loss"]


def test_a_loss_that_is_not_scaled_is_still_found():
    training = Training(forgets=True)
    assert complaints(training.run([0.01] * 24).findings()) == ["loss-scale-forgotten"]
    assert complaints(probe.explain(training.step, *BATCHES[0])) == ["loss-scale-forgotten"]
