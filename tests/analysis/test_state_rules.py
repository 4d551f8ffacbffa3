"""What norms, weights and updates can show, on real training."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import probe
from tests.analysis.recording import record
from tests.cases.case import Case, mse, regression, seeded
from tests.synthetic import noise, verdicts, write_run


def case_of(optimizer, policy="float32", steps=60, **middle):
    with seeded(policy) as rng:
        dense = keras.layers.Dense
        layers = [dense(16, "tanh"), dense(16, name="middle", **middle), dense(16), dense(1)]
        model = keras.Sequential([keras.Input((8,)), *layers], name="net")
    return Case(model, mse, optimizer, regression(rng, steps=steps), False)


@pytest.mark.parametrize(("clip", "severity"), [(None, "warning"), (1.0, "note")])
def test_an_outlier_batch_is_a_spike(clip, severity):
    case = case_of(keras.optimizers.Adam(global_clipnorm=clip))
    for step in (25, 50):
        case.batches[step][1][:] *= 300
    (found,) = record(case).findings()
    assert (found.severity, found.kind, found.step) == (severity, "gradient-spike", 25)
    assert "1 later step" in found.message
    assert ("global_clipnorm" in found.fix) == (clip is None)


def test_an_unfrozen_layer_is_no_spike(tmp_path):
    tensors = {
        "grad/head": lambda step: noise(9, seed=step),
        "grad/body": lambda step: noise(9, 100, step) if step >= 30 else None,
    }
    assert verdicts(write_run(tmp_path, tensors, steps=60, compute="float32")) == []


class Uneven(keras.optimizers.Adam):
    factor = 1.0

    def update_step(self, gradient, variable, learning_rate):
        factor = self.factor if "middle" in variable.name else 1.0
        super().update_step(gradient, variable, learning_rate * factor)


@pytest.mark.parametrize(("factor", "word"), [(1000, "faster"), (1e-3, "more slowly"), (5, None)])
def test_a_layer_with_a_rate_of_its_own(factor, word):
    optimizer = Uneven(1e-4)
    optimizer.factor = factor
    findings = record(case_of(optimizer), weights=True).findings()
    assert [(f.kind, f.where, word in f.message) for f in findings] == [
        ("update-ratio", "variable net/middle/kernel", True)
    ] * bool(word)


def test_a_layer_that_began_at_zero_is_not_out_of_pace():
    case = case_of(keras.optimizers.Adam(1e-5), kernel_initializer="zeros")
    assert verdicts(record(case, weights=True)) == []


@pytest.mark.parametrize(
    ("dtype", "rate", "gradient", "culprit"),
    [
        ("float32", 1e3, 1e-3, "weight/w"),
        ("float16", 1e-6, 200.0, "optimizer/"),
        ("float32", 1e-6, 200.0, None),  # the same momentum has room to spare
    ],
)
def test_state_that_heads_for_its_limit(dtype, rate, gradient, culprit):
    w = keras.Variable(np.ones(4), dtype=dtype, name="w")
    optimizer = keras.optimizers.Adagrad(rate) if rate < 1 else keras.optimizers.SGD(rate, 0.999)
    with probe.Probe(weights=True) as watcher:

        @tf.function
        def step():
            gradients = [tf.fill([4], tf.cast(gradient if rate > 1 else gradient / 20, dtype))]
            watcher.record(gradients, variables=[w])
            optimizer.apply(gradients, [w])

        for _ in range(200):
            step()
    found = [(f.kind, f.message.startswith(culprit)) for f in watcher.history().findings()]
    assert found == [("near-overflow", True)] * bool(culprit)


def test_scan_says_how_to_leave_integers_out():
    x = case_of(keras.optimizers.Adam(name="adam")).optimizer.variables
    with pytest.raises(TypeError, match=r"x\[0\] \(adam/iteration\) is int") as raised:
        probe.scan(x)
    assert len(probe.scan(eval(str(raised.value).partition("out, scan ")[2]))) == len(x) - 1
