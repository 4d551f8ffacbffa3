"""What is recorded on a GPU is what is recorded on the CPU."""

import runpy

import keras
import numpy as np
import pytest
import tensorflow as tf

import probe
from probe._cli.main import main
from tests import reference, scaled_reference
from tests.processes import ROOT
from tests.stand_in_gpu.on_gpu.modes import WRAPS

COUNTS = ("size", "zeros", "nans", "infs", "overflow", "underflow", "subnormal", "histogram")


def assert_same(run, expected):
    assert run.names and set(run.names) == set(expected.names)
    np.testing.assert_array_equal(run.steps, expected.steps)
    np.testing.assert_allclose(run.loss, expected.loss, rtol=1e-5)
    np.testing.assert_array_equal(run.loss_scale, expected.loss_scale)
    for name in run.names:
        np.testing.assert_allclose(run[name].norm, expected[name].norm, rtol=1e-4, err_msg=name)
        for field in (*COUNTS, "min_abs", "max_abs", "present"):
            found, wanted = getattr(run[name], field), getattr(expected[name], field)
            np.testing.assert_array_equal(found, wanted, f"{name}, {field}")


def launches_of_probe(gpu):
    return sum(e.kind == "kernel" and e.detail.startswith("probe_") for e in gpu.take())


@pytest.mark.parametrize("mode", WRAPS)
def test_a_step_of_ones_own(gpu, mode):
    rng = np.random.default_rng(0)
    batches = [
        [reference.sample(rng, "random-bits", 300, dtype) for dtype in reference.SOURCES]
        for _ in range(3)
    ]
    inputs = np.ldexp(np.float32(1), rng.integers(-30, 20, (3, 200)))

    def record_on(device):
        with tf.device(device), probe.Probe() as watcher:

            @WRAPS[mode]
            def step(x, others):
                with tf.GradientTape() as tape:
                    tape.watch(x)
                    y = watcher.tap(x * 2, "h") * x
                watcher.record([tape.gradient(y, x), *others], loss=y[0], loss_scale=x[1])

            for x, others in zip(inputs, batches, strict=True):
                step(tf.constant(x), [tf.constant(other) for other in others])
        return watcher.history()

    assert_same(record_on("/GPU:0"), record_on("/CPU:0"))
    assert launches_of_probe(gpu) >= 3


@pytest.mark.parametrize("jit_compile", [False, True])
def test_fit_with_activations(gpu, jit_compile):
    # Small whole numbers, so that the order of a sum cannot change it.
    rng = np.random.default_rng(1)
    x, y = (rng.integers(-2, 3, (24, width)).astype("float32") for width in (8, 1))
    weights = [rng.integers(-1, 2, shape) for shape in ((8, 8), (8,), (8, 1), (1,))]

    def fit_on(device):
        keras.mixed_precision.set_global_policy("mixed_float16")
        with tf.device(device):
            hidden, head = keras.layers.Dense(8, "relu", name="a"), keras.layers.Dense(1, name="b")
            model = keras.Sequential([keras.Input((8,)), hidden, head], name="model")
            model.set_weights(weights)
            optimizer = keras.optimizers.SGD(0.0)
            scaled = keras.optimizers.LossScaleOptimizer(optimizer, initial_scale=8.0)
            model.compile(scaled, "mse", jit_compile=jit_compile)
            callback = probe.Callback(activations=True)
            model.fit(x, y, batch_size=8, shuffle=False, callbacks=[callback], verbose=0)
        return callback.history()

    run = fit_on("/GPU:0")
    assert launches_of_probe(gpu) >= 3 * 3
    assert {name.split("/")[0] for name in run.names} == {"grad", "act", "act_grad"}
    assert_same(run, fit_on("/CPU:0"))


