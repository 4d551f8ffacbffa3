"""A layer's path and place, and the blocks that repeat."""

import pytest

from probe._report.model.folding import fold, pattern
from probe._report.model.layers import Layers
from probe._run import data_of
from tests.synthetic import write_run


def layers_of(tmp_path, *names):
    return Layers(data_of(write_run(tmp_path, dict.fromkeys(names, lambda step: [1]), steps=1)))


def test_layers_that_were_not_tapped_keep_their_place(tmp_path):
    taps = ["act/lstm", "act/lstm:1", "act/drop", "act/head"]
    variables = ["m/embed/table", "m/lstm/cell/kernel", "m/norm/gamma", "m/head/kernel"]
    state = ["weight/m/norm/moving_mean", "optimizer/m/head/kernel/momentum", "optimizer/adam/rate"]
    layers = layers_of(tmp_path, *taps, *(f"grad/{path}" for path in variables), *state)
    assert layers.order == ["m/embed", "m/lstm/cell", "m/lstm", "m/norm", "drop", "m/head"]
    assert [layers.of.get(name) for name in state] == ["m/norm", "m/head", None]
    assert layers.at("m/drop") == ["drop"]


def test_a_real_model_has_the_paths_that_explain_gives():
    import keras
    import numpy as np

    import probe

    x = keras.Input((4,))
    block = keras.Sequential(
        [keras.layers.Dense(4, name="up"), keras.layers.ReLU(name="relu")], name="block"
    )
    model = keras.Model(x, keras.layers.Dense(1, name="head")(block(x)), name="net")
    model.compile("sgd", "mse", run_eagerly=True)
    callback = probe.Callback(activations=True)
    model.fit(np.ones((2, 4)), np.ones((2, 1)), callbacks=[callback], verbose=0)
    layers = Layers(data_of(callback.history()))
    assert layers.order == ["net/block/up", "net/block/relu", "net/block", "net/head"]
    assert layers.of["act/head"] == layers.of["grad/head/kernel"] == "net/head"


@pytest.mark.parametrize(
    ("paths", "folded"),
    [
        ("in attn dense dense_1 attn_1 dense_2 dense_3 out", "in attn* dense* dense* out"),
        ("m/b0/d_0 m/b0/d_1 m/b1/d_0 m/b1/d_1 m/b2/d_0 m/b2/d_1", "m/b*/d_0 m/b*/d_1"),
        ("conv1d conv2d conv2d_1 pool h/0/q h/1/q", "conv1d conv2d* pool h/*/q"),
        ("", ""),
    ],
)
def test_repeated_blocks_fold(paths, folded):
    paths = paths.split()
    assert [pattern([paths[at] for at in group]) for group in fold(paths)] == folded.split()
