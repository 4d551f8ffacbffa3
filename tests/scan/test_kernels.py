"""Every CPU path against the reference."""

import ml_dtypes
import numpy as np
import pytest

from probe._core.formats import limits
from probe._core.native import load_module
from probe._core.stats import stats_from_records
from probe._scan.host import scan_on_host
from tests import reference

SCALES = [1.0, 2.0**15, 2.0**-20, 3.0, 0.1, 1 + 2.0**-52, 1 - 2.0**-53, 1e-300, 1e300]
pytestmark = pytest.mark.parametrize("path", load_module("_core").instruction_sets())


def check(path, arrays, target="float16", scale=1.0, threads=1):
    found = scan_on_host(
        arrays, [""] * len(arrays), limits(target, scale), instruction_set=path, threads=threads
    )
    for stats, array in zip(stats_from_records(*found, target, scale), arrays, strict=True):
        reference.assert_matches(stats, array, target, scale)


@pytest.mark.parametrize("target", reference.TARGETS)
def test_every_16_bit_pattern(path, target):
    for dtype in reference.SOURCES[:2]:
        patterns = reference.all_patterns(dtype)
        shuffled = np.random.default_rng(0).permutation(patterns)
        for scale in (1.0, 2.0**10, 0.1):
            check(path, [patterns, shuffled], target, scale)


def test_each_16_bit_pattern_alone(path):
    """Sums over many values could hide two errors that cancel."""
    for dtype in reference.SOURCES[:2]:
        patterns = reference.all_patterns(dtype)
        records, _ = scan_on_host(
            list(patterns[:, None]), [""] * 65536, limits("float16"), instruction_set=path
        )
        with np.errstate(all="ignore"):
            values = np.abs(patterns.astype(np.float64))
            cast = values.astype(np.float16)
        live = np.isfinite(values) & (values > 0)
        bins = np.clip(np.frexp(values[live])[1] - 1, -64, 63) + 64
        assert np.array_equal(records[live, :128], np.eye(128, dtype=int)[bins])
        assert not records[~live, :128].any()
        outcomes = [np.isinf(cast), cast == 0, (cast > 0) & (cast < 2.0**-14)]
        counts = [values == 0, np.isnan(values), np.isinf(values), *(o & live for o in outcomes)]
        assert np.array_equal(records[:, 129:135].T, counts)


@pytest.mark.parametrize("target", reference.TARGETS)
def test_rounding_edges(path, target):
    for scale in SCALES:
        edges = [reference.rounding_edges(dtype, target, scale) for dtype in reference.SOURCES]
        near_each = [part for array in edges for part in array[:49].reshape(7, 7)]
        check(path, edges + near_each, target, scale)


@pytest.mark.parametrize("seed", range(6))
def test_any_size_alignment_and_scale(path, seed):
    rng = np.random.default_rng(seed)
    sizes = [0, 1, 31, 32, 63, 64, 65, 1023, 1025, 4095, 4096, 4097, 7679, 7680, 7681, 12345]
    for target in reference.TARGETS:
        arrays = [
            reference.misaligned(
                reference.sample(rng, kind, rng.choice(sizes), dtype), rng.integers(64)
            )
            for kind in reference.KINDS
            for dtype in reference.SOURCES
        ]
        check(path, arrays, target, float(2.0 ** rng.uniform(-30, 30) if seed % 2 else 2**seed))


def test_threads_split_large_tensors_and_group_small_ones(path):
    rng = np.random.default_rng(1)
    sizes = [0, 1_000_003, 5, 0, 262_144, *rng.integers(0, 3000, 200), 700_001, 0]
    dtypes = rng.choice(reference.SOURCES, len(sizes))
    arrays = [reference.sample(rng, "heavy-tailed", *p) for p in zip(sizes, dtypes, strict=True)]
    check(path, arrays, threads=4)


def test_the_norm_at_every_magnitude(path):
    """Squares overflow and underflow long before values do."""
    rng = np.random.default_rng(2)
    for dtype in reference.SOURCES:
        info = ml_dtypes.finfo(dtype)
        exponents = np.unique(np.linspace(info.minexp - info.nmant, info.maxexp - 2, 300).round())
        check(path, [(rng.uniform(1, 2, 700) * 2.0**e).astype(dtype) for e in exponents])
        check(path, [np.full(3_000_000, 1.1, dtype)])
