"""The scaler on two replicas, of one process or of a cluster."""

import os

import numpy as np
import tensorflow as tf

if "TF_CONFIG" in os.environ:
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
else:
    (cpu,) = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])

import keras
import tf_keras

import probe
from probe._tf.private.loss_scales import loss_scale_of
from tests.scaler.steps import descend
from tests.training import data, small_model


def on_each(variable):
    variable = variable.value if isinstance(variable, keras.Variable) else variable
    return {float(part) for part in strategy.experimental_local_results(variable)}


def tape_loop(optimizers, compile_step):
    with strategy.scope():
        w, optimizer = tf.Variable(0.0), probe.LossScaleOptimizer(optimizers.SGD(1.0))
    watcher = probe.Probe(None, optimizer)

    def on_replica(gradients):
        gradient = gradients[tf.distribute.get_replica_context().replica_id_in_sync_group]
        descend(optimizer, [w], lambda: w * gradient, watcher)

    step = compile_step(lambda gradients: strategy.run(on_replica, args=(gradients,)))
    for gradients, total, scale in [
        ([1, 3], 4, 2**6),
        ([1, np.nan], 4, 2**6),
        ([np.inf, 1], 4, 2**6),
        ([1, 1023], 1028, 2**-2),
    ]:
        step(tf.constant(gradients, tf.float32))
        assert on_each(w) == {-total}, (gradients, w)
        assert on_each(loss_scale_of(optimizer).variable) == {scale}
    watcher.close()


def fit(k):
    x, y = data()
    x[12:16] = np.nan  # the second replica's half of the second batch
    with strategy.scope():
        model = small_model(k)
        model.compile(probe.LossScaleOptimizer(k.optimizers.Adam(0.01)), "mse")
    before, callback = model.get_weights(), probe.Callback()
    model.fit(tf.data.Dataset.from_tensor_slices((x, y)).batch(8), callbacks=[callback], verbose=0)
    for old, new in zip(before, model.get_weights(), strict=True):
        assert np.isfinite(new).all() and (old != new).any()
    return callback.history()


tape_loop(keras.optimizers, tf.function)
tape_loop(keras.optimizers, lambda step: step)
tape_loop(tf_keras.optimizers, tf.function)
tape_loop(tf_keras.optimizers.legacy, tf.function)
runs = [fit(tf_keras)]
if "TF_CONFIG" not in os.environ:
    for run in (*runs, fit(keras)):
        assert run.applied.tolist() == [True, False, True, True]
        assert "replica-overflow" not in [finding.kind for finding in run.findings()]
