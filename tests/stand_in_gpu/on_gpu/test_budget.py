"""What watching adds to the work that a step gives the driver."""

import statistics

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework.config import disable_op_determinism

import probe
from tests.stand_in_gpu.controls import Traffic
from tests.stand_in_gpu.on_gpu.modes import WRAPS

SIZE, STEPS = 256, 12
RESNET_50_TENSORS = 214


@pytest.fixture(params=["default", "deterministic"])
def determinism(request):
    if request.param == "deterministic":
        tf.config.experimental.enable_op_determinism()
    yield
    disable_op_determinism()


def make_step(watcher, mode, *, record=False, tap=False, tensors=4):
    rng = np.random.default_rng(0)
    a, b, c, d, upstream = (tf.Variable(rng.normal(size=SIZE), dtype="float32") for _ in range(5))
    others = [tf.identity(np.full(SIZE, i, np.float32)) for i in range(tensors - 4)]
    loss, scale = tf.Variable(0.5), tf.Variable(1024.0)

    @WRAPS[mode]
    def step(others):
        with tf.GradientTape() as tape:
            h = a * b
            h = (watcher.tap(h, "h") if tap else h) * c * d
        grads = tape.gradient(h, [a, b, c, d], output_gradients=upstream.value())
        if record:
            watcher.record([*grads, *others], loss=loss.value(), loss_scale=scale.value())
        return grads

    return lambda: step(others)


def median(steps):
    """Of the steps after those that trace and load kernels. It leaves out an occasional drain."""
    return Traffic(*map(statistics.median_low, zip(*map(Traffic.of, steps[3:]), strict=True)))


def events_of(gpu, step):
    events = []
    for _ in range(STEPS):
        gpu.take()
        step()
        events.append(gpu.take())
    return events


def traffic(gpu, mode, **options):
    with probe.Probe() as watcher:
        events = events_of(gpu, make_step(watcher, mode, **options))
    assert len(watcher.history().steps) == (STEPS if options.get("record") else 0)
    return median(events)


def assert_within(added, launches):
    assert 0 < added.launches + added.device_copies <= launches, added
    assert added.host_copies <= 0 and added.waits <= 0, added


@pytest.mark.parametrize("mode", WRAPS)
def test_record_and_a_tap(gpu, determinism, mode):
    recorded = traffic(gpu, mode, record=True)
    assert_within(recorded.beyond(traffic(gpu, mode)), 2)
    tapped = traffic(gpu, mode, record=True, tap=True)
    assert_within(tapped.beyond(recorded), 4 if mode == "xla" else 2)


@pytest.mark.parametrize("mode", ["graph", "xla"])
def test_a_first_step_allocates_nothing_of_probes(gpu, mode):
    with tf.device("/GPU:1"), probe.Probe() as watcher:

        @WRAPS[mode]
        def step(x):
            watcher.record([x])

        # TensorFlow gets its own memory by other calls.
        x, at_first = tf.ones(SIZE), gpu.calls("cuMemAlloc_v2")
        traced = step.get_concrete_function(x)
        once_traced = gpu.calls("cuMemAlloc_v2")
        traced(x)
        assert at_first < once_traced == gpu.calls("cuMemAlloc_v2")
    assert watcher.history()["grad/0"].size.tolist() == [SIZE]


def test_scan_waits_for_tensorflow_alone(gpu):
    x, waits = tf.ones(SIZE) * 3, gpu.calls("cuCtxSynchronize")
    assert probe.scan(x).max_abs == 3
    assert gpu.calls("cuCtxSynchronize") == waits


@pytest.mark.parametrize("mode", WRAPS)
def test_as_many_tensors_as_resnet_50_has(gpu, mode):
    recorded = traffic(gpu, mode, record=True, tensors=RESNET_50_TENSORS)
    assert_within(recorded.beyond(traffic(gpu, mode, tensors=RESNET_50_TENSORS)), 2)


@pytest.mark.parametrize("mode", WRAPS)
def test_a_step_that_is_left_out_scans_nothing(gpu, mode):
    scanned = []
    with probe.Probe(every=3) as watcher:
        step = make_step(watcher, mode, record=True, tap=True)
        for _ in range(7):
            step()
            tf.test.experimental.sync_devices()
            scanned.append(gpu.bytes_scanned())
    six_tensors = 6 * SIZE * 4
    assert np.diff(scanned).tolist() == [0, 0, six_tensors] * 2
    assert watcher.history().steps.tolist() == [0, 3, 6]


