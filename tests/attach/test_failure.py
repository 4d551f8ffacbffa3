"""Catching the first harmful step, with its batch and the variables from before it."""

import logging

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import probe
from probe._attach.catching import investigation, journal
from tests.processes import python
from tests.training import MODES, compiled, data, tape_step

pytestmark = pytest.mark.filterwarnings("error:probe")
BAD = 13


@pytest.fixture
def replays(monkeypatch):
    """Stands in for the replay, which has its own tests. Gives the steps that it was asked for."""
    asked = []
    monkeypatch.setattr(
        investigation, "explain_recorded", lambda *_, at_step, **more: asked.append(at_step) or []
    )
    return asked


@pytest.fixture(params=["every step", "every fifth"])
def snapshots(request, monkeypatch):
    if request.param == "every fifth":
        for name, value in dict(_FREE_BYTES=0, _SHARE_OF_TIME=0, _LONGEST_RERUN=5).items():
            monkeypatch.setattr(journal, name, value)


def new_model(k=keras, seed=0, **options):
    k.utils.set_random_seed(seed)
    layers = [k.layers.Dense(8), k.layers.BatchNormalization(), k.layers.Dropout(0.3)]
    if k is tf_keras and options.get("steps_per_execution"):
        layers.pop()  # its draws cannot be made again
    model = k.Sequential([k.Input((4,)), *layers, k.layers.Dense(1)])
    model.compile(k.optimizers.Adam(0.01), "mse", **options)
    return model


def batches(count=20):
    x, y = data(8 * count)
    x[8 * BAD + 2, 1] = np.nan
    return x, y


def state(model):
    optimizer = model.optimizer.variables
    return [np.asarray(variable).tobytes() for variable in [*model.variables, *optimizer]]


