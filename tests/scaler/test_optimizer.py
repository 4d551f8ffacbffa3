"""probe.LossScaleOptimizer in steps, with every kind of optimizer that it wraps."""

import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import probe
from probe._scaler.stall import STALL_STEPS
from probe._tf.routes import op
from tests.processes import python
from tests.scaler.steps import KINDS, descend, scale_of
from tests.training import MODES, compiled, data, small_model, weight_bytes

X, Y = data()


def scaled_sgd(kind, rate=1.0, **options):
    inner = KINDS[kind][1].SGD(rate)
    inner.jit_compile = False
    return probe.LossScaleOptimizer(inner, **options)


def linear_step(optimizer, mode, dtype=tf.float32, **options):
    """The gradient is the step's argument, and goes through float16."""
    w = tf.Variable(tf.zeros(3, dtype))

    def step(gradient, offset=1.0):
        def loss():
            return tf.reduce_sum(tf.cast(tf.cast(w, tf.float16), dtype) * gradient) + offset

        return descend(optimizer, [w], loss, **options)

    traced = compiled(step, mode)
    return w, lambda *arguments: traced(*(tf.constant(a, dtype) for a in arguments))


@pytest.mark.parametrize("kind", KINDS)
def test_it_is_keras_s_own_scaler_to_compile(kind):
    k, _ = KINDS[kind]
    model, optimizer = small_model(k), scaled_sgd(kind, 0.1)
    model.compile(optimizer, "mse")
    assert model.optimizer is optimizer
    assert isinstance(optimizer, probe.LossScaleOptimizer)
    assert isinstance(optimizer, k.mixed_precision.LossScaleOptimizer)
    callback = probe.Callback()
    losses = model.fit(X, Y, batch_size=8, epochs=3, callbacks=[callback], verbose=0).history[
        "loss"
    ]
    run = callback.history()
    assert losses[-1] < losses[0] / 2 and run.applied.all() and run.loss_scale[0] == 16
    largest = np.max([run[name].max_abs for name in run.names], axis=0)
    assert 2**5 < np.median(largest) < 2**9


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("kind", KINDS)
def test_what_is_applied_is_the_true_gradient_or_nothing(kind, mode):
    w, step = linear_step(scaled_sgd(kind), mode)

    def applied(gradient):
        w.assign([0, 0, 0])
        step(gradient)
        return -w.numpy()

    for size in (1e-10, 1e7, 1.0):
        gradient = size * np.array([1, -0.3, 0.01])
        found = [applied(gradient) for _ in range(5)]
        np.testing.assert_allclose(found[-1], gradient, rtol=2e-3)
        for bad in (np.nan, np.inf):
            assert not applied([size, bad, size]).any()
        np.testing.assert_allclose(applied(gradient), gradient, rtol=2e-3)


@pytest.mark.parametrize("mode", ["graph", "jit"])
def test_every_route_and_watching_train_alike(mode, monkeypatch):
    results = set()
    for route, is_watched in [("op", False), ("op", True), ("xla", True), ("plain", False)]:
        monkeypatch.setenv("PROBE_ROUTE", route)
        optimizer = scaled_sgd("keras", 1e-3)
        with probe.Probe(None, optimizer, every=2) as watcher:
            w, step = linear_step(optimizer, mode, watcher=is_watched and watcher)
            for size in (1, 1e6, 1e6, 1e6, np.nan, 1e-3, 1e-3, 1e-3, 1e-3):
                step([size, 0, -size / 3])
        step([1, 2, 3])  # the trace outlives the Probe
        results.add((w.numpy().tobytes(), optimizer.scale_memory.numpy().tobytes()))
    assert len(results) == 1


def test_a_native_route_that_breaks_is_left_for_plain_ops(monkeypatch):
    monkeypatch.delenv("PROBE_RAISE")
    monkeypatch.setattr(op, "peaks", lambda tensors: 1 / 0)
    w, step = linear_step(scaled_sgd("keras"), "eager")
    with pytest.warns(RuntimeWarning, match="plain ops will"):
        step([1, 2, 3])
    step([np.nan, 2, 3])
    assert w.numpy().tolist() == [-1, -2, -3]


def scans_in(function, *arguments):
    graph = function.get_concrete_function(*arguments).graph
    return [o.type for o in graph.get_operations() if o.type.startswith("Probe")]


