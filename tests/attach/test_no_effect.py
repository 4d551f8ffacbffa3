"""A replay has no effect on the process: it runs what the real step did, and none of its Python."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import probe
from probe._tf.private.call_log import Exchange
from probe._tf.private.forks import ForkError, in_a_copy
from probe._tf.replay.kept import turn_with
from tests.processes import python
from tests.training import data

pytestmark = pytest.mark.filterwarnings("error:probe")
BAD = 4


def batches(calls_python=True):
    x, y = data(48)
    x[8 * BAD] = 6 if calls_python else 12
    return x, y


def noisy_model(k, effects, calls_python=True):
    """Its Exp overflows at step BAD. Every kind of Python in it leaves a mark."""

    def shift():
        effects.append("numpy_function")
        return np.float32(np.random.rand())

    def double(x):
        effects.append("py_function")
        return 2 * x

    class Noisy(k.layers.Layer):
        def call(self, x):
            effects.append("call")
            if calls_python:
                x += tf.ensure_shape(tf.numpy_function(shift, [], tf.float32), [])
                x = tf.ensure_shape(tf.py_function(double, [x], tf.float32), x.shape)
            return x

    class Grow(k.layers.Layer):
        def call(self, x):
            return tf.exp(x) / 1000

    k.utils.set_random_seed(0)
    layers = [k.layers.Dense(4, kernel_initializer="identity"), Noisy()]
    layers += [Grow(name="grow", dtype="mixed_float16"), k.layers.Dense(1)]
    return k.Sequential([k.Input((4,)), *layers])


def check_cause(run, calls_python=True):
    first = run.findings()[0]
    assert (run.failure.step, first.step, first.kind) == (BAD, BAD, "overflow")
    assert "grow, op Exp, call at " in first.where
    # The gradient of `double` was only ever given NaN, so nothing tells what float32 would get.
    notes = [found.message for found in run.findings() if found.kind == "not-replayed"]
    assert ["its Python is not called again" in note for note in notes] == [True] * calls_python
    assert first.verified != calls_python


@pytest.mark.parametrize("mode", ["eager", "graph", "jit", "wrapped", "traced before"])
def test_a_watched_loop(mode, capfd):
    def train(watches):
        effects, carried = [], {"state": tf.zeros([])}
        model, optimizer = noisy_model(keras, effects, mode != "jit"), keras.optimizers.SGD(1e-4)
        watcher = probe.Probe(model, optimizer)

        def step(x, y):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(tf.square(model(x + carried["state"]) - y))
            gradients = tape.gradient(loss, model.trainable_variables)
            watcher.record(gradients, loss=loss)
            optimizer.apply(gradients, model.trainable_variables)
            print("the step's Python")
            if tf.executing_eagerly():
                carried["state"] = tf.tanh(loss) / 100
                effects.append(repr(float(loss)))
            return loss

        run = step if mode == "eager" else tf.function(step, jit_compile=mode == "jit")
        if mode == "traced before":
            run.get_concrete_function(*(array[:8] for array in batches()))
        called = (lambda x, y: run(x, y).numpy()) if mode == "wrapped" else run
        called = watcher.watch(called) if watches else called
        for x, y in zip(*(np.split(a, 6) for a in batches(mode != "jit")), strict=True):
            called(x, y)
        watcher.close()
        printed = capfd.readouterr().out.count("the step's Python")
        return (effects, printed, np.random.rand()), watcher.history()

    (unwatched, _), (watched, run) = train(False), train(True)
    assert watched == unwatched
    check_cause(run, mode != "jit")


@pytest.mark.parametrize(
    ("k", "options"),
    [
        (keras, dict(steps_per_execution=3)),
        (keras, dict(run_eagerly=True, steps_per_execution=3)),
        (tf_keras, dict(steps_per_execution=3)),
        (tf_keras, dict(run_eagerly=True)),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_a_fit(k, options):
    def fit(callback):
        effects = []
        model = noisy_model(k, effects)
        model.compile(k.optimizers.SGD(1e-4), "mse", **options)
        model.fit(*batches(), batch_size=8, shuffle=False, verbose=0, callbacks=[callback])
        return effects, np.random.rand()

    callback = probe.Callback(explain=True)
    assert fit(callback) == fit(probe.Callback())
    check_cause(callback.history())


def test_a_healthy_fit_is_checked_in_inference_and_gains_no_effect(tmp_path):
    class Writing(keras.layers.Layer):
        def call(self, x):
            effects.append("call")
            log.write("call\n")
            log.flush()
            return x

    with open(tmp_path / "log", "w") as log:
        effects = []
        model = keras.Sequential([keras.Input((4,)), Writing(), keras.layers.Dense(1)])
        model.compile("sgd", "mse", run_eagerly=True)
        before, callback = len(effects), probe.Callback(explain=True)
        model.fit(*data(), batch_size=8, verbose=0, callbacks=[callback])
    assert len(effects) == before + 4 == len((tmp_path / "log").read_text().split())
    assert not callback.history().findings()


def test_calls_of_python_are_found_in_whatever_order_a_loop_made_them():
    calls = [Exchange([np.int32(i)], [np.float32(10 * i + 1)]) for i in (2, 0, 1)]
    assert [turn_with(calls, [tf.constant(i)], i) for i in range(4)] == [1, 2, 0, 3]


def test_a_copy_of_the_process_writes_nothing_outside(tmp_path):
    with pytest.raises(ForkError, match="PermissionError"):
        in_a_copy(lambda: (tmp_path / "file").write_text("x"), str(tmp_path / "scratch"))
    assert not list(tmp_path.iterdir())


SCRIPT = """
import keras, numpy as np, tensorflow as tf
model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
optimizer = keras.optimizers.Adam()
@tf.function
def step(x):
    print("traced")
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(model(x) ** 2)
    optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
for i in range(20):
    step(tf.fill((8, 4), np.float32("nan" if i == 19 else 1)))
"""


def test_a_script_is_replayed_as_python_exits(tmp_path):
    (script := tmp_path / "train.py").write_text(SCRIPT)
    done = python("-m", "probe", "run", "--logdir", tmp_path / "runs", "--explain", script)
    assert done.stdout.split() == ["traced"] * 2  # as tf.function does where it makes variables
    found = [(f.kind, f.step) for f in probe.load(tmp_path / "runs").findings()]
    assert found == [("non-finite-input", 19)]