@pytest.mark.parametrize(
    ("k", "options"),
    [
        (keras, {}),
        (keras, dict(jit_compile=True, steps_per_execution=3)),
        (tf_keras, {}),
        (tf_keras, dict(steps_per_execution=4)),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_fit_keeps_the_step_itself(k, options, snapshots, replays, tmp_path):
    def fit(model, steps, *callbacks):
        x, y = batches()
        decay = k.callbacks.LambdaCallback(
            on_train_batch_begin=lambda i, logs: (
                i == 12 and model.optimizer.learning_rate.assign(0.1)
            )
        )
        dataset = tf.data.Dataset.from_tensor_slices((x, y)).batch(8).take(steps)
        model.fit(dataset, verbose=0, shuffle=False, callbacks=[decay, *callbacks])
        return model

    before = state(fit(new_model(k, **options), BAD, probe.Callback()))
    fit(new_model(k, **options), 20, probe.Callback(logdir=tmp_path, explain=True))
    failure, fresh = probe.load(tmp_path).failure, new_model(k, seed=1, **options)
    assert (failure.step, replays[:2]) == (BAD, [0, BAD])
    np.testing.assert_array_equal(failure.batch[0], batches()[0][8 * BAD : 8 * BAD + 8])
    failure.restore(fresh, fresh.optimizer)
    assert state(fresh) == before


@pytest.mark.parametrize("mode", MODES)
def test_a_loop_of_ones_own_is_caught_and_not_changed(mode, snapshots, replays):
    def train(model, watcher, steps):
        # XLA may round a recorded step's last bit differently, so there the baseline records too.
        recorder = watcher or (probe.Probe(model, model.optimizer) if mode == "jit" else None)
        inner = tape_step(model, model.optimizer, recorder)
        step = compiled(lambda batch, y: inner(batch["x"], y)[0], mode)
        step = watcher.watch(step) if watcher else step
        buffer, (x, y) = np.zeros((8, 4), "float32"), batches()
        for i in range(steps):
            buffer[:] = x[8 * i : 8 * i + 8]  # as a loader that uses its memory again
            step({"x": buffer}, y=y[8 * i : 8 * i + 8])
            if i == 11:
                model.layers[0].kernel.assign(model.layers[0].kernel * 0.5)
        return state(model)

    before, after, model = train(new_model(), None, BAD), train(new_model(), None, 20), new_model()
    with probe.Probe(model, model.optimizer, first_step=100) as watcher:
        assert train(model, watcher, 20) == after
    assert state(model) == after
    failure = watcher.history().failure
    assert (failure.step, len(watcher.history().steps)) == (100 + BAD, 20)
    assert np.isnan(failure.batch[0]["x"][2, 1])
    assert failure.batch[1].shape == (8, 1)
    failure.restore(model, model.optimizer)
    assert state(model) == before


def test_the_step_that_ruined_the_weights_is_blamed_and_not_the_next(snapshots, replays):
    model = new_model()
    with probe.Probe(model, model.optimizer) as watcher:
        train = tape_step(model, model.optimizer, watcher)

        @watcher.watch
        @tf.function
        def step(x, y, shrink):
            train(x, y)
            model.layers[0].bias.assign(model.layers[0].bias / shrink)

        for i in range(12):
            step(*data(), np.float32(i != 7))
    assert watcher.history().failure.step == 7


def test_a_healthy_run_is_checked_twice_and_keeps_little(replays, monkeypatch, tmp_path):
    monkeypatch.setattr(investigation, "_REVIEW_ENTRIES", 20)
    model, longest = new_model(), 0
    with probe.Probe(model, model.optimizer, logdir=tmp_path) as watcher:
        step = watcher.watch(tf.function(tape_step(model, model.optimizer, watcher)))
        for _ in range(300):
            step(*data())
            watcher._session.pipeline.catch_up(lambda: None)
            (kept,) = watcher._catcher._investigations.values()
            longest = max(longest, len(kept.step.journal.entries))
    assert (replays, probe.load(tmp_path).failure) == ([0, 299], None)
    assert longest < 120
    assert [path.name for path in tmp_path.glob("*/*")] == ["replica-0.probe"]


def test_no_batch_is_saved_unless_it_was_asked_for(tmp_path):
    new_model().fit(
        *batches(), batch_size=8, verbose=0, callbacks=[probe.Callback(logdir=tmp_path)]
    )
    assert probe.load(tmp_path).failure is None
    assert [path.name for path in tmp_path.glob("*/*")] == ["replica-0.probe"]


RESTORE = """
import sys, numpy as np, probe
failure = probe.load(sys.argv[1]).failure
assert "tensorflow" not in sys.modules
from tests.attach.test_failure import new_model
model = new_model(seed=5)
failure.restore(model, model.optimizer)
print(int(model.optimizer.iterations), np.isfinite(model.predict(np.ones((1, 4)), verbose=0)).all())
"""


def test_a_stopped_run_says_how_to_get_the_last_good_weights(tmp_path):
    model, (x, y) = new_model(), batches(200)
    with probe.Probe(model, model.optimizer, logdir=tmp_path, stop_on_error=True) as watcher:
        step = watcher.watch(tf.function(tape_step(model, model.optimizer, watcher)))
        with pytest.raises(probe.NumericsError, match=r"before step 13, call probe\.load") as stop:
            for i in range(200):
                step(x[8 * i : 8 * i + 8], y[8 * i : 8 * i + 8])
    assert (stop.value.findings[0].kind, stop.value.findings[0].step) == ("non-finite-input", BAD)
    assert python("-c", RESTORE, tmp_path).stdout.split() == ["13", "True"]
    other = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2)])
    with pytest.raises(ValueError, match="it has 2 variables, and that had 9"):
        probe.load(tmp_path).failure.restore(other)


@pytest.mark.parametrize("k", [keras, tf_keras], ids=["keras3", "keras2"])
def test_ruined_statistics_are_an_error_with_no_replay(k, caplog):
    model, callback = new_model(k), probe.Callback()
    model.compile(
        k.mixed_precision.LossScaleOptimizer(k.optimizers.SGD(), initial_scale=8.0), "mse"
    )
    with caplog.at_level(logging.ERROR, "probe"):
        model.fit(*batches(60), batch_size=8, shuffle=False, verbose=0, callbacks=[callback])
    first = callback.history().findings()[0]
    assert (first.severity, first.step) == ("error", BAD)
    assert "moving_mean" in first.where
    assert "moving_mean" in caplog.text


class LogInInference(keras.layers.Layer):
    def call(self, x, training=False):
        return x if training else tf.math.log(-tf.abs(x) - 1)


@pytest.mark.parametrize(("explain", "validates"), [(False, True), (True, True), (True, False)])
def test_nan_in_evaluation_alone_is_an_error(explain, validates):
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1), LogInInference(name="odd")])
    model.compile("sgd", "mse")
    callback = probe.Callback(explain=explain)
    model.fit(
        *data(), validation_data=data() if validates else None, verbose=0, callbacks=[callback]
    )
    (finding,) = callback.history().findings()
    assert finding.severity == "error"
    assert ("odd, op Log" if explain else "evaluation") in finding.where
