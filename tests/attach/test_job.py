"""Real jobs: resumed, crashed, with two optimizers, or with an optimizer that is set wrongly."""

import contextlib
import logging

import keras
import numpy as np
import pytest
import tensorflow as tf

import probe
from probe._cli.main import main
from tests.cases.case import seeded

pytestmark = pytest.mark.filterwarnings("error:probe")
X = np.random.default_rng(0).normal(size=(960, 4)).astype("float32")
Y = (X[:, 0] > 0).astype("int32")


def classifier(policy="float32", optimizer="adam", name=None, middle=(), **options):
    with seeded(policy):
        layers = [keras.layers.Dense(16, "relu"), *(make() for make in middle)]
        layers.append(keras.layers.Dense(2, dtype="float32"))
        model = keras.Sequential([keras.Input((4,)), *layers], name=name)
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(optimizer, loss, jit_compile=False, **options)
    return model


def fit(model, *callbacks, x=X, y=Y, batch_size=16, **options):
    model.fit(x, y, batch_size, shuffle=False, verbose=0, callbacks=list(callbacks), **options)


class Preempt(keras.callbacks.Callback):
    def on_train_batch_end(self, batch, logs=None):
        if int(self.model.optimizer.iterations) == 25:
            raise InterruptedError


def test_a_fit_that_is_pre_empted_and_resumed(tmp_path):
    for more in ([Preempt()], []):
        callback = probe.Callback(logdir=tmp_path / "runs")
        restore = keras.callbacks.BackupAndRestore(tmp_path / "backup")
        with contextlib.suppress(InterruptedError):
            fit(classifier("mixed_bfloat16"), callback, restore, *more, batch_size=96, epochs=4)
        assert [f.kind for f in probe.load(tmp_path / "runs").findings()] == ["crashed"] * len(more)
    run = probe.load(tmp_path / "runs")
    assert (run.steps.tolist(), run.target) == (list(range(40)), "bfloat16")
    assert str(run.findings()).startswith("No numerical problem found. Checked over 40 steps")


def train(model, watcher, x):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(model(x) ** 2)
    gradients = tape.gradient(loss, model.trainable_variables)
    model.optimizer.apply(gradients, model.trainable_variables)
    watcher.record(gradients, loss=loss)


@pytest.mark.parametrize("wrap", [lambda step: step, tf.function], ids=["eager", "graph"])
@pytest.mark.parametrize(("first_step", "expected"), [(None, 70), (0, 0)])
def test_a_loop_is_numbered_from_the_restored_optimizer(wrap, first_step, expected):
    model = classifier()
    with probe.Probe(model, model.optimizer, first_step=first_step) as watcher:
        model.optimizer.iterations.assign(70)
        step = wrap(lambda: train(model, watcher, X))
        step(), step()
    assert watcher.history().steps.tolist() == [expected, expected + 1]


def test_probes_that_train_side_by_side_are_one_job(tmp_path):
    models = [classifier(name=name) for name in ("generator", "critic", "again")]
    flags = ["report", str(tmp_path), "--fail-on", "error"]
    first, second = (probe.Probe(model, logdir=tmp_path) for model in models[:2])
    train(models[0], first, X * np.nan), train(models[1], second, X)
    first.history(), second.close()
    assert main(flags) == 1
    with probe.Probe(models[2], logdir=tmp_path) as third:  # the first is still open, but idle
        train(models[2], third, X)
    first.close()
    assert main(flags) == 0
    assert [run.label for run in probe.runs(tmp_path)] == ["generator", "critic", "again"]


def test_an_exception_that_leaves_a_probe_is_an_error():
    model = classifier()
    with contextlib.suppress(KeyError), probe.Probe(model) as watcher:
        train(model, watcher, X)
        raise KeyError("no such shard")
    (finding,) = watcher.history().findings()
    assert finding.message == "Training died before step 1, of KeyError: 'no such shard'."


def test_the_step_that_raised_is_kept_and_explained():
    y, callback = np.where(np.arange(960) == 16 * 13 + 2, 7, Y), probe.Callback(explain=True)
    with pytest.raises(tf.errors.InvalidArgumentError):
        fit(classifier(steps_per_execution=4), callback, y=y)
    run = callback.history()
    assert [(f.kind, f.step) for f in run.findings()] == [("bad-target", 13), ("crashed", 13)]
    assert "label value of 7" in run.findings()[1].message
    assert (run.failure.step, run.failure.batch[1][2]) == (13, 7)


def test_an_input_that_overflows_behind_a_relu():
    x, callback = X.copy(), probe.Callback()
    x[16 * 30] = 1e6, -1e6, 1e6, 1e6
    model = classifier("mixed_float16")
    model.layers[0].kernel.assign(abs(model.layers[0].kernel) + 0.1)  # so each sum is inf - inf
    fit(model, callback, x=x)
    (finding,) = callback.history().findings()
    assert (finding.severity, finding.step) == ("warning", 30)


@pytest.mark.parametrize(
    ("rate", "weight", "kind", "fix"),
    [
        (3.0, 1.0, "divergence", "lower the learning rate to 0."),
        (0.02, 1e-10, "large-epsilon", "give the optimizer epsilon=1e-"),
    ],
)
def test_a_better_setting_is_tried_and_training_is_not_changed(rate, weight, kind, fix):
    callback, weights = probe.Callback(explain=True), []
    for callbacks in ([callback], []):
        adam, middle = keras.optimizers.Adam(rate), [lambda: keras.layers.Dense(16, "tanh")] * 2
        model = classifier(optimizer=adam, middle=middle, loss_weights=[weight])
        fit(model, *callbacks)
        weights.append([w.tobytes() for w in model.get_weights()])
    first = callback.history().findings()[0]
    assert (first.kind, first.verified, first.fix[: len(fix)]) == (kind, True, fix), first
    assert weights[0] == weights[1]


class Swelling(keras.layers.Layer):
    """A value grows inside it, and its output shows nothing of that."""

    def __init__(self):
        super().__init__(name="swelling")
        self.gain = self.add_weight(shape=(), initializer="ones", trainable=False)
        self.draws = tf.random.Generator.from_seed(0)

    def call(self, x):
        self.gain.assign(self.gain * 1.03)
        noisy = tf.stop_gradient(x) + self.draws.normal(tf.shape(x), dtype=x.dtype)
        return x + tf.nn.softmax(noisy * self.gain)

    def compute_output_shape(self, shape):
        return shape


def test_an_op_that_is_on_its_way_out_is_told_of_in_time(monkeypatch, caplog):
    monkeypatch.setattr("probe._attach.catching.headroom._FREE_SECONDS", 1e9)
    callback, weights = probe.Callback(explain=True), []
    for callbacks in ([callback], []):
        model = classifier("mixed_float16", middle=[Swelling])
        with caplog.at_level(logging.WARNING, "probe"):
            fit(model, *callbacks, epochs=4)
        weights.append([w.tobytes() for w in model.get_weights()])
    (finding,) = callback.history().findings()
    assert (finding.kind, "swelling, op Mul" in finding.where) == ("near-overflow", True)
    assert finding.step < np.log(65504 / 5) / np.log(1.03) - 100
    assert "predicted to get there near step 3" in " ".join(caplog.text.split())
    assert weights[0] == weights[1]
