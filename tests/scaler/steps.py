"""Steps that serve both versions of Keras."""

import keras
import tensorflow as tf
import tf_keras

KINDS = {
    "keras": (keras, keras.optimizers),
    "tf_keras": (tf_keras, tf_keras.optimizers),
    "legacy": (tf_keras, tf_keras.optimizers.legacy),
}


def scale_of(optimizer):
    is_keras_2 = hasattr(optimizer, "get_scaled_loss")
    return float(optimizer.loss_scale if is_keras_2 else optimizer.dynamic_scale.numpy())


def scale_loss(optimizer, loss):
    is_keras_2 = hasattr(optimizer, "get_scaled_loss")
    return optimizer.get_scaled_loss(loss) if is_keras_2 else optimizer.scale_loss(loss)


def descend(optimizer, variables, loss_of, watcher=None, change=lambda grads: grads):
    is_keras_2 = hasattr(optimizer, "get_scaled_loss")
    with tf.GradientTape() as tape:
        loss = loss_of()
        scaled = scale_loss(optimizer, loss)
    grads = tape.gradient(scaled, variables)
    if watcher:
        watcher.record(grads, loss=loss, variables=variables)
    if is_keras_2:
        grads = optimizer.get_unscaled_gradients(grads)
    optimizer.apply_gradients(zip(change(grads), variables, strict=True))
    return loss
