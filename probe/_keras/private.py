"""The private names of Keras that probe uses on any backend, by what would be lost without them."""

from probe._core.private import Feature

LAYERS = Feature(
    "tell a model's layers from others, nor which dtype it computes in",
    {"keras.layers.Layer": "_flatten_layers", "tf_keras.layers.Layer": "_flatten_layers"},
)
KNOWN_VARIABLES = Feature(
    "find the variables that an optimizer was built for",
    {"keras.optimizers.Optimizer()": "_trainable_variables"},
)