@pytest.mark.parametrize("mode", WRAPS)
def test_weights_and_updates(gpu, mode):
    rng = np.random.default_rng(3)
    values = [rng.integers(-99, 99, size).astype("float32") for size in (3, 0, 8192, 8200)]

    def record_on(device):
        with tf.device(device), probe.Probe(weights=True, every=2) as watcher:
            variables = [tf.Variable(value) for value in values]
            optimizer = keras.optimizers.SGD(0.5, name="sgd")
            optimizer.build(variables)

            @WRAPS[mode]
            def step():
                watcher.record(gradients := [v + 1 for v in variables], variables=variables)
                optimizer.apply(gradients, variables)

            for _ in range(3):
                step()
        return watcher.history()

    run = record_on("/GPU:0")
    assert run["update/Variable#4"].size.tolist() == [8200] * 2
    assert_same(run, record_on("/CPU:0"))


def test_the_failing_step_is_caught(gpu):
    w = tf.Variable(tf.ones(4), name="w")
    module = tf.Module()
    module.w = w
    with probe.Probe(module) as watcher:

        @watcher.watch
        @tf.function
        def step(x):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(w * x)
            watcher.record([gradient := tape.gradient(loss, w)], loss=loss)
            w.assign_sub(gradient)

        for number in range(12):
            step(tf.fill([4], np.nan if number == 5 else 1.0))
    run = watcher.history()
    run.failure.restore(module)
    assert (run.failure.step, w.numpy().tolist()) == (5, [-4] * 4)
    assert run.findings()[0].kind == "non-finite-input"


def test_each_replica_is_recorded_on_its_own_gpu(gpu):
    values = np.ldexp(np.float32(1), np.random.default_rng(2).integers(-30, 20, (2, 4, 50)))
    # The stand-in has no NCCL.
    strategy = tf.distribute.MirroredStrategy(None, tf.distribute.ReductionToOneDevice())
    assert strategy.num_replicas_in_sync == 2

    def step(watcher, w, x):
        with tf.GradientTape() as tape:
            y = watcher.tap(w * x, "h") * x
        watcher.record([tape.gradient(y, w)], loss=x[0])

    with strategy.scope():
        w = tf.Variable(tf.ones(50))
    before = [gpu.calls(f"launches on GPU {device}") for device in (0, 1)]
    with probe.Probe() as watcher:
        distributed = tf.function(lambda x: strategy.run(lambda x: step(watcher, w, x), (x,)))
        for i in range(4):
            distributed(
                strategy.experimental_distribute_values_from_function(
                    lambda context, i=i: tf.constant(values[context.replica_id_in_sync_group, i])
                )
            )
    assert all(gpu.calls(f"launches on GPU {i}") >= before[i] + 4 for i in (0, 1))

    for replica in (0, 1):
        with tf.device("/CPU:0"), probe.Probe() as alone:
            for x in values[replica]:
                step(alone, tf.Variable(tf.ones(50)), tf.constant(x))
        assert_same(watcher.history().replica(replica), alone.history())


def test_the_tape_loop_learns(gpu, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(ROOT / "examples/tape.py")
    run = probe.load("runs/tape")
    assert launches_of_probe(gpu) >= len(run.steps) == 50
    assert run.loss[-5:].mean() < run.loss[:5].mean() / 4


def test_the_demo_shows_the_loss_and_the_cure(gpu, tmp_path, capsys):
    assert main(["demo", "--logdir", str(tmp_path)]) == 0
    unscaled, scaled = probe.runs(tmp_path)
    assert launches_of_probe(gpu) >= len(unscaled.steps) + len(scaled.steps) == 600
    without, cured = capsys.readouterr().out.split("With loss scaling")
    assert "layer demo/norm, op Square" in without
    assert "Verified by running the planned model" in " ".join(without.split())
    assert "Gradients are underflowing" in without
    assert "No numerical problem found" in cured


@pytest.mark.parametrize("mode", WRAPS)
def test_a_block_format(gpu, mode):
    x = np.float32(np.random.default_rng(0).standard_t(2, (37, 50)))
    with tf.device("/GPU:0"), probe.Probe(target="nvfp4") as watcher:
        WRAPS[mode](lambda x: watcher.record([x, tf.transpose(x)]))(tf.constant(x))
    for index, values in enumerate([x, x.T]):
        scaled_reference.assert_step(watcher.history()[f"grad/{index}"], 0, values, "nvfp4")
    assert launches_of_probe(gpu) >= 3
