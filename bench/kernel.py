"""The CPU kernel on one thread, against a plain read of the same bytes."""

import ctypes
import os
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from bench.results import Row
from probe._core.formats import DTYPES, limits
from probe._core.native import load_module
from probe._core.timing import estimate, interleave, timed
from probe._scan.host import scan_on_host

_VALUES = 1 << 24
_CEILINGS = {"half-zero": 1.5, "constant": 1.5, "heavy-tailed": 1.5, "random bits": 4.0}


def gradient_like(size: int, dtype: np.dtype, kind: str = "normal") -> np.ndarray:
    """Small enough that float16's subnormal and underflow thresholds both fall inside the data."""
    rng = np.random.default_rng(0)
    if kind == "random bits":
        return np.frombuffer(rng.bytes(size * dtype.itemsize), dtype).copy()
    if kind == "heavy-tailed":
        values = rng.standard_cauchy(size)
    else:
        values = np.ones(size) if kind == "constant" else rng.standard_normal(size, np.float32)
    if kind == "half-zero":
        values[rng.random(size) < 0.5] = 0
    with np.errstate(over="ignore"):
        return (values * 1e-4).astype(dtype)


def plain_read() -> Callable[[np.ndarray], int]:
    with tempfile.TemporaryDirectory() as folder:
        library, source = Path(folder, "read.so"), Path(__file__).with_name("plain_read.cc")
        flags = ["-O3", "-march=native", "-mtune=native", "-shared", "-fPIC"]
        subprocess.run([os.environ.get("CXX", "c++"), *flags, source, "-o", library], check=True)
        read = ctypes.CDLL(str(library)).PlainRead
    return lambda x: read(ctypes.c_void_p(x.ctypes.data), ctypes.c_size_t(x.nbytes))


def _scan(arrays: list[np.ndarray], path: str | None = None) -> Callable[[], float]:
    labels, bounds = [""] * len(arrays), limits("float16")
    return timed(lambda: scan_on_host(arrays, labels, bounds, instruction_set=path, threads=1))


def against_a_read(seconds: float) -> Iterator[Row]:
    read, paths = plain_read(), load_module("_core").instruction_sets()
    for dtype in (DTYPES[2], DTYPES[0], DTYPES[1]):
        # A copy each, so that no contender finds its data left in the cache by another.
        normal = gradient_like(_VALUES, dtype)
        contenders = {path: _scan([normal.copy()], path) for path in paths}
        contenders |= {kind: _scan([gradient_like(_VALUES, dtype, kind)]) for kind in _CEILINGS}
        contenders["read"] = timed(lambda x=normal: read(x))
        times = interleave(contenders, seconds=seconds, min_rounds=5)
        for path in paths:
            ceiling = None if path != paths[0] else 1.5 if dtype.itemsize == 4 else 2.5
            note = f"{np.median(times[path]) * 1e3:.2f} ms"
            ratio = estimate(times[path] / times["read"])
            yield Row("kernel", f"{dtype}, {path} / read", ratio, note=note, at_most=ceiling)
        for kind, ceiling in _CEILINGS.items():
            ratio = estimate(times[kind] / times[paths[0]])
            yield Row("kernel", f"{dtype}, {kind} / normal", ratio, at_most=ceiling)


def scaling_with_values(seconds: float, largest: int) -> Iterator[Row]:
    sizes = [size for size in (10**6, 10**7, 10**8, 10**9) if size <= largest]
    values = np.tile(gradient_like(sizes[0], DTYPES[2]), sizes[-1] // sizes[0])
    contenders = {str(size): _scan([values[-size:]]) for size in sizes}
    times = interleave(contenders, seconds=seconds, min_rounds=5)
    for size in sizes:
        cost = estimate(times[str(size)] / size * 1e9)
        yield Row("scaling", f"{size // 10**6:,} M float32 values", cost, "ns/value")
