"""Models whose plans a Keras config cannot hold by itself. Each gives a model and a batch."""

import functools
from types import SimpleNamespace

import tensorflow as tf

from tests.explain.plan.models import regression


@functools.cache
def classes(keras):
    layers = keras.layers
    register = keras.utils.register_keras_serializable("plan_tests")

    @register
    class RmsNorm(layers.Layer):
        def __init__(self, name=None, **_):  # it drops its dtype
            super().__init__(name=name)

        def call(self, x):
            return x * tf.math.rsqrt(tf.reduce_mean(x * x, -1, keepdims=True) + 1e-6)

    @register
    class Block(layers.Layer):
        """It makes one layer at once, and one only as it is built."""

        def __init__(self, **options):
            super().__init__(**options)
            self.norm = RmsNorm()

        def build(self, shape):
            self.dense = layers.Dense(shape[-1])
            self.dense.build(shape)

        def call(self, x):
            return tf.add(x, self.dense(self.norm(x)))

    @register
    class Subclassed(keras.Model):
        def __init__(self, **options):
            super().__init__(**options)
            self.first, self.block = layers.Dense(8), Block()
            self.head = keras.Sequential([RmsNorm(), layers.Dense(1)])

        def call(self, x):
            return self.head(self.block(self.first(x)))

    class Unregistered(layers.Layer):
        def call(self, x):
            return x * tf.math.rsqrt(tf.reduce_mean(x * x, -1, keepdims=True))

    # pickle looks a class up by its name.
    Subclassed.__qualname__ = f"Subclassed_{keras.__name__}"
    globals()[Subclassed.__qualname__] = Subclassed
    return SimpleNamespace(
        RmsNorm=RmsNorm, Block=Block, Subclassed=Subclassed, Unregistered=Unregistered
    )


def _ready(model, scale):
    batch = regression(8, scale=scale)
    model(batch[0])
    return model, batch


def sequential(keras):
    stack = [
        keras.Input((8,)),
        classes(keras).Block(),
        classes(keras).Block(),
        classes(keras).RmsNorm(),
        keras.layers.Dense(1),
    ]
    return _ready(keras.Sequential(stack), 1e5)


def functional(keras):
    """With a nested model, a shared layer, and arithmetic outside any layer."""
    inputs, block = keras.Input((8,)), classes(keras).Block()
    h = keras.layers.Dense(8)(inputs)
    head = keras.Sequential([keras.layers.LayerNormalization(), keras.layers.Dense(1)])
    return _ready(keras.Model(inputs, head(classes(keras).RmsNorm()(block(block(h)) + h))), 400)


def subclassed(keras):
    return _ready(classes(keras).Subclassed(), 400)


def stock(keras):
    """Keras's own layers alone, which need no casts."""
    stack = [
        keras.Input((8,)),
        keras.layers.Dense(8),
        keras.layers.LayerNormalization(),
        keras.layers.Dense(1),
    ]
    return _ready(keras.Sequential(stack), 1e5)


def unregistered(keras):
    """It loads only with `custom_objects`. Keras 2's Bidirectional saves a layer it never runs."""
    stack = [
        classes(keras).Unregistered(),
        keras.layers.Reshape((2, 4)),
        keras.layers.Bidirectional(keras.layers.SimpleRNN(2)),
    ]
    return _ready(keras.Sequential([keras.Input((8,)), *stack, keras.layers.Dense(1)]), 1e5)


def with_a_cast(keras):
    """As Keras 3 made it under mixed_float16, before version 3.10."""
    inputs = keras.Input((8,))
    h = keras.layers.Dense(8, dtype="mixed_float16")(keras.ops.cast(inputs, "float16"))
    return _ready(
        keras.Model(inputs, keras.layers.Dense(1)(keras.layers.LayerNormalization()(h))), 1e5
    )
