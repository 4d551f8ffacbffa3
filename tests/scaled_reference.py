"""Rounding to the scaled formats, in NumPy and ml_dtypes, and the checks that every kernel passes.

`scan(arrays, target, scale)` gives a list of `Stats`. Needs no pytest and no framework.
"""

from types import SimpleNamespace

import ml_dtypes
import numpy as np

from tests import reference

E2M1, E4M3, E5M2 = ml_dtypes.float4_e2m1fn, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2
BLOCKS = {
    "mxfp8_e4m3": (32, E4M3),
    "mxfp8_e5m2": (32, E5M2),
    "mxfp4": (32, E2M1),
    "nvfp4": (16, E2M1),
}
CASES = [(name, 1.0) for name in BLOCKS] + [(name, "max") for name in reference.TARGETS]


def nearest(x, dtype):
    """Of magnitudes. ml_dtypes only lists the values, since it would round a float64 twice."""
    bits = ml_dtypes.finfo(dtype).bits
    with np.errstate(invalid="ignore"):
        grid = np.arange(2 ** (bits - 1), dtype=f"u{-(-bits // 8)}").view(dtype).astype(np.float64)
    grid = grid[np.isfinite(grid)]
    middles = (grid[1:] + grid[:-1]) / 2
    low, high = np.searchsorted(middles, x, "left"), np.searchsorted(middles, x, "right")
    return grid[np.where(low % 2 == 0, low, high)]


def scaled(x, target, scale):
    """Finite magnitudes, what they are multiplied by, the products, and the elements' dtype."""
    with np.errstate(invalid="ignore"):
        values = np.abs(np.atleast_1d(x).astype(np.float64))
    values[~np.isfinite(values)] = 0
    largest = values.max(initial=0) or 1.0
    if scale == "max":
        top = float(ml_dtypes.finfo(element := np.dtype(target)).max)
        return values, top / largest, np.minimum(values * top / largest, top), element
    size, element = BLOCKS[target]
    top = float(ml_dtypes.finfo(element).max)
    values = np.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, -values.shape[-1] % size)])
    values = values.reshape(-1, size)
    peaks = values.max(axis=1, keepdims=True)
    if target == "nvfp4":  # in the order and the precision of torchao's
        real = np.float32 if x.itemsize < 8 and largest >= 2.0**-100 else np.float64
        tensor_scale = real(largest) / real(448 * 6)
        wanted = np.clip(peaks.astype(real) / real(6) / tensor_scale, 2.0**-6, 448)
        factor = real(1) / tensor_scale / nearest(wanted, E4M3).astype(real)
        return values, factor.astype(np.float64), values.astype(real) * factor, element
    if target == "mxfp4":
        power = np.frexp(peaks)[1] - 1 - 2
    else:
        fraction, exponent = np.frexp(peaks / top)
        power = exponent - (fraction == 0.5)
    factor = 2.0 ** -np.clip(power, -127, 127)
    return values, factor, values * factor, element


def expected(x, target, scale=1.0):
    values, factor, products, element = scaled(x, target, scale)
    info, rounded = ml_dtypes.finfo(element), nearest(products, element)
    noise = 8 * np.spacing(products.dtype.type(6)) * (target == "nvfp4")
    return {
        "overflow": int((products > float(info.max) + noise).sum()),
        "underflow": int(((values > 0) & (rounded == 0)).sum()),
        "subnormal": int(((rounded > 0) & (rounded < float(info.smallest_normal))).sum()),
        "error": np.linalg.norm(values - rounded / factor) / (np.linalg.norm(values) or 1),
    }


def assert_matches(found, x, target, scale=1.0):
    wanted, case = expected(x, target, scale), (target, scale, x.dtype, x.shape)
    error = wanted.pop("error")
    assert {key: getattr(found, key) for key in wanted} == wanted, (case, wanted, vars(found))
    assert abs(found.error - error) <= 1e-4 * error + 2e-7, (case, error, found.error)
    assert found.size == x.size and found.zeros == np.count_nonzero(x == 0), case


def assert_step(history, step, x, target, scale=1.0):
    found = SimpleNamespace(**{key: values[step] for key, values in vars(history).items()})
    assert_matches(found, x, target, scale)


def compare(scan, arrays, cases=CASES):
    for target, scale in cases:
        for found, x in zip(scan(arrays, target, scale), arrays, strict=True):
            assert_matches(found, x, target, scale)


def every_16_bit_pattern(scan):
    """In order, where a block's values are close, and shuffled, where most of them vanish."""
    rng = np.random.default_rng(0)
    patterns = [reference.all_patterns(dtype) for dtype in reference.SOURCES[:2]]
    compare(scan, patterns + [rng.permutation(x) for x in patterns])


def ties(scan):
    """Each block has the format's largest value, so its scale is 1."""
    for target, scale in CASES:
        element = BLOCKS[target][1] if target in BLOCKS else np.dtype(target)
        info = ml_dtypes.finfo(element)
        step = float(info.smallest_subnormal)
        edges = np.array([0.5, 1.5, 2**info.nmant - 0.5, 2**info.nmant + 0.5]) * step
        arrays = []
        for dtype in (np.float32, np.float64):
            at = edges.astype(dtype)
            row = [float(info.max), *at, *np.nextafter(at, dtype(0)), *np.nextafter(at, dtype(9))]
            arrays.append(np.array([row, np.negative(row)], dtype))
        compare(scan, arrays, [(target, scale)])


def zeros_infs_and_nans(scan):
    rng, arrays = np.random.default_rng(1), []
    for dtype in reference.SOURCES:
        x = rng.standard_normal((9, 64))
        x[1], x[2, :32], x[3, 5], x[4, ::3], x[5] = 0, np.nan, np.inf, -np.inf, np.nan
        arrays += [each.astype(dtype) for each in (x, x[1], x[5], x[:0], x[:, :0], x[0, 0])]
    compare(scan, arrays)


def short_last_blocks(scan):
    rng, arrays = np.random.default_rng(2), []
    for dtype in reference.SOURCES:
        for shape in [(1,), (33,), (40, 1), (7, 15), (3, 5, 17), (19, 48), (3, 1031), (20, 512)]:
            arrays.append(
                (rng.standard_normal(shape) * np.exp(rng.normal(0, 2, shape))).astype(dtype)
            )
    compare(scan, arrays)


def far_from_one(scan):
    rng = np.random.default_rng(3)
    x = rng.standard_normal((4, 96)) * 2.0 ** rng.integers(-9, 0, (4, 1))
    arrays = [(x * 2.0**n).astype(np.float32) for n in (-140, -120, -99, -60, 70, 125)]
    compare(scan, [*arrays, x * 1e-100, x * 1e100, (x * 2.0**-18).astype(np.float16)])


CHECKS = [every_16_bit_pattern, ties, zeros_infs_and_nans, short_last_blocks, far_from_one]
