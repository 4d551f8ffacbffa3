"""weights=True: each step's weights, updates and optimizer state. logs=True: the user's logger."""

import csv

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import probe
from probe._attach.script import ScriptWatch
from probe._recording.options import check_options
from probe._tf.private.variables import variable_path
from tests.training import MODES, compiled, data, small_model, tape_step, weight_bytes

pytestmark = pytest.mark.filterwarnings("error:probe")
both = pytest.mark.parametrize("k", [keras, tf_keras], ids=["keras3", "keras2"])


def normalised_model(k=keras, policy="mixed_float16"):
    k.mixed_precision.set_global_policy(policy)
    k.utils.set_random_seed(0)
    layers = [k.layers.Dense(2100), k.layers.BatchNormalization(), k.layers.Dense(1)]
    return k.Sequential([k.Input((4,)), *layers])


class Truth:
    """What the variables really were after each step."""

    def __init__(self, model, optimizer):
        self.model, self.optimizer, self.steps = model, optimizer, []
        self.before = [v.numpy() for v in model.trainable_weights]

    def note(self, *_, **more):
        trained = self.model.trainable_weights
        step = {f"weight/{variable_path(v)}": v.numpy() for v in self.model.weights}
        for variable, before in zip(trained, self.before, strict=True):
            step[f"update/{variable_path(variable)}"] = variable.numpy() - before
        state = [v for v in self.optimizer.variables if "float" in str(v.dtype)]
        self.steps.append(step | {f"optimizer/{variable_path(v)}": v.numpy() for v in state})
        self.before = [v.numpy() for v in trained]

    def check(self, run):
        assert {name for name in run if not name.startswith("grad/")} == set(self.steps[-1])
        for name in self.steps[-1]:
            expected = probe.scan([self.steps[step][name] for step in run.steps])
            assert np.array_equal(run[name].histogram, [s.histogram for s in expected]), name
            assert run[name].size.tolist() == [s.size for s in expected]
            np.testing.assert_allclose(run[name].norm, [s.norm for s in expected], rtol=1e-4)


@pytest.mark.parametrize("every", [1, 2])
@pytest.mark.parametrize("order", ["record first", "apply first"])
@pytest.mark.parametrize("mode", MODES)
def test_a_loop_of_your_own(mode, order, every):
    model = normalised_model()
    optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam(), initial_scale=8.0)
    optimizer.build(model.trainable_variables)
    with probe.Probe(model, optimizer, weights=True, every=every) as watcher:
        inner = tape_step(model, optimizer, watcher if order == "record first" else None)

        def step(x, y):
            _, gradients = inner(x, y)
            if order == "apply first":
                watcher.record(gradients)

        step, truth = compiled(step, mode), Truth(model, optimizer)
        for _ in range(5):
            step(*data())
            watcher.logs()  # drains between a step's parts
            truth.note()
    assert watcher.history().steps.tolist() == list(range(0, 5, every))
    truth.check(watcher.history())


@both
@pytest.mark.parametrize("way", ["callback", "script", "plain", "bfloat16"])
def test_fit_records_them_and_trains_the_same(k, way, monkeypatch):
    def fit(*callbacks):
        model = normalised_model(k, "bfloat16" if way == "bfloat16" else "mixed_float16")
        model.compile(k.optimizers.SGD(1e-4, momentum=0.9), "mse", jit_compile=False)
        truth = Truth(model, model.optimizer)
        noting = k.callbacks.LambdaCallback(on_train_batch_end=truth.note)
        noting.async_safe = False
        model.fit(*data(), batch_size=8, shuffle=False, verbose=0, callbacks=[*callbacks, noting])
        return truth

    unwatched = fit()
    monkeypatch.setenv("PROBE_ROUTE", "plain" if way == "plain" else "op")
    if way == "script":
        script = ScriptWatch(check_options(weights=True), False)
        script.watch(k)
        truth, (run,) = fit(), script.finish()
    else:
        callback = probe.Callback(weights=True)
        truth, run = fit(callback), callback.history()
    truth.check(run)
    assert weight_bytes(truth.model) == weight_bytes(unwatched.model)


def test_an_update_goes_to_the_last_of_the_steps_that_it_sums():
    w, optimizer = tf.Variable([1.0], name="w"), keras.optimizers.SGD(1.0)
    with probe.Probe(weights=True) as watcher:
        for _ in range(2):
            for _ in range(3):
                watcher.record([tf.ones(1)], variables=[w])
            optimizer.apply([tf.fill([1], 3.0)], [w])
        watcher.record([tf.ones(1)], variables=[w])
    run = watcher.history()
    assert run["update/w"].norm.tolist() == [0, 0, 3, 0, 0, 3, 0]
    assert run["weight/w"].norm[run["weight/w"].present].tolist() == [2, 5]


def test_an_update_whose_step_has_been_read_spoils_no_other():
    w, optimizer = tf.Variable([1.0], name="w"), keras.optimizers.SGD(1.0)
    with probe.Probe(weights=True) as watcher:
        for step in range(3):
            watcher.record([tf.ones(1)], variables=[w])
            if step == 1:
                watcher.history()
            optimizer.apply([tf.ones(1)], [w])
    assert watcher.history()["weight/w"].size.tolist() == [1, 0, 1]


def test_updates_made_by_hand_are_said_to_be_unseen():
    with probe.Probe(weights=True) as watcher, pytest.warns(match="no Keras optimizer"):
        watcher.record([tf.ones(1)])
        watcher.history()


def true_norms(run):
    squares = sum(run[name].norm ** 2 for name in run if name.startswith("grad/"))
    return np.sqrt(squares) / run.loss_scale


@both
def test_every_logger_gets_the_figures_wherever_it_stands(k, tmp_path):
    model = small_model(k)
    scaler = k.mixed_precision.LossScaleOptimizer(k.optimizers.SGD(), initial_scale=2.0**19)
    model.compile(scaler, "mse")
    callback, logger = probe.Callback(logs=True), k.callbacks.CSVLogger(tmp_path / "log.csv")
    logs = model.fit(*data(), batch_size=4, epochs=3, verbose=0, callbacks=[logger, callback])
    run = callback.history()
    applied = run.applied.reshape(3, 8)
    norms = np.nanmean(np.where(applied, true_norms(run).reshape(3, 8), np.nan), axis=1)
    assert logs.history["grad_norm"] == pytest.approx(norms)
    assert logs.history["skipped_steps"] == (~applied).sum(axis=1).tolist() != [0, 0, 0]
    assert logs.history["loss_scale"] == run.loss_scale[7::8].tolist()
    rows = csv.DictReader((tmp_path / "log.csv").read_text().splitlines())
    assert [float(row["grad_norm"]) for row in rows] == pytest.approx(norms)
    assert list(model.fit(*data(), verbose=0).history) == ["loss"]


def test_a_loop_gets_the_latest_figures():
    with probe.Probe() as watcher:
        assert watcher.logs() == {}
        watcher.record([tf.constant([np.inf])], loss_scale=8.0)
        assert np.isnan(watcher.logs()["grad_norm"])
        watcher.record([tf.constant([12.0]), tf.constant([16.0])], loss_scale=4.0)
        assert watcher.logs() == {"step": 1, "grad_norm": 5, "loss_scale": 4, "skipped_steps": 0}