@pytest.mark.parametrize("kind", KINDS)
def test_gradients_are_scanned_once_unless_the_step_changes_them(kind):
    optimizer, w = scaled_sgd(kind), tf.Variable([1.0, 2.0])

    def step(**options):
        return tf.function(lambda: descend(optimizer, [w], lambda: tf.reduce_sum(w), **options))

    with probe.Probe(None, optimizer) as watcher:
        assert scans_in(step()) == ["ProbePeaks"]
        assert scans_in(step(watcher=watcher)) == ["ProbeMeasure"]
        spoilt = step(watcher=watcher, change=lambda grads: [grads[0] * np.nan])
        assert scans_in(spoilt) == ["ProbeMeasure", "ProbePeaks"]
        spoilt()
        assert w.numpy().tolist() == [1, 2]

        def mended(grads):
            return [tf.where(tf.math.is_nan(grads[0]), 0.0, grads[0])]

        descend(optimizer, [w], lambda: tf.reduce_sum(w * [np.nan, 1]), watcher, mended)
        assert w.numpy().tolist() == [1, 1]


@pytest.mark.parametrize("k", [keras, tf_keras])
def test_so_they_are_under_a_callback(k, monkeypatch):
    monkeypatch.setattr(op, "peaks", lambda tensors: pytest.fail("a second scan"))
    model = small_model(k)
    model.compile(scaled_sgd(k.__name__, 0.1), "mse", jit_compile=False)
    model.fit(X, Y, callbacks=[callback := probe.Callback()], verbose=0)
    assert len(callback.history().steps) == 1 and scale_of(model.optimizer) > 16


def test_keras_2_sets_the_scale_by_the_gradients_before_they_are_clipped():
    optimizer = scaled_sgd("tf_keras")
    _, step = linear_step(optimizer, "eager", change=lambda g: [tf.clip_by_norm(g[0], 1e-6)])
    step([1, 0, 0])
    assert scale_of(optimizer) == 2**8


@pytest.mark.parametrize(
    ("k", "options", "jit_compile"),
    [
        (keras, {"global_clipnorm": 0.01, "use_ema": True, "ema_overwrite_frequency": 3}, False),
        (keras, {"gradient_accumulation_steps": 2, "clipvalue": 0.01}, True),
        (tf_keras, {"clipnorm": 0.01, "use_ema": True}, False),
    ],
)
def test_the_inner_optimizers_options_and_sparse_gradients(k, options, jit_compile):
    """In float32 a power of two changes no bit, so the scaler must change nothing."""
    weights, ids = [], np.random.default_rng(0).integers(20, size=(32, 2))
    for wrap in (lambda inner: inner, probe.LossScaleOptimizer):
        k.utils.set_random_seed(0)
        layers = [k.layers.Embedding(20, 3), k.layers.Flatten(), k.layers.Dense(1)]
        model = k.Sequential([k.Input((2,), dtype="int32"), *layers])
        model.compile(wrap(k.optimizers.SGD(0.5, **options)), "mse", jit_compile=jit_compile)
        model.fit(ids, Y, batch_size=4, shuffle=False, verbose=0)
        weights.append(np.concatenate([w.ravel() for w in model.get_weights()]))
    np.testing.assert_allclose(*weights, rtol=1e-5, atol=1e-8)


@pytest.mark.parametrize("kind", ["keras", "tf_keras"])
def test_a_float16_loss_and_variable_keep_the_scale_in_their_range(kind):
    optimizer = scaled_sgd(kind)
    w, step = linear_step(optimizer, "eager", tf.float16)
    for _ in range(4):
        step([2.0**-12, 0, 0])
    assert scale_of(optimizer) == 2**15 and w.numpy()[0] == -(2.0**-10)


def test_xla_on_a_cpu_updates_the_optimizers_state_in_place():
    weight = keras.Variable(np.ones((37, 41), "float32"))
    optimizer = probe.LossScaleOptimizer(keras.optimizers.Adam())
    optimizer.build([weight])
    step = tf.function(lambda gradient: optimizer.apply([gradient], [weight]), jit_compile=True)
    program = step.experimental_get_compiler_ir(tf.ones((37, 41)))(stage="optimized_hlo")
    results = [line for line in program.splitlines() if "= f32[37,41]" in line]
    assert results
    assert [line for line in results if " copy(" in line] == []


def test_a_gradient_that_overflows_only_once_unscaled_is_skipped():
    optimizer, w = scaled_sgd("keras", initial_scale=2.0**-40), tf.Variable([1.0])
    optimizer.apply([tf.constant([1e30])], [w])
    assert w.numpy().tolist() == [1]


