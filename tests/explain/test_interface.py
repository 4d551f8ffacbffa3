"""What `explain` takes, what it leaves alone, and what it says when it cannot replay a step."""

import random
import threading

import keras
import numpy as np
import pytest
import tensorflow as tf

import probe
from probe._tf.replay.explaining import explain
from tests.cases import FAILURES, healthy
from tests.cases.case import mlp, mse, regression, seeded
from tests.explain.helpers import errors, kinds


def state_of(case):
    return [v.numpy().tobytes() for v in (*case.model.variables, *case.optimizer.variables)]


@pytest.mark.parametrize("architecture", ["mlp", "cnn"])
def test_training_goes_on_as_if_nothing_had_happened(architecture):
    """The MLP has dropout's seed state, and the CNN has batch normalisation's averages."""

    def train(is_explained):
        case = healthy(architecture, "mixed_float16", steps=3)
        step = tf.function(case.train_step)
        for batch in case.batches:
            step(*batch)
        if is_explained:
            before = state_of(case)
            explain(step, *case.batches[0])
            assert state_of(case) == before
        step(*case.batches[0])
        return state_of(case), random.random(), np.random.rand(), float(tf.random.normal([]))

    assert train(True) == train(False)


def test_stateful_random_ops_draw_once_and_leave_the_generator_alone():
    case = FAILURES["gradient_underflow"](fixed=True)
    generator = tf.random.Generator.from_seed(1)
    before = generator.state.numpy().tolist()

    def step(x, y):
        return case.train_step(x + generator.normal(x.shape), y + 9 * tf.random.normal(y.shape))

    assert not explain(step, *case.batches[0])
    assert generator.state.numpy().tolist() == before


def test_another_threads_draws_are_not_made_again():
    drawn = []

    def draw():
        drawn.extend([np.random.rand(), random.random()])

    def step(x):
        thread = threading.Thread(target=draw)
        thread.start()
        thread.join()
        return x * np.random.rand() * random.random()

    keras.utils.set_random_seed(0)
    explain(step, tf.ones([]))
    draw()
    found, drawn = drawn, []
    keras.utils.set_random_seed(0)
    draw()
    draw()
    assert found == drawn


def test_python_that_the_step_calls_runs_once_and_the_fault_is_still_found():
    case, calls = FAILURES["raw_input_overflow"](fixed=False), []

    def targets(y):
        calls.append(y)
        return -y

    def step(x, y):
        return case.train_step(
            x, tf.ensure_shape(tf.numpy_function(targets, [y], y.dtype), y.shape)
        )

    (finding,) = explain(step, *case.batches[0])
    assert (finding.kind, finding.verified, len(calls)) == ("overflow", True, 1)


def test_hooks_are_restored_even_if_the_step_raises():
    owners = (keras.layers.Layer, tf.GradientTape, tf.Graph, *keras.optimizers.Adam.__mro__)
    before = [dict(vars(owner)) for owner in owners]
    assert kinds(explain(lambda: 1 / 0)) == ["not-replayed"]
    assert [dict(vars(owner)) for owner in owners] == before


def test_model_losses_can_be_read_afterwards():
    case = FAILURES["gradient_underflow"](fixed=True)
    case.model.layers[0].activity_regularizer = keras.regularizers.L2()
    explain(case.train_step, *case.batches[0])
    assert not any(map(tf.is_symbolic_tensor, case.model.losses))


@pytest.mark.parametrize("jit_compile", [False, True])
def test_compiled_model(jit_compile):
    for fixed in (False, True):
        case = FAILURES["raw_input_overflow"](fixed)
        case.model.compile("adam", "mse", metrics=["mae"], jit_compile=jit_compile)
        x, y = case.batches[0]
        findings = explain(case.model, x.astype("float64"), y, np.ones(len(x)))
        assert ["rescale" in finding.where for finding in errors(findings)] == [True] * (not fixed)
    assert case.model.optimizer.iterations.numpy() == 0
    assert np.isfinite(case.model.fit(x, y, verbose=0).history["loss"][0])


