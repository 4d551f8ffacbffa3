"""A DeepONet whose float16 mean counts argv[1] x 100 values, trained by DeepXDE's own loop."""

import os
import sys

os.environ.update(DDE_BACKEND="tensorflow", TF_USE_LEGACY_KERAS="1")

import deepxde as dde
import numpy as np

batch, points = int(sys.argv[1]), 100
grid = np.linspace(0, 1, points)[:, None]
modes = np.cos(np.pi * np.arange(4)[:, None] * grid.T)
u = np.random.default_rng(0).normal(size=(batch, 4)) @ modes
x, y = (u.astype("float16"), grid.astype("float16")), (u.cumsum(1) / points).astype("float16")

dde.config.set_random_seed(0)
dde.config.set_default_float("mixed")
net = dde.nn.DeepONetCartesianProd([points, 40, 40], [1, 40, 40], "relu", "Glorot normal")
model = dde.Model(dde.data.TripleCartesianProd(x, y, x, y), net)
model.compile("adam", lr=1e-3, verbose=0)
model.train(iterations=30, batch_size=batch, verbose=0)
