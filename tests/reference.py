"""What a scan must give, worked out by casting with NumPy and ml_dtypes, and data to try it on."""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np

SOURCES = [np.dtype(t) for t in (np.float16, ml_dtypes.bfloat16, np.float32, np.float64)]
TARGETS = ["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"]
FIELDS = ["size", "zeros", "nans", "infs", "overflow", "underflow", "subnormal"]
FIELDS += ["histogram", "min_abs", "max_abs"]


def expected(x, target="float16", scale=1.0):
    """The fields of `Stats`, as a dict."""
    with np.errstate(all="ignore"):
        values = np.abs(np.asarray(x).astype(np.float64).ravel())
        live = values[np.isfinite(values) & (values != 0)]
        cast = _cast(live, scale, target)
    smallest_normal = float(ml_dtypes.finfo(target).smallest_normal)
    return {
        "size": values.size,
        "zeros": int((values == 0).sum()),
        "nans": int(np.isnan(values).sum()),
        "infs": int(np.isinf(values).sum()),
        "overflow": int((~np.isfinite(cast)).sum()),
        "underflow": int((cast == 0).sum()),
        "subnormal": int(((cast > 0) & (cast < smallest_normal)).sum()),
        "histogram": np.bincount(np.clip(np.frexp(live)[1] - 1, -64, 63) + 64, minlength=128),
        "min_abs": live.min() if live.size else 0.0,
        "max_abs": live.max() if live.size else 0.0,
        "norm": _norm(live),
    }


def _norm(values):
    top = float(values.max(initial=0))
    with np.errstate(under="ignore"):
        return top and top * math.sqrt(np.square(values / top).sum())


def _cast(values, scale, target):
    """The exact product, rounded once.

    ml_dtypes casts through float32. Rounding to odd on the way there keeps the last rounding right.
    """
    product = values * scale
    narrow = product.astype(np.float32)
    error = np.sign(product - narrow)
    if np.frexp(scale)[0] != 0.5:
        for i in np.flatnonzero((error == 0) & np.isfinite(product)):
            exact, rounded = Fraction(values[i]) * Fraction(scale), Fraction(product[i])
            error[i] = (exact > rounded) - (exact < rounded)
    bits = narrow.view(np.uint32)
    move = np.isfinite(narrow) & (bits % 2 == 0)
    bits[move & (error > 0)] += 1
    bits[move & (error < 0)] -= 1
    return narrow.astype(target).astype(np.float64)


def assert_matches(stats, x, target="float16", scale=1.0, step=None, *, has_norm=True):
    """`stats` is a `Stats`, or a `History` and the index of a step."""
    for field, value in expected(x, target, scale).items():
        got = getattr(stats, field) if step is None else getattr(stats, field)[step]
        label = f"{field}: {x.dtype} {target} x {scale!r}"
        if field == "norm":
            np.testing.assert_allclose(
                got, value if has_norm else np.nan, rtol=1e-4, atol=5e-324, err_msg=label
            )
        else:
            np.testing.assert_array_equal(got, value, label)


def from_bits(bits, dtype):
    return np.asarray(bits).astype(f"u{np.dtype(dtype).itemsize}").view(dtype)


def all_patterns(dtype):
    return from_bits(np.arange(65536), dtype)


def rounding_edges(dtype, target, scale=1.0):
    """Values around each point where the outcome of the cast, or the bin, changes."""
    info = ml_dtypes.finfo(target)
    tiny, top = float(info.smallest_subnormal), float(info.max)
    top_step = 2.0 ** (np.frexp(top)[1] - 1 - info.nmant)
    normal = float(info.smallest_normal)
    edges = [tiny / 2, tiny, normal - tiny / 2, normal, top, top + top_step / 2, top + top_step]
    with np.errstate(all="ignore"):
        points = np.array([*(np.array(edges) / scale), *2.0 ** np.arange(-66, 66), 0, np.inf])
        bits = points.astype(dtype).view(f"u{np.dtype(dtype).itemsize}")
    around = (bits[:, None] + np.arange(-3, 4).astype(bits.dtype)).ravel()
    sign = bits.dtype.type(1 << (8 * bits.itemsize - 1))
    return np.concatenate([around, around ^ sign]).view(dtype)


KINDS = ["normal", "half-zero", "constant", "heavy-tailed", "random-bits", "tiny", "poisoned"]


def sample(rng, kind, size, dtype):
    dtype = np.dtype(dtype)
    if kind == "random-bits":
        return np.frombuffer(rng.bytes(size * dtype.itemsize), dtype).copy()
    values = rng.standard_normal(size) * 2.0 ** rng.integers(-20, 4)
    if kind == "half-zero":
        values[rng.random(size) < 0.5] = 0
    elif kind == "constant":
        values[:] = values[:1]
    elif kind == "heavy-tailed":
        values *= np.exp(3 * rng.standard_normal(size))
    elif kind == "tiny":
        values *= float(ml_dtypes.finfo(dtype).smallest_normal) * 256
    elif kind == "poisoned":
        spoilt = rng.random(size) < rng.choice([0.001, 0.3, 1.0])
        values[spoilt] = rng.choice([np.nan, np.inf, -np.inf, -0.0], spoilt.sum())
    with np.errstate(all="ignore"):
        return values.astype(dtype)


def misaligned(x, offset):
    """A copy of `x` that starts `offset` bytes past a 64-byte boundary."""
    buffer = np.empty(x.nbytes + 128, np.uint8)
    start = -buffer.ctypes.data % 64 + offset
    copy = buffer[start : start + x.nbytes].view(x.dtype)
    copy[:] = x.ravel()
    return copy
