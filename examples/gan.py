"""A script that knows nothing of probe. Each of its two optimizers gets a run from:

probe run --logdir runs/gan examples/gan.py
"""

import keras
import tensorflow as tf

keras.mixed_precision.set_global_policy("mixed_float16")


def network(name: str, outputs: int) -> tuple[keras.Model, keras.Optimizer]:
    layers = [keras.Input((2,)), keras.layers.Dense(16, "tanh"), keras.layers.Dense(outputs)]
    model = keras.Sequential(layers, name=name)
    optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam(name=f"{name}_adam"))
    optimizer.build(model.trainable_variables)
    return model, optimizer


generator, generator_optimizer = network("generator", 2)
critic, critic_optimizer = network("critic", 1)


def surprise(logits: tf.Tensor) -> tf.Tensor:
    return tf.reduce_mean(tf.nn.softplus(-tf.cast(logits, tf.float32)))


@tf.function
def step() -> None:
    real, noise = tf.random.normal((64, 2), 1.0), tf.random.normal((64, 2))
    with tf.GradientTape(persistent=True) as tape:
        verdict = critic(generator(noise))
        critic_loss = critic_optimizer.scale_loss(surprise(critic(real)) + surprise(-verdict))
        generator_loss = generator_optimizer.scale_loss(surprise(verdict))
    for model, optimizer, loss in (
        (critic, critic_optimizer, critic_loss),
        (generator, generator_optimizer, generator_loss),
    ):
        optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)


for _ in range(50):
    step()