@pytest.mark.parametrize("mode", ["graph", "xla"])
def test_weights_updates_and_state_each_get_records_budget(gpu, mode):
    def events(weights):
        variables = [tf.Variable(tf.ones(SIZE)) for _ in range(12)]
        gradients, optimizer = [v + 1 for v in variables], keras.optimizers.SGD(momentum=0.5)
        optimizer.build(variables)

        @WRAPS[mode]
        def step():
            watcher.record(gradients, variables=variables)
            optimizer.apply(gradients, variables)

        with probe.Probe(weights=weights) as watcher:
            return events_of(gpu, step)

    assert_within(median(events(True)).beyond(median(events(False))), 3)


def small_model():
    keras.mixed_precision.set_global_policy("mixed_float16")
    model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(8), keras.layers.Dense(1)])
    optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(), initial_scale=8.0)
    optimizer.build(model.trainable_variables)
    return model, optimizer


@pytest.mark.parametrize("mode", WRAPS)
def test_the_readmes_tape_loop(gpu, mode, tmp_path):
    def events(is_watched):
        (model, optimizer), x = small_model(), tf.ones((8, 8))

        @WRAPS[mode]
        def step():
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(tf.square(tf.cast(model(x), tf.float32)))
                scaled = optimizer.scale_loss(loss)
            grads = tape.gradient(scaled, model.trainable_variables)
            if is_watched:
                watcher.record(grads, loss=loss)
            optimizer.apply(grads, model.trainable_variables)
            return loss

        if not is_watched:
            return events_of(gpu, step)
        with probe.Probe(model, optimizer, logdir=tmp_path) as watcher:
            return events_of(gpu, step)

    assert_within(median(events(True)).beyond(median(events(False))), 2)


@pytest.mark.parametrize("jit_compile", [False, True])
def test_fit_with_activations(gpu, jit_compile):
    def events(*callbacks):
        (model, optimizer), steps = small_model(), []
        model.compile(optimizer, "mse", jit_compile=jit_compile)
        take = keras.callbacks.LambdaCallback(
            on_train_batch_end=lambda batch, logs: steps.append(gpu.take())
        )
        x = np.ones((8 * STEPS, 8), np.float32)
        model.fit(x, x[:, :1], batch_size=8, callbacks=[*callbacks, take], verbose=0)
        return steps

    callback = probe.Callback(activations=True)
    added = median(events(callback)).beyond(median(events()))
    taps = sum(name.startswith("act/") for name in callback.history().names)
    assert taps >= 2
    assert_within(added, 2 + taps * (4 if jit_compile else 2))


def test_keeping_the_steps_for_a_replay_waits_for_nothing(gpu):
    def events(is_kept):
        w = tf.Variable(tf.ones(SIZE))

        @tf.function
        def step():
            with tf.GradientTape() as tape:
                loss = w * w
            watcher.record([gradient := tape.gradient(loss, w)])
            w.assign_sub(gradient / 8)

        with probe.Probe() as watcher:
            return events_of(gpu, watcher.watch(step) if is_kept else step)

    added = median(events(True)).beyond(median(events(False)))
    assert added.host_copies <= 0 and added.waits <= 0, added


def test_the_xla_handler_joins_the_steps_cuda_graph(gpu):
    x = tf.Variable(tf.ones(SIZE))

    @tf.function(jit_compile=True)
    def step():
        with tf.GradientTape() as tape:
            # XLA makes no graph of fewer than five commands.
            y = watcher.tap(watcher.tap(x * x, "square") * x, "cube")
        watcher.record([tape.gradient(y, x)])
        x.assign(2 * x)

    with probe.Probe() as watcher:
        events = events_of(gpu, step)[-1]
    scans = [event for event in events if event.detail.startswith("probe_")]
    assert len(scans) == 5 and all(scan.in_graph for scan in scans)
    assert [event.kind for event in events].count("graph launch") == 1
    assert watcher.history()["act/square"].max_abs.tolist() == [4**i for i in range(STEPS)]


def test_the_plain_route_does_not_move_the_ring(gpu, determinism, monkeypatch):
    monkeypatch.setenv("PROBE_ROUTE", "plain")
    added = traffic(gpu, "graph", record=True, tap=True).beyond(traffic(gpu, "graph"))
    # Some of TensorFlow's integer ops take a tensor's own values to the host.
    assert added.host_bytes < 100 * SIZE * 4, added
