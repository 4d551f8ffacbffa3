"""tf.distribute: call record inside strategy.run. Here the replicas are two virtual CPUs."""

import keras
import tensorflow as tf

import probe

cpu = tf.config.list_physical_devices("CPU")[0]
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
with strategy.scope():
    model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(1, dtype="mixed_float16")])
    optimizer = keras.optimizers.SGD(0.01)
    optimizer.build(model.trainable_variables)
watcher = probe.Probe(model, optimizer, logdir="runs/replicas")


def on_replica() -> None:
    x = tf.random.normal((32, 8))
    with tf.GradientTape() as tape:
        error = tf.cast(model(x), tf.float32) - x[:, :1]
        loss = tf.nn.compute_average_loss(tf.square(error))
    grads = tape.gradient(loss, model.trainable_variables)
    watcher.record(grads, loss=loss)
    optimizer.apply(grads, model.trainable_variables)


step = tf.function(lambda: strategy.run(on_replica))
for _ in range(50):
    step()
watcher.close()
run = probe.load("runs/replicas")
print(run, run.replica(1), sep="\n\n")