def test_a_gradient_that_overwrites_its_variable_is_checked_and_not_unscaled():
    w, amax = keras.Variable([0.0]), keras.Variable([0.0])
    amax.overwrite_with_gradient = True
    optimizer = scaled_sgd("keras")
    for value in (5000.0, np.inf):
        optimizer.apply([tf.constant([16.0]), tf.constant([value])], [w, amax])
        assert (w.numpy()[0], amax.numpy()[0]) == (-1, 5000)


@pytest.mark.parametrize(
    ("mode", "route", "loss", "reason"),
    [
        ("eager", "op", np.nan, "The loss is inf or NaN"),
        ("graph", "op", 1.0, "at every loss scale"),
        ("jit", "op", np.nan, "The loss is inf or NaN"),
        ("jit", "plain", 1.0, "at every loss scale"),
    ],
)
def test_a_long_stall_is_told_once(mode, route, loss, reason, monkeypatch):
    monkeypatch.setenv("PROBE_ROUTE", route)
    optimizer, w = scaled_sgd("keras"), tf.Variable([0.0])
    step = compiled(
        lambda at: descend(optimizer, [w], lambda: tf.sqrt(w + at) + loss * (1 - at)), mode
    )

    def told_in(steps, at):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for _ in range(steps):
                step(tf.constant(at))
        return [str(warning.message) for warning in caught if "probe:" in str(warning.message)]

    assert told_in(STALL_STEPS - 1, 0.0) == []
    (message,) = told_in(STALL_STEPS, 0.0)
    assert reason in message and w.numpy().tolist() == [0]


def trained(kind):
    k, optimizers = KINDS[kind]
    model = small_model(k)
    model.compile(probe.LossScaleOptimizer(optimizers.Adam(0.01)), "mse", loss_weights=1e-6)
    return model


def go_on(model):
    model.fit(X, Y, batch_size=8, shuffle=False, verbose=0)
    return weight_bytes(model), scale_of(model.optimizer)


@pytest.mark.parametrize("kind", KINDS)
def test_a_checkpoint_resumes_exactly(kind, tmp_path):
    model, fresh = trained(kind), trained(kind)
    go_on(model)
    path = tf.train.Checkpoint(model=model, optimizer=model.optimizer).save(tmp_path / "at")
    tf.train.Checkpoint(model=fresh, optimizer=fresh.optimizer).restore(path)
    assert go_on(fresh) == go_on(model)


RESUME = """
import sys, probe
assert "tensorflow" not in sys.modules
import keras, tf_keras
from tests.training import data
for k in (keras, tf_keras):
    model = k.models.load_model(f"{sys.argv[1]}/{k.__name__}.keras")
    assert isinstance(model.optimizer, probe.LossScaleOptimizer)
    model.fit(*data(), batch_size=8, shuffle=False, verbose=0)
    print(b"".join(weight.tobytes() for weight in model.get_weights()).hex())
"""


def test_a_saved_model_resumes_exactly_in_another_process(tmp_path):
    expected = []
    for kind in ("keras", "tf_keras"):
        go_on(model := trained(kind))
        model.save(tmp_path / f"{kind}.keras")
        expected.append(b"".join(go_on(model)[0]).hex())
    assert python("-c", RESUME, tmp_path).stdout.split() == expected


def test_a_saved_step_runs_without_probes_ops(tmp_path):
    module, optimizer = tf.Module(), scaled_sgd("tf_keras")
    module.w, module.optimizer = tf.Variable([1.0]), optimizer
    module.step = tf.function(lambda: descend(optimizer, [module.w], lambda: module.w * 2))
    module.step()
    tf.saved_model.save(module, tmp_path)
    assert b"ProbePeaks" not in (tmp_path / "saved_model.pb").read_bytes()
    loaded = tf.saved_model.load(tmp_path)
    loaded.step()
    assert loaded.w.numpy().tolist() == [-3]


@pytest.mark.parametrize("kind", ["keras", "tf_keras"])
def test_bad_input(kind):
    for options, message in [
        ({"initial_scale": 0}, "positive"),
        ({"initial_scale": 1e60}, "from 2"),
        ({"dynamic": False}, "no fixed scale" if kind == "keras" else "must be specified"),
    ]:
        with pytest.raises(ValueError, match=message):
            scaled_sgd(kind, **options)
    with pytest.raises(TypeError, match="must be a Keras optimizer, not 'adam'"):
        probe.LossScaleOptimizer("adam")
    with pytest.raises(TypeError, match=r"inner_optimizer|another"):
        probe.LossScaleOptimizer(scaled_sgd(kind))
    with pytest.raises(ValueError, match="No gradients provided"):
        scaled_sgd(kind).apply_gradients([(None, tf.Variable(1.0))])
