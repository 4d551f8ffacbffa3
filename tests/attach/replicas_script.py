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


def check_norm(callback, logged, expected):
    stored = callback.history().to_pandas()["grad_norm"].iloc[-1]
    np.testing.assert_allclose([logged, stored], expected, rtol=2e-3)
    assert not any(name.startswith("sum") for name in callback.history())


def norm_of_fit(k, new_optimizer):
    """With a rate of 1, the weights move by the summed gradient."""
    with strategy.scope():
        model = small_model(k, "float32")
        model.compile(new_optimizer(), "mse")
    before, callback = model.get_weights(), probe.Callback(logs=True)
    batches = tf.data.Dataset.from_tensor_slices(data(8)).batch(8)
    (logged,) = model.fit(batches, callbacks=[callback], verbose=0).history["grad_norm"]
    changes = [np.linalg.norm(a - b) for a, b in zip(model.get_weights(), before, strict=True)]
    check_norm(callback, logged, np.linalg.norm(changes))


def norm_of_loop(order):
    """At step s, the replicas' gradients are s * (3, 1) and s * (0, 3)."""
    with strategy.scope():
        w, optimizer = tf.Variable(tf.ones(2), name="w"), tf_keras.optimizers.SGD()
    watcher = probe.Probe(None, optimizer)

    def on_replica(step):
        context = tf.distribute.get_replica_context()
        factors = tf.constant([[3.0, 1], [0, 3]])[context.replica_id_in_sync_group] * step
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(w * factors)
        gradients = [tape.gradient(loss, w)]
        for action in order.split():
            if action == "record":
                watcher.record(gradients)
            elif action == "apply":
                optimizer.apply_gradients(zip(gradients, [w], strict=True))
            else:
                gradients = context.all_reduce("sum", gradients)

    step = tf.function(lambda i: strategy.run(on_replica, args=(i,)))
    for i in (1.0, 2.0):
        step(tf.constant(i))
    watcher.history()
    check_norm(watcher, watcher.logs()["grad_norm"], 10)
    watcher.close()


def caught_loop(compile_step):
    with strategy.scope():
        w = tf.Variable(tf.ones(3), name="w")

    def on_replica(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.sqrt(w * x))
        watcher.record([tape.gradient(loss, w)], loss=loss, variables=[w])

    with probe.Probe() as watcher:
        step = watcher.watch(compile_step(lambda x: strategy.run(on_replica, args=(x,))))
        for x in (1.0, -1.0):
            step(tf.constant(x))
    (found,) = watcher.history().findings()
    assert (found.step, "op Sqrt" in found.where) == (1, True), found


for order in ("record apply", "apply record", "record reduce", "reduce record"):
    norm_of_loop(order)
scaled = tf_keras.mixed_precision.LossScaleOptimizer
norm_of_fit(tf_keras, lambda: scaled(tf_keras.optimizers.legacy.SGD(1.0)))
if "TF_CONFIG" not in os.environ:
    norm_of_fit(keras, lambda: keras.optimizers.SGD(1.0))
    norm_of_fit(keras, lambda: keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(1.0)))
tape_loop("graph", tf.function)
tape_loop("graph", tf.function)
tape_loop("eager", lambda step: step)
fit(tf_keras)
if "TF_CONFIG" not in os.environ:
    fit(keras)
    caught_loop(tf.function)
    caught_loop(lambda step: step)
