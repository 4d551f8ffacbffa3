import threading
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf

import probe
from tests import reference
from tests.processes import python

X = reference.sample(np.random.default_rng(0), "heavy-tailed", 6000, np.float32).reshape(10, 20, 30)


def test_the_documented_float16_edges():
    below, above = np.nextafter(65520.0, 0), np.nextafter(2.0**-25, 1)
    stats = probe.scan(np.array([below, 65520, 2.0**-25, above, -0.0]))
    assert (stats.overflow, stats.underflow, stats.subnormal, stats.zeros) == (1, 1, 1, 1)
    assert stats.histogram[probe.EXPONENTS == -25] == 2


def test_lists_and_dicts_keep_their_form():
    half = X.astype(ml_dtypes.bfloat16)
    found = probe.scan({"a": X, "b": half, "none": None}, target="float8_e4m3fn", scale=3)
    reference.assert_matches(found["b"], half, "float8_e4m3fn", 3.0)
    assert found["none"] is None
    assert probe.scan([X, half]) == [probe.scan(X), probe.scan(half)]
    assert probe.scan([]) == []


@pytest.mark.parametrize(
    "view",
    [
        X.T,
        X[::-1],
        X[:, ::3, 1::2],
        X[0, 0, 0],
        X[:0],
        np.broadcast_to(X[0, 0], (7, 30)),
        X.astype(">f4"),
    ],
)
def test_any_strides(view):
    reference.assert_matches(probe.scan(view), view)


def test_contiguous_data_is_not_copied():
    x = np.ones((2000, 2000), np.float16)
    tensor = tf.ones([2000, 2000], tf.bfloat16)
    probe.scan(tensor)
    tracemalloc.start()
    probe.scan([x, x.T, x[::-1], tensor])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 10


@pytest.mark.parametrize("dtype", reference.SOURCES, ids=str)
def test_tensorflow_values_and_dlpack(dtype):
    class Exporter:
        def __dlpack__(self, **options):
            return tf.experimental.dlpack.to_dlpack(tf.constant(x))

        def __dlpack_device__(self):
            return (1, 0)

    with np.errstate(over="ignore"):
        x = X.astype(dtype)
    slices = tf.IndexedSlices(tf.constant(x), tf.zeros(10, tf.int32))
    for value in (tf.constant(x), tf.Variable(x), slices, Exporter()):
        reference.assert_matches(probe.scan(value), x)
    for part in (x[0, 0, 0], x[:0]):
        reference.assert_matches(probe.scan(tf.constant(part)), part)


def test_more_than_2_to_the_32_values():
    x = np.zeros(2**32 + 5, np.float16)  # untouched pages take no memory
    x[-3:] = 1, np.inf, 2.0**-24
    stats = probe.scan(x)
    assert (stats.size, stats.zeros, stats.infs, stats.subnormal) == (2**32 + 5, 2**32 + 2, 1, 1)


def test_other_threads_run_during_a_scan():
    x, ticks, stop = np.zeros(2**27, np.float64), [0], threading.Event()

    def tick():
        while not stop.wait(0.001):
            ticks[0] += 1

    threading.Thread(target=tick).start()
    before = ticks[0]
    probe.scan(x)
    during = ticks[0] - before
    stop.set()
    assert during > 3


@pytest.mark.parametrize(
    ("x", "options", "error", "message"),
    [
        ({"ids": np.arange(3)}, {}, TypeError, r"x\['ids'\] is int64"),
        ([X, X.astype(np.complex64)], {}, TypeError, r"x\[1\] is complex64"),
        (tf.range(3), {}, TypeError, "x is int32"),
        ("text", {}, TypeError, "x is a str"),
        (X, {"target": "fp16"}, ValueError, "unknown target 'fp16'"),
        (X, {"scale": "2"}, TypeError, "scale must be a number"),
        *[(X, {"scale": s}, ValueError, "positive and finite") for s in (0, -1, np.inf, np.nan)],
    ],
)
def test_bad_input_is_named(x, options, error, message):
    with pytest.raises(error, match=message):
        probe.scan(x, **options)


def test_printing_shows_counts_bars_and_the_caveat():
    text = str(probe.scan(np.array([1e-9] * 3 + [1.0, 1e5], np.float32)))
    assert "underflow  3  60.0%" in text
    assert "#" * 40 in text
    assert "predict a cast" in text


def test_importing_and_scanning_load_no_framework():
    code = "import sys, numpy, probe; probe.scan(numpy.ones(3)); print(*sys.modules)"
    assert not {"tensorflow", "cupy", "matplotlib"} & set(python("-c", code).stdout.split())


def test_equal_stats_have_equal_norms():
    a, b = np.float32([1, 1.1, 1.9]), np.float32([1, 1.8, 1.9])
    assert probe.scan(a) != probe.scan(b)
    assert probe.scan(a) == probe.scan(a[::-1])
