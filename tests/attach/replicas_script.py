"""Trains on two replicas, of one process or of a cluster, and saves the runs under argv[1]."""

import os
import sys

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
from tests.training import data, small_model, weight_bytes

LOGDIR = sys.argv[1]


def tape_loop(name, compile_step):
    """Replica r's gradient at step s is (r + 1) * (s + 1), but replica 1 overflows at step 2."""
    with strategy.scope():
        w = tf.Variable(tf.ones(3), name="w")
    watcher = probe.Probe(logdir=f"{LOGDIR}/{name}")

    def on_replica(step):
        replica = tf.distribute.get_replica_context().replica_id_in_sync_group
        factor = tf.cast((replica + 1) * (step + 1), tf.float32)
        factor = tf.where((replica == 1) & (step == 2), np.inf, factor)
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(watcher.tap(w * 1, "h") * factor)
        watcher.record([tape.gradient(loss, w)], loss=loss, variables=[w])

    step = compile_step(lambda i: strategy.run(on_replica, args=(i,)))
    for i in range(4):
        step(tf.constant(i))
    if hasattr(step, "get_concrete_function"):
        graph = step.get_concrete_function(tf.constant(0)).graph.as_graph_def()
        assert not any("Collective" in node.op or "Nccl" in node.op for node in graph.node)
    watcher.close()


def fit(k):
    weights = []
    for callbacks in ([], [probe.Callback(logdir=f"{LOGDIR}/{k.__name__}", activations=True)]):
        with strategy.scope():
            model = small_model(k)
            inner = k.optimizers.SGD(0.01)
            model.compile(k.mixed_precision.LossScaleOptimizer(inner, initial_scale=8.0), "mse")
        batches = tf.data.Dataset.from_tensor_slices(data()).batch(8)
        model.fit(batches, callbacks=callbacks, verbose=0)
        weights.append(weight_bytes(model))
    assert weights[0] == weights[1]


tape_loop("graph", tf.function)
tape_loop("graph", tf.function)
tape_loop("eager", lambda step: step)
fit(tf_keras)
if "TF_CONFIG" not in os.environ:
    fit(keras)