def test_unbuilt_model_and_optimizer():
    with seeded() as rng:
        model = keras.Sequential([keras.layers.Dense(1, name="head")])
    optimizer = keras.optimizers.Adam()

    @tf.function
    def step(x, y):
        with tf.GradientTape() as tape:
            loss = 1e-8 * mse(y, model(x))
        optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)

    batch = regression(rng, steps=1)[0]
    assert kinds(explain(step, *batch)) == ["underflow"]
    step(*batch)
    assert optimizer.iterations.numpy() == 1


def test_nested_batch_with_none_and_python_values():
    case = FAILURES["mask_constant"](fixed=False)
    x, y = case.batches[0]

    def step(data, nothing, training):
        assert nothing is None
        assert training is True
        return case.train_step(data["x"], data["more"][0])

    findings = explain(step, {"x": x, "more": (tf.constant(y), None)}, None, True)
    assert kinds(findings) == ["constant-lost"]


def test_method_with_an_input_signature():
    case = FAILURES["mean_count_overflow"](fixed=False)

    class Trainer:
        @tf.function(input_signature=[tf.TensorSpec([None, None, 1]), tf.TensorSpec([None, 1])])
        def step(self, x, y):
            if tf.size(x) > 0:
                case.train_step(x, y)

    x, y = case.batches[0]
    trainer = Trainer()
    assert kinds(explain(trainer.step, x.astype("float64"), y)) == ["count-overflow"]


def test_eager_step_that_relies_on_numpy_arrays():
    case = FAILURES["gradient_underflow"](fixed=False)
    x, y = case.batches[0]
    assert kinds(explain(case.train_step, x, y.astype("float64"))) == ["underflow"]


def test_plain_variables_without_keras():
    weight = tf.Variable(np.ones((8, 1)), dtype=tf.float16, name="weight")

    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(x @ weight))
        weight.assign_sub(1e-5 * tape.gradient(loss, weight))

    (finding,) = explain(step, np.eye(8, dtype="float16"))
    assert finding.kind == "update-lost"
    assert "variable weight" in finding.where


def test_second_order_gradients():
    with seeded() as rng:
        model = mlp()
    optimizer = keras.optimizers.SGD()

    def step(x, y):
        with tf.GradientTape() as outer:
            with tf.GradientTape() as inner:
                inner.watch(x)
                out = model(x)
            loss = mse(y, inner.gradient(out, x)) + mse(y, out)
        optimizer.apply(outer.gradient(loss, model.trainable_variables), model.trainable_variables)

    assert not explain(step, *regression(rng, steps=1)[0])


def test_step_that_needs_eager_values_is_checked_as_far_as_it_goes():
    case = FAILURES["gradient_underflow"](fixed=False)

    def step(x, y):
        return case.train_step(x, y).numpy()

    fault, obstacle = explain(step, *case.batches[0])
    assert (fault.kind, obstacle.kind) == ("underflow", "not-replayed")
    assert "numpy" in obstacle.message
    assert "Checked: the forward pass, the gradients, the update." in obstacle.message
    assert "test_interface.py" in obstacle.where


def test_iterator_is_not_advanced():
    case = FAILURES["gradient_underflow"](fixed=True)
    x, y = case.batches[0]
    iterator = iter(tf.data.Dataset.from_tensor_slices((x, y)).batch(8))
    (finding,) = explain(lambda batches: case.train_step(*next(batches)), iterator)
    assert finding.kind == "not-replayed"
    assert "IteratorGetNext" in finding.message
    np.testing.assert_array_equal(next(iterator)[0], x[:8])


def test_logging_and_assertions_are_not_run(capfd):
    case = FAILURES["mask_constant"](fixed=False)
    logged = []

    def step(x, y):
        loss = tf.debugging.check_numerics(case.train_step(x, y), "loss")
        tf.print("printed by the step")
        tf.py_function(logged.append, [loss], [])
        tf.debugging.assert_less(loss, 0.0)
        return loss

    assert kinds(explain(step, *case.batches[0])) == ["constant-lost"]
    assert not logged
    assert "printed by the step" not in capfd.readouterr().err


