"""Time `probe.explain` and note its peak memory.

python -m bench.explain_time transformer|resnet50 [--fault] [--policy P] [--batch N]
"""

from __future__ import annotations

import argparse
import resource
import time
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers

import probe


def transformer(batch: int, rng: np.random.Generator) -> tuple[Any, np.ndarray, np.ndarray]:
    width, length, vocabulary = 128, 64, 1000
    tokens = keras.Input((length,), dtype="int32")
    h = layers.Embedding(vocabulary, width)(tokens)
    for _ in range(4):
        attention = layers.MultiHeadAttention(4, width // 4, dropout=0.1)
        h = layers.LayerNormalization()(h + attention(h, h, use_causal_mask=True))
        h = layers.LayerNormalization()(h + layers.Dense(width)(layers.Dense(512, "gelu")(h)))
    x, y = rng.integers(vocabulary, size=(2, batch, length), dtype="int32")
    return keras.Model(tokens, layers.Dense(vocabulary)(h)), x, y


def resnet50(batch: int, rng: np.random.Generator) -> tuple[Any, np.ndarray, np.ndarray]:
    model = keras.applications.ResNet50(weights=None, classifier_activation=None)
    x = rng.normal(size=(batch, 224, 224, 3)).astype("float32")
    return model, x, rng.integers(1000, size=batch)


def peak_gigabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=["transformer", "resnet50"])
    parser.add_argument("--fault", action="store_true", help="a tiny loss and no loss scaling")
    parser.add_argument("--policy", default="mixed_float16")
    parser.add_argument("--batch", type=int, default=8)
    options = parser.parse_args()

    keras.utils.set_random_seed(0)
    keras.config.set_dtype_policy(options.policy)
    build = transformer if options.model == "transformer" else resnet50
    model, x, y = build(options.batch, np.random.default_rng(0))
    optimizer = keras.optimizers.Adam()
    if options.policy == "mixed_float16" and not options.fault:
        optimizer = keras.optimizers.LossScaleOptimizer(optimizer)
    optimizer.build(model.trainable_variables)
    cross_entropy = keras.losses.SparseCategoricalCrossentropy(from_logits=True)

    def step(x: Any, y: Any) -> Any:
        with tf.GradientTape() as tape:
            loss = cross_entropy(y, model(x, training=True)) * (1e-6 if options.fault else 1)
            scaled = optimizer.scale_loss(loss)
        optimizer.apply(tape.gradient(scaled, model.trainable_variables), model.trainable_variables)
        return loss

    before, started = peak_gigabytes(), time.perf_counter()
    findings = probe.explain(step, x, y)
    seconds = time.perf_counter() - started
    print(findings)
    print(
        f"{options.model}, {model.count_params():,} weights, batch {options.batch}: "
        f"{seconds:.1f} s, peak memory {peak_gigabytes():.1f} GB ({before:.1f} GB before the call)"
    )


if __name__ == "__main__":
    main()
