"""Formats with a scale of their own, on the CPU."""

import ml_dtypes
import numpy as np
import pytest

import probe
from probe._core import formats
from probe._core.native import load_module
from probe._core.stats import stats_from_records
from probe._scan.host import scan_on_host
from tests import scaled_reference as reference

PATHS = load_module("_core").instruction_sets()


def scanner(path, threads=1):
    def scan(arrays, target, scale):
        limits, labels = formats.limits(target, scale), [""] * len(arrays)
        found = scan_on_host(arrays, labels, limits, instruction_set=path, threads=threads)
        return stats_from_records(*found, target, scale)

    return scan


def public(arrays, target, scale):
    return probe.scan(arrays, target=target, scale=scale)


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("check", reference.CHECKS)
def test_kernel(check, path):
    check(scanner(path))


def test_threads_share_rows_without_cutting_a_block():
    x = np.random.default_rng(0).standard_t(3, (523, 1111)).astype(np.float32)
    reference.compare(scanner(PATHS[0], 3), [x, x.ravel()], reference.CASES[2:4])


def test_blocks_follow_the_last_axis_whatever_the_strides():
    x = np.random.default_rng(1).standard_t(2, (40, 70)).astype(np.float32)
    unaligned = np.ndarray(x.shape, x.dtype, b"\0" + x.tobytes(), 1)
    reference.compare(public, [x.T, x[::-1, ::-1], x[::3, 1::2], x.astype(">f4"), unaligned])


def test_worked_examples():
    x = np.array([7, 6, 0.25, 0.26, -2.5, 0], np.float32)  # to 6, 6, 0, 0.5, -2, 0
    stats = probe.scan(x, target="mxfp4")
    assert (stats.overflow, stats.underflow, stats.subnormal) == (1, 1, 1)
    assert stats.error == pytest.approx(np.linalg.norm([1, 0.25, 0.24, 0.5]) / np.linalg.norm(x))
    assert "error" in repr(stats) and "clips" in repr(stats)

    stats = probe.scan(np.array([14, 14 * 2.0**-10 / 448]), target="float8_e4m3fn", scale="max")
    assert (stats.scale, stats.overflow, stats.underflow) == (32, 0, 1)
    assert np.isnan(probe.scan(x).error)


@pytest.mark.parametrize("target, scale", reference.CASES[3:])
def test_a_tensors_largest_value_is_not_clipped(target, scale):
    constants = [np.full(40, value, np.float32) for value in np.linspace(0.1, 99, 200)]
    for stats in probe.scan(constants, target=target, scale=scale):
        assert stats.overflow == 0 and stats.error < 3e-7


def test_bad_options_are_named():
    x = np.ones(3, ml_dtypes.bfloat16)
    for scale in ("max", 2.0):
        with pytest.raises(ValueError, match="nvfp4 scales each block"):
            probe.scan(x, target="nvfp4", scale=scale)
    with pytest.raises(TypeError, match="a number or 'max'"):
        probe.scan(x, scale="largest")
    with pytest.raises(TypeError, match="has a mask"):
        probe.scan(np.ma.masked_less(np.arange(3.0), 1), target="mxfp4")
