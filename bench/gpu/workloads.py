"""The data that is timed. `xp` is CuPy, or NumPy in the tests."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from bench import shapes
from probe._core import formats

SIZES = {
    "large": [2**28],
    "resnet50": [math.prod(shape) for shape in shapes.resnet50()],
    "gpt2": [math.prod(shape) for shape in shapes.gpt2()],
}
DTYPES = ("float32", "float16", "bfloat16")
KINDS = ("normal", "half-zero", "constant", "random-bits")

_SAMPLE_SIZE = 2**20
_ALIGNMENT = 256  # in bytes, as a framework's allocator gives


@dataclass(frozen=True)
class Workload:
    dtype: np.dtype
    copies: list[list[Any]]
    """Equal lists of tensors, as unsigned bits, to take turns so that none is found in L2."""

    @property
    def bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.copies[0])


def sample_of(kind: str, dtype: str, size: int) -> np.ndarray:
    rng, element = np.random.default_rng(0), formats.DTYPES[formats.dtype_code(dtype, "the data")]
    if kind == "random-bits":
        return np.frombuffer(rng.bytes(size * element.itemsize), element)
    normal = rng.standard_normal(size) / 256
    values = {"normal": normal, "half-zero": np.maximum(normal, 0), "constant": np.full(size, 0.01)}
    return values[kind].astype(element)


def make_workload(xp: Any, sizes: list[int], dtype: str, kind: str, l2_bytes: int) -> Workload:
    sample = sample_of(kind, dtype, _SAMPLE_SIZE)
    bits = xp.asarray(sample.view(f"u{sample.itemsize}"))
    step = _ALIGNMENT // sample.itemsize
    starts = [0, *itertools.accumulate(math.ceil(size / step) * step for size in sizes)]
    copies = []
    for _ in range(1 + math.ceil(4 * l2_bytes / (starts[-1] * sample.itemsize))):
        arena = xp.tile(bits, math.ceil(starts[-1] / bits.size))
        copies.append([arena[at : at + size] for at, size in zip(starts, sizes, strict=False)])
    return Workload(sample.dtype, copies)
