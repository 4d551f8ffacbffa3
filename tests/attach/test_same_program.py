"""A watched program is the same program."""

import collections
import contextlib
import random

import keras
import pytest
import tensorflow as tf
import tf_keras

import probe
from tests.processes import python
from tests.training import data, small_model, weight_bytes

pytestmark = pytest.mark.filterwarnings("error:probe")
both = pytest.mark.parametrize("k", [keras, tf_keras], ids=["keras3", "keras2"])


class Interrupt(Exception):
    pass


def live(k, actions, folder, new_callback):
    """Gives the weights after each action, and how often the model was traced."""
    traces, weights = [], []

    class Counted(k.layers.Layer):
        def call(self, x, training=False):
            traces.append(training)
            return x

    def interrupt(batch, logs):
        if batch == 1:
            raise Interrupt

    def fit(*more):
        callbacks = [*new_callback(), *more]
        with contextlib.suppress(Interrupt):
            model.fit(*data(), batch_size=8, shuffle=False, verbose=0, callbacks=callbacks)

    def freeze():
        model.layers[0].trainable = not model.layers[0].trainable

    k.utils.set_random_seed(1)
    layers = [k.layers.Dense(8), k.layers.BatchNormalization(), k.layers.Dropout(0.5), Counted()]
    model = k.Sequential([k.Input((4,)), *layers, k.layers.Dense(1)])
    do = {
        "fit": fit,
        "interrupt": lambda: fit(k.callbacks.LambdaCallback(on_train_batch_begin=interrupt)),
        "evaluate": lambda: model.evaluate(*data(), verbose=0),
        "batch": lambda: model.train_on_batch(*data(8)),
        "freeze": freeze,
        "compile": lambda: model.compile(k.optimizers.SGD(0.01), "mse"),
        "save": lambda: model.save_weights(folder / "model.weights.h5"),
    }
    for action in actions:
        do[action]()
        weights.append(weight_bytes(model))
    return weights, len(traces)


@both
@pytest.mark.parametrize("seed", range(3))
def test_any_sequence_gives_the_same_weights_and_no_more_traces(k, seed, tmp_path):
    rng = random.Random(seed)
    choices = ["fit", "fit", "interrupt", "evaluate", "batch", "freeze", "save", "compile"]
    actions = ["compile", *rng.choices(choices, k=14), "fit"]
    # An unwatched trace has no place for probe's ops, so each compile's first step is a fit's.
    actions = [
        a for action in actions for a in ([action, "fit"] if action == "compile" else [action])
    ]
    reused = probe.Callback(activations=True)

    def some_callback():
        fresh = probe.Callback(activations=True, every=rng.choice([1, 2]), target="bfloat16")
        return [rng.choice([reused, fresh])]

    assert live(k, actions, tmp_path, some_callback) == live(k, actions, tmp_path, list)


@both
def test_each_callback_gets_its_own_options_from_one_trace(k):
    model = small_model(k, "float32")
    model.compile(k.optimizers.SGD(0.0), "mse")
    x, y = data()
    options = [{}, dict(every=2, first_step=10, target="bfloat16"), {}]
    callbacks = [probe.Callback(**each) for each in options]
    for group in (callbacks[:1], [], callbacks[1:], callbacks[:1]):
        model.fit(x, y * 1e7, batch_size=8, verbose=0, callbacks=group)
    runs = [callback.history() for callback in callbacks]
    assert [run.steps.tolist() for run in runs] == [list(range(8)), [10, 12], [8, 9, 10, 11]]
    assert [run[run.names[-2]].overflow.any() for run in runs] == [True, False, True]


@both
def test_a_step_that_is_traced_again_repeats_no_draw(k):
    def draws():
        seen = []

        class Noise(k.layers.Layer):
            def call(self, x, training=False):
                if training:
                    note = lambda noise: seen.append(float(noise))  # noqa: E731
                    tf.numpy_function(note, [tf.random.uniform([])], [])
                return x

        k.utils.set_random_seed(0)
        model = k.Sequential([k.Input((4,)), k.layers.Dense(1), Noise()])
        model.compile("sgd", "mse", jit_compile=False)
        model.fit(*data(), batch_size=16, verbose=0)
        for activations in (False, True):
            with pytest.warns(match="go on with new seeds"):
                callback = probe.Callback(activations=activations)
                model.fit(*data(), batch_size=16, verbose=0, callbacks=[callback])
        return seen

    first = draws()
    assert len(set(first)) == len(first) == 6
    assert draws() == first


