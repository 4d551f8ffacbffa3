"""Formats with a scale of their own, in every framework's steps."""

import ml_dtypes
import numpy as np
import pytest

import probe
from tests import scaled_reference as reference
from tests.guarantees.test_steps import f, in_every_mode  # noqa: F401

pytestmark = pytest.mark.filterwarnings("error:probe")

RNG = np.random.default_rng(0)
X = np.float32(RNG.standard_t(2, (37, 50)))


@in_every_mode
@pytest.mark.parametrize(("target", "scale"), [("nvfp4", None), ("float8_e4m3fn", "max")])
def test_counts_and_errors_are_exact(f, mode, target, scale):  # noqa: F811
    # TensorFlow's and XLA's threads would read the last as zeros.
    arrays = [X, X.astype(ml_dtypes.bfloat16), np.float16(X[0]), X * np.float32(2.0**-135)]
    transposed = f.tf.transpose if hasattr(f, "tf") else lambda x: x.T
    with probe.Probe(target=target, scale=scale) as watcher:
        step = f.compiled(lambda given: watcher.record([*given, transposed(given[0])]), mode)
        step(list(map(f.array, arrays)))
    run = watcher.history()
    for index, x in enumerate([*arrays, X.T]):
        reference.assert_step(run[f"grad/{index}"], 0, x, target, scale)


@pytest.mark.parametrize("shape", [[None, 50], [None, None], None], ids=str)
def test_xla_keeps_the_rows_of_a_tensor_whose_length_depends_on_data(shape):
    import tensorflow as tf

    with probe.Probe(target="mxfp4") as watcher:

        @tf.function(jit_compile=True, input_signature=[tf.TensorSpec(shape)])
        def step(x):
            kept = tf.where(x[:, 0] > 0)[:, 0]
            parts = [tf.gather(x, kept), tf.gather(x, kept, axis=1), tf.gather(x[0], kept)]
            watcher.record([x, x[0, 0], *parts])

        step(X)
    kept = np.flatnonzero(X[:, 0] > 0)
    for index, x in enumerate([X, X[0, 0], X[kept], X[:, kept], X[0, kept]]):
        reference.assert_step(watcher.history()[f"grad/{index}"], 0, x, "mxfp4")


def test_under_vmap_blocks_run_along_the_axis_that_the_function_sees():
    import jax

    with probe.Probe(target="mxfp4") as watcher:
        jax.jit(jax.vmap(lambda column: watcher.record([column]), 1))(X)
    reference.assert_step(watcher.history()["grad/0"], 0, X.T, "mxfp4")


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"scale": "max"}, "needs a target"),
        ({"target": "float16", "scale": 2}, "can only be 'max'"),
        ({"target": "mxfp4", "scale": "max"}, "scales each block"),
    ],
)
def test_bad_options_are_named(options, complaint):
    with pytest.raises(ValueError, match=complaint):
        probe.Probe(**options)
