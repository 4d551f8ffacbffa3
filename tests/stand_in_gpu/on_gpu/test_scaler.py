"""What probe's loss scaler gives the driver, beside Keras's."""

import os

import keras
import numpy as np
import pytest
import tensorflow as tf

import probe
from probe._scaler.stall import STALL_STEPS
from probe._tf import routes
from tests.stand_in_gpu.controls import Traffic
from tests.stand_in_gpu.on_gpu.modes import WRAPS

SIZE = 64
MANY = int(os.environ.get("PROBE_TEST_VARIABLES", 12))  # ResNet-50's 214 take a minute


def make_step(scaler, mode, count, is_watched=False):
    variables = [tf.Variable(np.zeros(SIZE + 4 * (i % 8), np.float32)) for i in range(count)]
    optimizer = scaler(keras.optimizers.SGD(1.0))
    optimizer.build(variables)
    watcher = probe.Probe(None, optimizer) if is_watched else None

    @WRAPS[mode]
    def step(grads):
        optimizer.scale_loss(grads[0][0])
        if watcher:
            watcher.record(grads)
        optimizer.apply(grads, variables)

    return step, variables


def last_step(gpu, *arguments):
    """Its events, and how many bytes it scanned."""
    step, variables = make_step(*arguments)
    grads = [tf.identity(np.ones(v.shape, np.float32)) for v in variables]
    for _ in range(4):
        tf.test.experimental.sync_devices()
        before = gpu.bytes_scanned()
        gpu.take()
        step(grads)
        events = gpu.take()
    tf.test.experimental.sync_devices()
    return events, gpu.bytes_scanned() - before


def copies_to_host(events):
    return sum(event.kind == "copy" and event.detail.endswith("to host") for event in events)


@pytest.mark.parametrize("mode", WRAPS)
def test_one_scan_and_no_more_copies_than_keras_makes(gpu, mode):
    keras_s, _ = last_step(gpu, keras.optimizers.LossScaleOptimizer, mode, 2)
    for is_watched in (False, True):
        events, scanned = last_step(gpu, probe.LossScaleOptimizer, mode, 2, is_watched)
        assert scanned == 4 * (2 * SIZE + 4)
        assert copies_to_host(events) <= copies_to_host(keras_s)
        assert Traffic.of(events).waits <= Traffic.of(keras_s).waits


@pytest.mark.parametrize("mode", ["graph", "xla"])
def test_fewer_launches_than_keras_makes_though_recording(gpu, mode):
    keras_s, _ = last_step(gpu, keras.optimizers.LossScaleOptimizer, mode, MANY)
    events, _ = last_step(gpu, probe.LossScaleOptimizer, mode, MANY, True)
    print(f"{mode}: Keras's {Traffic.of(keras_s)}, probe's {Traffic.of(events)}")
    assert Traffic.of(events).launches < Traffic.of(keras_s).launches


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_the_peak_over_many_blocks_and_two_launches(dtype):
    arrays = [np.full(size, 0.5, dtype) for size in (200_000, 0, *[3] * 300)]
    for place, value, peak in [(0, -3, 3), (-1, 7, 7), (0, np.nan, np.inf), (-1, -np.inf, np.inf)]:
        arrays[place][-1] = value
        found = routes.peaks(list(map(tf.constant, arrays)), "/GPU:0")
        assert "GPU" in found.device and found.numpy().max() == peak
        arrays[place][-1] = 0.5


@pytest.mark.parametrize("mode", ["graph", "xla"])
def test_a_stall_is_skipped_and_told(mode):
    step, variables = make_step(probe.LossScaleOptimizer, mode, 1)
    step([tf.identity(np.full(SIZE, 16, np.float32))])
    with pytest.warns(RuntimeWarning, match="nothing is being learnt"):
        for _ in range(STALL_STEPS + 1):
            step([tf.identity(np.full(SIZE, np.nan, np.float32))])
            tf.test.experimental.sync_devices()
    assert (variables[0].numpy() == -1).all()
