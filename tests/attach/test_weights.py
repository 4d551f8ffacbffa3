"""weights=True: each step's weights, updates and optimizer state. logs=True: the user's logger."""

import csv

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import probe
from probe._attach.script import ScriptWatch
from probe._keras.keras_parts import variable_path
from probe._recording.options import check_options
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
        script = ScriptWatch("tensorflow", check_options(weights=True), False)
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


@pytest.mark.parametrize("every", [1, 2])
def test_looking_anywhere_in_a_step_loses_nothing(every, tmp_path):
    rng, variables = np.random.default_rng(0), [tf.Variable([0.0], name=name) for name in "vw"]
    optimizers, steps = [keras.optimizers.SGD(1.0) for _ in variables], np.arange(0, 30, every)
    model = tf.Module()
    model.parts = variables
    with probe.Probe(model, weights=True, every=every, logdir=tmp_path) as watcher:
        for step in range(30):
            watcher.record([tf.ones(1)] * 2, variables=variables, loss=1.0)
            for optimizer, variable in zip(optimizers, variables, strict=True):
                if (chance := rng.random()) < 0.3:
                    watcher.logs()
                elif chance < 0.7:
                    assert watcher.history().steps[-1] == step - step % every
                optimizer.apply([tf.ones(1)], [variable])
    for run in (watcher.history(), probe.load(tmp_path)):
        assert (run.steps.tolist(), run.dropped, run.damage) == (steps.tolist(), 0, [])
        assert set(run.loss) == {1}
        for name in ("grad/v", "update/w", "weight/v", "weight/w"):
            assert run[name].histogram.sum(1).tolist() == [1] * len(steps)
            assert np.array_equal(run[name].max_abs, steps * ("weight" in name) + 1)


@pytest.mark.parametrize("order", ["record first", "apply first"])
def test_a_warm_up_update_doubles_no_row(order):
    model, optimizer = small_model(policy="float32"), keras.optimizers.Adam()
    variables = model.trainable_variables
    with probe.Probe(model, optimizer, weights=True) as watcher:
        optimizer.apply([tf.zeros_like(v) for v in variables], variables)
        truth = Truth(model, optimizer)
        for _ in range(2):
            step = tape_step(model, optimizer, watcher if order == "record first" else None)
            _, gradients = step(*data())
            if order == "apply first":
                watcher.record(gradients)
            truth.note()
    truth.check(watcher.history())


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
        assert watcher.logs() == {"step": 1, "grad_norm": 5, "loss_scale": 4, "skipped_steps": 1}


def logged_and_applied(model, x, y, jit=False):
    model.compile(keras.optimizers.SGD(1.0), "mse", jit_compile=jit)
    variables = [v for v in model.trainable_weights if v.name in ("embeddings", "kernel", "bias")]
    before, callback = [v.numpy() for v in variables], probe.Callback(logs=True, weights=True)
    (logged,) = model.fit(x, y, verbose=0, callbacks=[callback]).history["grad_norm"]
    changes = [np.linalg.norm(v.numpy() - old) for v, old in zip(variables, before, strict=True)]
    for role in ("grad/", "update/"):
        paths = [name.removeprefix(role) for name in callback.history() if name.startswith(role)]
        assert paths == [v.path for v in variables]
    return logged, pytest.approx(np.linalg.norm(changes), rel=1e-3)


@pytest.mark.parametrize("jit", [False, True])
def test_repeated_rows_add_up_in_the_norm(jit):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((16,), dtype="int32"), keras.layers.Embedding(99, 4)])
    ids = np.random.default_rng(0).integers(0, 5, (8, 16))
    logged, applied = logged_and_applied(model, ids, np.ones((8, 16, 4)), jit)
    assert logged == applied


def test_the_state_of_a_float8_layer_is_no_gradient():
    model = small_model(policy="float32")
    model.quantize("float8")
    logged, applied = logged_and_applied(model, *data())
    assert logged == applied
