"""Small models for plans. Each builder takes the Keras package, and gives a model and a batch."""

import numpy as np
import tensorflow as tf


def regression(*shape, scale=1.0, samples=32):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(samples, *shape)).astype("float32")
    return x * np.float32(scale), x.reshape(samples, -1)[:, :1]


def tokens(samples=8, length=6, seed=0):
    rng = np.random.default_rng(seed)
    ids = rng.integers(1, 20, (samples, length), dtype="int32")
    ids[::2, -2:] = 0
    return ids, rng.integers(20, size=(samples, length), dtype="int32")


def compiled(keras, model, loss="mse"):
    model.compile(keras.optimizers.Adam(), loss)
    return model


def healthy_cnn(keras):
    layers = keras.layers
    model = keras.Sequential(
        [
            keras.Input((8, 8, 3)),
            layers.Conv2D(8, 3, kernel_regularizer="l2"),
            layers.BatchNormalization(),
            layers.ReLU(),
            layers.Dropout(0.3),
            layers.Flatten(),
            layers.Dense(1),
        ]
    )
    return compiled(keras, model), regression(8, 8, 3)


def masked_lstm(keras):
    layers = keras.layers
    ids = keras.Input((6,), dtype="int32")
    h = layers.Embedding(20, 8, mask_zero=True)(ids)
    h = layers.LSTM(8, return_sequences=True, dropout=0.2)(h)
    model = keras.Model(ids, layers.TimeDistributed(layers.Dense(20))(h))
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    return compiled(keras, model, loss), tokens()


def large_inputs(keras):
    """With no `Input`, so that a mixed Sequential casts the batch before its first layer."""
    layers = keras.layers
    model = keras.Sequential(
        [
            layers.Dense(16, name="first"),
            layers.LayerNormalization(name="norm"),
            layers.Dense(64, "tanh", name="hidden"),
            layers.Dense(1, name="head"),
        ]
    )
    model.build((None, 4))
    return compiled(keras, model), regression(4, scale=1e5)


def two_towers(keras):
    """Dict inputs, a shared layer, stored statistics, and arithmetic outside any layer."""
    layers = keras.layers
    (price, y), (size, _) = regression(4, scale=1e6), regression(4)
    inputs = {name: keras.Input((4,), name=name) for name in ("price", "size")}
    norm, shared = layers.Normalization(name="norm"), layers.Dense(16, "tanh", name="shared")
    norm.adapt(price)
    normal = norm(inputs["price"])
    h = shared(normal + inputs["size"]) * shared(inputs["size"])
    model = keras.Model(inputs, layers.Dense(1, name="head")(h))
    return compiled(keras, model), ({"price": price, "size": size}, y)


def transformer(keras, dropout=0.1, gains=(1.0, 3e5)):
    """Shaped like T5: a large residual stream, an RMS norm, a -1e9 mask and tied embeddings."""
    layers = keras.layers

    class RmsNorm(layers.Layer):
        def build(self, shape):
            self.gain = self.add_weight(name="gain", shape=shape[-1:], initializer="ones")

        def call(self, x):
            return self.gain * x * tf.math.rsqrt(tf.reduce_mean(x * x, -1, keepdims=True) + 1e-6)

    class Attention(layers.Layer):
        def __init__(self):
            super().__init__(name="attention")
            self.q, self.k, self.v = (layers.Dense(16, use_bias=False, name=n) for n in "qkv")

        def call(self, x, bias):
            scores = tf.einsum("bqd,bkd->bqk", self.q(x), self.k(x)) / 4
            return tf.nn.softmax(scores + bias) @ self.v(x)

    class Block(layers.Layer):
        def __init__(self, gain, name):
            super().__init__(name=name)
            self.gain, self.norm, self.attention = gain, RmsNorm(name="norm"), Attention()
            self.up, self.down = layers.Dense(64, "gelu", name="up"), layers.Dense(16, name="down")
            self.dropout = layers.Dropout(dropout, name="dropout")

        def call(self, x, bias, training=None):
            x += self.attention(self.norm(x), bias)
            return x + self.gain * self.dropout(self.down(self.up(self.norm(x))), training=training)

    class Stack(layers.Layer):
        def __init__(self):
            super().__init__(name="stack")
            self.blocks = [Block(gain, f"block_{i}") for i, gain in enumerate(gains)]
            self.norm = RmsNorm(name="norm")

        def call(self, x, is_padding, training=None):
            bias = tf.cast(is_padding, x.dtype)[:, None] * -1e9
            for block in self.blocks:
                x = block(x, bias, training=training)
            return self.norm(x)

    class Transformer(keras.Model):
        def __init__(self):
            super().__init__(name="transformer")
            self.table = self.add_weight(name="table", shape=(20, 16), initializer="normal")
            self.stack = Stack()

        def call(self, ids, training=None):
            table = tf.convert_to_tensor(self.table)
            h = self.stack(tf.gather(table, ids), ids == 0, training=training)
            return tf.einsum("bld,vd->blv", h, table)

    model, batch = Transformer(), tokens()
    model(batch[0])
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    return compiled(keras, model, loss), batch


def around(keras, function, scale=1.0):
    """A subclassed model with `function` as a layer between two others."""
    layers = keras.layers

    class Middle(layers.Layer):
        def call(self, x):
            return function(x)

    class Around(keras.Model):
        def __init__(self):
            super().__init__(name="around")
            self.first, self.head = layers.Dense(16, name="first"), layers.Dense(1, name="head")
            self.middle = Middle(name="middle")

        def call(self, x):
            h = self.first(x)
            return self.head(h + self.middle(h))

    model, batch = Around(), regression(4, scale=scale)
    model(batch[0])
    return compiled(keras, model), batch


def backward_overflow(keras):
    """Every value fits on the way forward. On the way back, the gradient of log is 1 / 1e-7."""
    return around(keras, lambda x: tf.math.log(tf.nn.relu(x) * 1e-2 + 2**-23))


def underflow(keras):
    return around(keras, lambda x: tf.math.xlogy(tf.abs(x), tf.exp(x - 20)) / 20)


def cancellation(keras):
    return around(keras, lambda x: (x + 3000) - 3000)


def cancellation_far_from_its_targets(keras):
    """So that ordinary rounding barely moves the loss, on any CPU."""
    model, (x, y) = cancellation(keras)
    return model, (x, 8 * y)


def float32_only(keras):
    return around(keras, lambda x: x + tf.ones(16))


def large_own_ops(keras):
    """The model's own code overflows, and none of its layers does."""

    class Energy(keras.Model):
        def __init__(self):
            super().__init__(name="energy")
            self.first, self.head = keras.layers.Dense(16, name="first"), keras.layers.Dense(1)

        def call(self, x):
            return self.head(tf.math.log(1 + tf.square(self.first(x))) / 10)

    model, batch = Energy(), regression(4, scale=300)
    model(batch[0])
    return compiled(keras, model), batch