@both
@pytest.mark.parametrize("options", [{}, dict(activations=True, weights=True)], ids=str)
def test_no_last_bit_changes(k, options):
    """Unwatched, TensorFlow regroups chains of products and of sums."""

    def weights(*callbacks):
        k.utils.set_random_seed(0)
        layers, x = k.layers, k.Input((4,))
        h = layers.LayerNormalization()(layers.Dense(32, kernel_regularizer="l2")(x))
        shared = layers.Dense(32, kernel_regularizer="l1")
        for _ in range(2):
            h = layers.Add()([h, layers.Rescaling(0.3, 0.1)(shared(h))])
        for _ in range(4):
            h = h + layers.Activation("gelu")(layers.Dense(32)(layers.LayerNormalization()(h)))
        h = layers.Rescaling(0.7)(layers.BatchNormalization()(h))
        model = k.Model(x, layers.Dense(1)(h))
        model.compile(k.optimizers.SGD(0.01), "mse", jit_compile=False)
        model.fit(*data(), batch_size=8, shuffle=False, verbose=0, callbacks=list(callbacks))
        return weight_bytes(model)

    assert weights(probe.Callback(**options)) == weights()


Update = collections.namedtuple("Update", "gradient variable")


class Odd(keras.optimizers.SGD):
    def apply(self, updates, /, damping=1.0, *, note=None):
        assert type(updates) in (dict, tuple)
        pairs = list(updates.values() if isinstance(updates, dict) else updates)
        return super().apply([p.gradient * damping for p in pairs], [p.variable for p in pairs])

    def scale_loss(self, loss, extra):
        return loss * extra


@pytest.mark.parametrize("container", [lambda updates: dict(enumerate(updates)), tuple])
def test_any_signature_and_container_is_passed_on(container):
    class Model(keras.Sequential):
        def train_step(self, batch):
            variables = self.trainable_variables
            with tf.GradientTape() as tape:
                loss = self.optimizer.scale_loss(tf.reduce_mean(self(batch[0]) ** 2), extra=2.0)
            gradients = tape.gradient(sources=variables, target=loss)
            self.optimizer.apply(container(map(Update, gradients, variables)), 0.5, note="x")
            return {"loss": loss}

    weights, callback = [], probe.Callback()
    for callbacks in ([], [callback]):
        keras.utils.set_random_seed(0)
        model = Model([keras.Input((4,)), keras.layers.Dense(1)])
        model.compile(Odd())
        model.fit(*data(), batch_size=16, verbose=0, shuffle=False, callbacks=callbacks)
        weights.append(weight_bytes(model))
    assert weights[0] == weights[1]
    assert len(callback.history().steps) == len(callback.history().names) == 2


def test_python_control_flow_in_a_train_step_is_still_converted():
    class Model(tf_keras.Sequential):
        def train_step(self, batch):
            sign = 1.0
            if tf.reduce_sum(batch[1]) < 0:
                sign = -1.0
            return super().train_step((batch[0], batch[1] * sign))

    model, callback = Model([tf_keras.layers.Dense(1)]), probe.Callback()
    model.compile("sgd", "mse")
    model.fit(*data(), verbose=0, callbacks=[callback])
    assert len(callback.history().steps) == 1


LOAD = """
import sys, tensorflow as tf
for folder in sys.argv[1:]:
    loaded = tf.saved_model.load(folder)
    loaded.step(tf.ones(2))
    loaded.signatures["serving_default"](tf.ones(2))
    for function in (loaded.concrete, loaded.listed[0], loaded.caller):
        function(tf.ones(2))
    print(*loaded.v.numpy())
assert "probe" not in sys.modules
"""


def test_a_saved_step_runs_without_probe(tmp_path):
    def save(jit):
        module, watcher = tf.Module(), probe.Probe()
        v = module.v = tf.Variable([3.0, 4.0])

        def step(x):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(watcher.tap(v * x, "h"))
            gradient = tape.gradient(loss, v)
            watcher.record([gradient])
            v.assign_sub(gradient)
            return loss

        module.step = tf.function(step, jit_compile=jit)
        module.step(tf.ones(2))
        signature = module.step.get_concrete_function(tf.ones(2))
        concrete = module.concrete = tf.function(step).get_concrete_function(tf.ones(2))
        module.listed = [tf.function(lambda x: module.step(x)).get_concrete_function(tf.ones(2))]
        module.caller = tf.function(lambda x: concrete(x), [tf.TensorSpec([2])])
        tf.saved_model.save(module, tmp_path / f"open {jit}", signatures=signature)
        module.step(tf.ones(2))
        watcher.close()
        tf.saved_model.save(module, tmp_path / f"closed {jit}", signatures=signature)
        return watcher.history()["act/h"].size.tolist()

    assert save(jit=False) == save(jit=True) == [2, 2]
    printed = python("-c", LOAD, *sorted(tmp_path.iterdir())).stdout.split()
    assert printed == ["-4.0", "-3.0"] * 2 + ["-3.0", "-2.0"] * 2


OTHER_BACKEND = """
import keras, probe
model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
model.compile("sgd", "mse")
for use in (
    lambda: probe.Callback(explain=True),
    lambda: probe.plan(model, [[1, 2]]),
    lambda: probe.explain(model, [[1, 2]]),
):
    try:
        use()
    except RuntimeError as error:
        print(error)
"""


def test_a_replay_on_another_backend_is_refused_at_once():
    lines = python("-c", OTHER_BACKEND, KERAS_BACKEND="jax").stdout.splitlines()
    assert ["only with TensorFlow for now, not with jax" in line for line in lines] == [True] * 3
