import collections
import re
import types
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import probe
from probe._recording.options import is_tapped
from tests import reference
from tests.training import MODES, compiled, data, small_model, tape_step, weight_bytes

pytestmark = pytest.mark.filterwarnings("error:probe")
X = tf.constant([1.0, 2.0, 3.0])


def run_of(forward, mode, steps=20, **options):
    """Record the gradient of sum(forward(tap, w)), and check that tapping did not change it."""
    watcher, w = probe.Probe(**options), tf.Variable(X)

    def gradient(tap):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(forward(tap, w))
        return tf.convert_to_tensor(tape.gradient(loss, w))

    def step():
        grad = gradient(watcher.tap)
        watcher.record({"w": grad})
        return grad

    step = compiled(step, mode)
    for _ in range(steps):
        np.testing.assert_array_equal(step(), gradient(lambda x, name: x))
    return watcher.history()


@pytest.mark.parametrize("mode", MODES)
def test_a_tap_records_the_value_and_its_gradient(mode):
    run = run_of(lambda tap, w: tap(w * 1e-8, "h") * X * 3e4, mode)
    assert run.names == ["act/h", "act_grad/h", "grad/w"]
    reference.assert_matches(run["act/h"], (X * 1e-8).numpy(), step=1)
    reference.assert_matches(run["act_grad/h"], (X * 3e4).numpy(), step=1)


def in_cond(tap, w):
    return tf.cond(w[0] > 0, lambda: tap(w * 2, "h") * 5, lambda: tap(w * 3, "untaken"))


def in_loop(tap, w):
    body = lambda i, x: (i + 1, tap(x * 2, "h"))  # noqa: E731
    return tf.while_loop(lambda i, x: i < 4, body, (0, w * 1), maximum_iterations=4)[1]


def in_two_loops(tap, w):
    return in_loop(tap, w) + tf.map_fn(lambda x: tap(x * 2, "h"), w * 1) + tap(w * 3, "h")


def recomputed(tap, w):
    return tf.recompute_grad(lambda x: tap(x * 2, "h") * 5)(w * 1)


def second_order(tap, w):
    with tf.GradientTape() as inner:
        y = tap(w * 2, "h") ** 3
    return inner.gradient(y, w) ** 2


def in_function(tap, w):
    return tf.function(lambda x: tap(x * 2, "h") * 5)(w * 1)


def loop_in_function(tap, w):
    return tf.function(lambda x: in_loop(tap, x))(w * 1) + tap(w * 3, "h")


def twice(tap, w):
    return tap(tap(w * 2, "h") * 2, "h")


def gathered(tap, w):
    return tf.gather(tap(w * 2, "h"), [0, 0])


def jacobian(tap, w):
    with tf.GradientTape() as inner:
        y = tap(w * 2, "h") ** 2
    return tf.stop_gradient(tf.reduce_sum(inner.jacobian(y, w))) * y


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("forward", "values", "gradients"),
    [
        (in_cond, 3, 3),
        (in_loop, 12, 12),
        (in_two_loops, 18, 18),
        (recomputed, 3, 3),
        (second_order, 3, 6),
        (in_function, 3, 3),
        (loop_in_function, 15, 15),
        (twice, 6, 6),
        (gathered, 3, 1),
        (jacobian, 3, 3),
    ],
)
def test_control_flow(mode, forward, values, gradients):
    run = run_of(forward, mode)
    assert run["act/h"].size.tolist() == [values] * 20
    assert run["act_grad/h"].size.tolist() == [gradients] * 20
    assert "act/untaken" not in run.names


@pytest.mark.parametrize("mode", MODES)
def test_taps_follow_every(mode):
    run = run_of(in_loop, mode, steps=5, every=2)
    assert run.steps.tolist() == [0, 2, 4]
    assert run["act/h"].size.tolist() == run["act_grad/h"].size.tolist() == [12] * 3


def test_a_traced_forward_pass_can_be_shared_with_evaluation():
    watcher, w = probe.Probe(), tf.Variable(X)
    forward = tf.function(lambda x: watcher.tap(w * x, "h"))
    for _ in range(3):
        with tf.GradientTape() as tape:
            y = forward(X)
        watcher.record([tape.gradient(y, w)])
        forward(X * 100)
    assert watcher.history()["act/h"].max_abs.tolist() == [9] * 3


def test_a_tap_does_not_keep_its_tensor():
    watcher, w = probe.Probe(), tf.Variable(X)
    with tf.GradientTape() as tape:
        h = w + 1
        alive = weakref.ref(h)
        y = watcher.tap(h, "h") + 1
        del h
    assert alive() is None
    watcher.record([tape.gradient(y, w)])
    assert watcher.history()["act_grad/h"].size[0] == 3


def tangled_model():
    """Nested, with clashing names, a shared layer, a mask, recurrence and a softmax."""
    keras.mixed_precision.set_global_policy("mixed_float16")
    keras.utils.set_random_seed(0)
    layers = keras.layers
    left, right = (keras.Sequential([layers.Dense(4, name="inner")], name=n) for n in "lr")
    shared, tokens = layers.Dense(4, "tanh", name="shared"), keras.Input((5,), dtype="int32")
    embedded = layers.Embedding(9, 4, mask_zero=True, name="embed")(tokens)
    h, _, c = layers.LSTM(4, return_state=True, name="lstm")(embedded)
    mixed = layers.Add(name="add")([shared(left(h)), shared(right(c))])
    return keras.Model(tokens, layers.Dense(3, "softmax", name="out")(mixed * 300))


