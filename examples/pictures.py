"""Train a small float16 classifier, and draw its gradients. This makes the README's picture.

python examples/pictures.py [docs/images/gradients.png]
"""

import sys

import keras
import numpy as np
from matplotlib.figure import Figure

import probe

keras.utils.set_random_seed(0)
keras.mixed_precision.set_global_policy("mixed_float16")

rng = np.random.default_rng(0)
y = rng.integers(10, size=4096)
x = (0.5 * rng.normal(size=(10, 32))[y] + rng.normal(size=(len(y), 32))).astype("float32")

hidden = [keras.layers.Dense(64, activation="gelu") for _ in range(4)]
model = keras.Sequential([keras.Input((32,)), *hidden, keras.layers.Dense(10)])
# The scale grows sooner than by default, so that a short run shows it finding its level.
optimizer = keras.optimizers.LossScaleOptimizer(
    keras.optimizers.Adam(2e-3), initial_scale=2.0**8, dynamic_growth_steps=50
)
model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True))
callback = probe.Callback(activations=True)
model.fit(x, y, batch_size=256, epochs=60, callbacks=[callback], verbose=0)
run = callback.history()

figure = Figure(figsize=(12, 3.9), layout="constrained")
left, right = figure.subfigures(1, 2, width_ratios=[4, 5])
run.plot_histogram(scaled=False, ax=left.subplots())
run.plot_timeline(ax=right.subplots())
figure.savefig(sys.argv[1] if len(sys.argv) > 1 else "gradients.png", dpi=120)
print(run.findings())
