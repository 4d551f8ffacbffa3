"""probe's scaler on Keras's PyTorch backend, with no TensorFlow."""

import sys

sys.modules["tensorflow"] = None

import keras  # noqa: E402
import numpy as np  # noqa: E402

import probe  # noqa: E402

x = np.float32(np.random.default_rng(0).normal(size=(32, 4)))
y = x.sum(1, keepdims=True) / 4
keras.utils.set_random_seed(0)
keras.mixed_precision.set_global_policy("mixed_float16")
model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(8, "relu"), keras.layers.Dense(1)])
optimizer = probe.LossScaleOptimizer(keras.optimizers.Adam(0.01, epsilon=1e-20))
model.compile(optimizer, "mse", loss_weights=1e-10)


def error():
    return np.mean((model.predict(x, verbose=0) - y) ** 2)


before = error()
model.fit(x, y, batch_size=8, epochs=5, verbose=0)
assert error() < before / 2
model.fit(x[:8] * np.nan, y[:8], verbose=0)  # which is skipped
assert error() < before / 2
np.save(f"{sys.argv[1]}/iterations.npy", optimizer.iterations.numpy())
model.save(f"{sys.argv[1]}/model.keras")
loaded = keras.saving.load_model(f"{sys.argv[1]}/model.keras").optimizer
for saved, restored in zip(optimizer.variables, loaded.variables, strict=True):
    np.testing.assert_array_equal(saved.numpy(), restored.numpy())