@pytest.mark.parametrize("mode", MODES)
def test_all_layers_are_tapped_and_training_is_unchanged(mode):
    tokens, labels = np.array([[1, 2, 3, 0, 0], [4, 5, 6, 7, 0]], "int32"), np.array([0, 2])
    loss = lambda y, out: tf.reduce_mean(keras.losses.sparse_categorical_crossentropy(y, out))  # noqa: E731
    results = []
    for watched in (False, True):
        model, optimizer = tangled_model(), keras.optimizers.SGD(1e-4)
        watcher = probe.Probe(model, activations=True) if watched else None
        step = compiled(tape_step(model, optimizer, watcher, loss), mode)
        losses = []
        for _ in range(3):
            losses.append(float(step(tokens, labels)[0]))
            model(tokens)
        model.predict(tokens, verbose=0)
        results.append((losses, weight_bytes(model)))
    assert results[0] == results[1]

    run = watcher.history()
    sizes = {name[4:]: set(run[name].size) for name in run.names if name.startswith("act/")}
    eights = ("lstm", "lstm:1", "lstm:2", "l/inner", "r/inner", "l", "r", "add")
    assert sizes == {"embed": {40}, "shared": {16}, "out": {6}} | {name: {8} for name in eights}
    assert run["act_grad/shared"].size.tolist() == [16] * 3


@pytest.mark.parametrize("k", [keras, tf_keras], ids=["keras3", "keras2"])
@pytest.mark.parametrize("pattern", ["hid", "hid*", "^h.*n$"])
def test_a_pattern_picks_layers_of_this_model_only(k, pattern):
    model, other = small_model(k), small_model(k)
    with probe.Probe(model, activations=pattern) as watcher:
        with tf.GradientTape() as tape:
            y = model(data()[0]) + other(data()[0])
        watcher.record(tape.gradient(y, model.trainable_variables))
    run = watcher.history()
    assert [name for name in run.names if "act" in name] == ["act/hidden", "act_grad/hidden"]
    assert run["act/hidden"].size[0] == 32 * 8


def test_a_loss_still_finds_the_logits_behind_a_raw_softmax():
    watcher, w = probe.Probe(), tf.Variable([[100.0, 0.0]])

    @tf.function
    def loss():
        with tf.GradientTape():
            probabilities = watcher.tap(tf.nn.softmax(w), "p")
            return keras.losses.sparse_categorical_crossentropy(np.array([1]), probabilities)

    assert float(loss()[0]) == 100


@pytest.mark.parametrize(
    ("pattern", "tapped"),
    [
        ("block1*", "block1_a block10"),
        ("block?_a", "block1_a block2_a"),
        ("*k", "myblock"),
        ("block[!1]*", "block2_a"),
        ("block1", "block1_a block10"),
        ("k[12]_", "block1_a block2_a"),
        ("block1.*a", "block1_a"),
        (r"^block\d*$|head", "block10 head"),
        (re.compile("yblock1*"), "myblock"),
    ],
)
def test_a_pattern_is_read_one_way(pattern, tapped):
    names = ["block1_a", "block2_a", "block10", "myblock", "head"]
    assert [name for name in names if is_tapped(pattern, name)] == tapped.split()


def test_a_pattern_that_cannot_be_read_is_refused():
    with pytest.raises(ValueError, match="no glob and no regular expression"):
        probe.Probe(activations="block(1")


class Output(dict):
    def __init__(self, hidden):
        super().__init__(hidden=hidden)


@pytest.mark.parametrize(
    "wrap",
    [
        Output,
        lambda x: {0: None, "hidden": x},
        lambda x: collections.defaultdict(list, hidden=x),
        lambda x: types.MappingProxyType({"hidden": x}),
    ],
)
def test_a_layer_may_return_any_container(wrap):
    class Block(keras.layers.Layer):
        def call(self, x):
            return wrap(x * 2)

    block, w = Block(name="block"), tf.Variable(X)
    with probe.Probe(activations=True) as watcher:
        with tf.GradientTape() as tape:
            output = block(w * 1)
        watcher.record([tape.gradient(output["hidden"], w)])
    assert type(output) is type(wrap(X))
    run = watcher.history()
    assert run["act/block"].max_abs.tolist() == [6]
    assert run["grad/0"].max_abs.tolist() == [2]


def test_parallel_loops_overwrite_no_record_on_the_plain_route(monkeypatch):
    monkeypatch.setenv("PROBE_ROUTE", "plain")

    def forward(tap, w):
        return tf.function(lambda x: in_loop(tap, x) + in_loop(tap, x * 3))(w * 1)

    run = run_of(forward, "graph", steps=40)
    assert run["act/h"].size.tolist() == run["act_grad/h"].size.tolist() == [24] * 40
