"""All three routes against the reference, and the choice between them."""

import re

import numpy as np
import pytest
import tensorflow as tf

import probe
from probe._core.formats import DTYPES, limits
from probe._core.stats import stats_from_records
from probe._core.warn import WarnOnce
from probe._recording.ring import NO_RUN
from probe._recording.sites import Site
from probe._tf import routes
from probe._tf.routes import op, plain
from probe._tf.routes.native_ring import NativeRing
from probe._tf.routes.plain_ring import PlainRing
from tests import reference
from tests.training import MODES, compiled

CPU = "/CPU:0"
WAYS = [(r, m) for r in routes.TITLES for m in MODES if (r, m) != ("op", "jit")]
pytestmark = pytest.mark.filterwarnings("error:probe")


def ring_of(route, target="float16", scale=1.0):
    ring = PlainRing(CPU, 64) if route == "plain" else NativeRing(CPU, 64, lambda device: route)
    ring.open(limits(target, scale), 1)
    return ring


def check(route, mode, arrays, target="float16", scale=1.0, **options):
    ring, site = ring_of(route, target, scale), Site(0, len(arrays), NO_RUN, False)

    def scan(*tensors):
        ring.writer()(site, tensors, [])

    compiled(scan, mode, **options)(*map(tf.constant, arrays))
    records = ring.take().rows
    codes = [DTYPES.index(array.dtype) for array in arrays]
    for stats, x in zip(stats_from_records(records, codes, target, scale), arrays, strict=True):
        reference.assert_matches(stats, x, target, scale)


@pytest.mark.parametrize(("route", "mode"), WAYS)
@pytest.mark.parametrize("target", reference.TARGETS)
def test_every_pattern_and_edge(route, mode, target):
    patterns = [reference.all_patterns(dtype) for dtype in reference.SOURCES[:2]]
    edges = [reference.rounding_edges(dtype, target) for dtype in reference.SOURCES[2:]]
    check(route, mode, patterns + edges, target)


@pytest.mark.parametrize(("route", "mode"), WAYS)
def test_any_size_kind_and_scale(route, mode):
    rng = np.random.default_rng(len(route + mode))
    arrays = [
        reference.sample(rng, kind, rng.integers(1, 9000), reference.SOURCES[i % 4])
        for i, kind in enumerate(reference.KINDS)
    ]
    arrays += [np.zeros((0, 3), np.float16), np.array(3e-8, np.float32)]
    check(route, mode, arrays, "float8_e5m2", 37.5)
    unknown = [tf.TensorSpec(None, array.dtype) for array in arrays]
    check(route, mode, arrays, input_signature=unknown)


@pytest.mark.parametrize("route", routes.TITLES)
def test_unaligned_slices(route, monkeypatch):
    monkeypatch.setenv("PROBE_ROUTE", route)
    x = reference.sample(np.random.default_rng(0), "normal", 303, np.float16).reshape(3, 101)
    with probe.Probe() as watcher:
        tf.function(lambda t: watcher.record(tf.unstack(t)))(x)
    reference.assert_matches(watcher.history()["grad/1"], x[1], step=0)


@pytest.mark.parametrize("mode", MODES)
def test_plain_ops_take_a_large_tensor_in_slices(mode, monkeypatch):
    monkeypatch.setattr(plain, "_SLICE", 100)
    check("plain", mode, [reference.sample(np.random.default_rng(0), "random-bits", 1050, "f4")])


@pytest.mark.parametrize("route", ["xla", "plain"])
def test_a_shape_that_depends_on_data_under_jit(route, monkeypatch):
    monkeypatch.setenv("PROBE_ROUTE", route)
    x = np.array([[1, 2e-9], [0, np.inf], [-3, np.nan], [5, 1e-40]], np.float32)
    with probe.Probe() as watcher:
        step = compiled(lambda t, keep: watcher.record([tf.boolean_mask(t, keep), t]), "jit")
        masks = np.array([[1, 0, 1, 1], [0, 1, 0, 0], [0, 0, 0, 0]], bool)
        for mask in masks:
            step(x, mask)
    for step, mask in enumerate(masks):
        reference.assert_matches(watcher.history()["grad/0"], x[mask], step=step)


@pytest.mark.parametrize("mode", ["graph", "jit"])
def test_more_than_2_to_the_31_values(mode):
    with probe.Probe() as watcher:
        fill = lambda v: tf.broadcast_to(v, tf.constant([2**16 + 1, 2**15], tf.int64))  # noqa: E731
        compiled(lambda v: watcher.record([fill(v)]), mode)(tf.constant(2.0**-20, tf.float16))
    history = watcher.history()["grad/0"]
    assert history.size[0] == history.subnormal[0] == history.histogram[0, 44] == 2**31 + 2**15


def test_the_native_routes_are_chosen():
    assert routes.choose("/CPU:0", jit=False) == ("op", [])
    assert routes.choose("/CPU:0", jit=True) == ("xla", [])


def test_a_route_that_fails_its_self_test_is_passed_over_with_one_warning(monkeypatch):
    monkeypatch.setattr(routes, "_faults", {})
    monkeypatch.setattr(routes, "_warn", WarnOnce())
    record = op.record
    monkeypatch.setattr(
        op, "record", lambda site, turn, xs: record(site, turn, [2 * x for x in xs])
    )
    with probe.Probe() as watcher, pytest.warns(match="wrong counts.*pip install") as caught:
        for _ in range(3):
            watcher.record([tf.ones(5)])
    assert len(caught) == 1
    assert watcher.history()["grad/0"].size.tolist() == [5, 5, 5]


def test_an_unknown_batch_size_costs_no_copy_under_xla():
    ring = ring_of("xla")

    @tf.function(jit_compile=True, input_signature=[tf.TensorSpec([None, 64])])
    def scan(x):
        ring.writer()(Site(0, 1, NO_RUN, False), [x], [])

    program = scan.experimental_get_compiler_ir(tf.ones((512, 64)))(stage="optimized_hlo")
    makes_floats = re.findall(r"= f32\[\d\S+ ([\w-]+)\(", program)
    assert set(makes_floats) <= {"parameter", "bitcast"}
    assert "probe_record" in program