@pytest.mark.parametrize("activations", [False, True])
def test_recording_in_the_step_is_ignored_and_gains_no_step(activations):
    case = FAILURES["where_untaken_exp"](fixed=False)
    model, optimizer = case.model, case.optimizer
    with probe.Probe(model, optimizer, activations=activations) as watcher:

        @tf.function
        def step(x, y):
            with tf.GradientTape() as tape:
                loss = mse(y, watcher.tap(model(x), "output"))
                scaled_loss = optimizer.scale_loss(loss)
            gradients = tape.gradient(scaled_loss, model.trainable_variables)
            watcher.record(gradients, loss=loss)
            optimizer.apply(gradients, model.trainable_variables)
            return loss

        step(*case.batches[0])
        (finding,) = explain(step, *case.batches[0])
        assert "not-replayed" not in kinds(probe.explain_speed(step, *case.batches[0]))
        assert len(watcher.history().steps) == 1
    assert "handmade_elu, op Exp, call at " in finding.where


def test_model_with_a_callback_attached():
    case = FAILURES["raw_input_overflow"](fixed=False)
    case.model.compile("adam", "mse")
    x, y = case.batches[0]
    found = []
    explainer = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: found.extend(explain(case.model, x, y))
    )
    case.model.fit(x, y, verbose=0, callbacks=[probe.Callback(activations=True), explainer])
    assert kinds(found) == ["overflow"]
    assert "rescale, op Cast" in found[0].where


def test_a_fault_of_probes_own_is_called_so_and_logged(monkeypatch, caplog):
    def refuse(*args):
        raise AttributeError("an internal name has moved")

    monkeypatch.setattr("probe._tf.replay.kernels.run_op", refuse)
    case = FAILURES["gradient_underflow"](fixed=True)
    with pytest.raises(AttributeError, match="has moved"):
        explain(case.train_step, *case.batches[0])
    monkeypatch.delenv("PROBE_RAISE")
    (finding,) = explain(case.train_step, *case.batches[0])
    assert finding.kind == "probe-fault"
    assert "an internal name has moved" in finding.message
    assert "in refuse" in caplog.text


@pytest.mark.parametrize("was_enabled", [True, False])
def test_the_replay_is_in_true_float32_and_the_setting_is_restored(was_enabled):
    config, seen = tf.config.experimental, []

    def look(x):
        seen.append(config.tensor_float_32_execution_enabled())
        return x

    config.enable_tensor_float_32_execution(was_enabled)
    try:
        explain(lambda x: tf.py_function(look, [x], tf.float32) + 1, tf.ones([]))
        assert config.tensor_float_32_execution_enabled() == was_enabled
    finally:
        config.enable_tensor_float_32_execution(True)
    assert set(seen) == {False}


def test_progress_goes_to_stderr_when_asked(capsys):
    case = FAILURES["gradient_underflow"](fixed=False)
    explain(case.train_step, *case.batches[0], progress=False)
    assert "probe.explain" not in capsys.readouterr().err
    explain(case.train_step, *case.batches[0], progress=True)
    output = capsys.readouterr()
    assert "replaying it in float32" in output.err
    assert not output.out


def test_bad_input_is_refused_with_its_cause():
    case = FAILURES["gradient_underflow"](fixed=True)
    x, y = case.batches[0]
    with pytest.raises(TypeError, match="not int"):
        explain(3, x)
    with pytest.raises(TypeError, match=r"cannot be called with this batch.*'y'"):
        explain(case.train_step, x)
    with pytest.raises(TypeError, match="progress"):
        explain(case.train_step, x, y, progress="yes")
    with pytest.raises(ValueError, match="compile"):
        explain(case.model, x, y)
    case.model.compile("sgd", "mse")
    with pytest.raises(TypeError, match="got 0 items"):
        explain(case.model)
    with pytest.raises(TypeError, match="not a dataset"):
        explain(case.model, tf.data.Dataset.from_tensors((x, y)))
    with pytest.raises(RuntimeError, match=r"inside a tf\.function"):
        tf.function(lambda: explain(case.train_step, x, y), autograph=False)()


def test_batch_of_the_wrong_shape_is_told():
    case = FAILURES["gradient_underflow"](fixed=True)
    x, y = case.batches[0]
    (finding,) = explain(case.train_step, x[:, :3], y)
    assert finding.kind == "not-replayed"
    assert "shape" in finding.message
