"""Plan pretrained models, and check each plan on text that it has not seen.

python -m bench.plans t5-small|flan-t5-small|distilgpt2|all-MiniLM-L6-v2 [--policy P]

Needs `transformers<5` and `tf-keras`, and downloads the weights from Hugging Face.
"""

from __future__ import annotations

import argparse
import resource
import time
from typing import Any

import numpy as np
import tensorflow as tf
import tf_keras

import probe
from bench.pretrained import MODELS, Batch, batches, load, loss_of

STEPS = 10


def fine_tune(model: Any, data: list[Batch], scale: float) -> list[float]:
    """The loss before each step. Every step has a new batch."""
    loss, optimizer = loss_of(model), tf_keras.optimizers.legacy.Adam(1e-4)

    @tf.function
    def step(batch: Batch) -> Any:
        with tf.GradientTape() as tape:
            value = loss(batch)
            scaled = value * scale
        variables = model.trainable_variables
        pairs = zip(tape.gradient(scaled, variables), variables, strict=True)
        optimizer.apply_gradients(
            (tf.convert_to_tensor(g) / scale, v) for g, v in pairs if g is not None
        )
        return value

    return [float(step(batch)) for batch in data[:STEPS]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("--policy", default="mixed_float16")
    options = parser.parse_args()

    model = load(options.model)
    seen, *unseen = batches(options.model)
    started = time.perf_counter()
    plan = probe.plan(model, seen, loss=loss_of(model), policy=options.policy)
    seconds = time.perf_counter() - started
    gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    print(f"{plan}\n\n{options.model}: planned in {seconds:.0f} s, peak memory {gigabytes:.1f} GB")

    start = model.get_weights()
    exact = fine_tune(model, unseen, 1.0)
    model.set_weights(start)
    plan.apply(model)
    planned = fine_tune(model, unseen, plan.loss_scale)
    errors = np.abs(np.divide(planned, exact) - 1)
    print("float32:", *(f"{value:.4f}" for value in exact))
    print("planned:", *(f"{value:.4f}" for value in planned))
    print(f"Loss error: {errors[0]:.3%} on an unseen batch, at most {errors.max():.3%} in all")


if __name__ == "__main__":
    main()
