"""Everything that is timed, behind one interface."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from bench.gpu.array_statistics import fill_record
from probe._core import formats, record
from probe._core.native import load_module
from probe._recording.ring import capacity_for

LIMITS = formats.limits("float16")

Call = Callable[[], object]


@dataclass(frozen=True)
class Contender:
    name: str
    prepare: Callable[[list[Any], np.dtype, Any], Call]
    """Takes tensors as bits, their dtype and the records to fill; does the untimed set-up."""
    agrees: Callable[[np.ndarray, np.ndarray], bool] | None = None
    """Compares its records with probe's."""
    rounds: int = 15
    fetch: Callable[[int], np.ndarray] | None = None
    """For one that puts its records elsewhere: gives so many, of its latest call."""


class _Input(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("size", ctypes.c_int64), ("dtype", ctypes.c_int))


class Library:
    """contenders.cu, compiled."""

    def __init__(self, path: str) -> None:
        self._library = ctypes.CDLL(path)

    def call(self, name: str, *arguments: object) -> None:
        function = getattr(self._library, name)
        function.restype = ctypes.c_char_p
        if error := function(*arguments):
            raise RuntimeError(f"{name}: {error.decode()}")

    def preparer(self, name: str) -> Callable[[list[Any], np.dtype, Any], Call]:
        def prepare(tensors: list[Any], dtype: np.dtype, records: Any) -> Call:
            inputs = (_Input * len(tensors))(*(_Input(*t) for t in _triples(tensors, dtype)))
            limits = (ctypes.c_int64 * len(LIMITS))(*LIMITS)
            address = ctypes.c_void_p(records.data.ptr)
            return lambda: self.call(name, inputs, len(inputs), limits, address)

        return prepare

    def launches(self, sizes: list[int], dtype: str) -> int:
        code = formats.dtype_code(dtype, "the workload")
        inputs = (_Input * len(sizes))(*(_Input(None, size, code) for size in sizes))
        return self._library.CountLaunches(inputs, len(inputs))


def ring_contender(xp: Any) -> Contender:
    """The path that training takes: a step's end, whose last block writes to the host."""
    core, cuda = load_module("_core"), load_module("_cuda")
    ring, one = core.Ring(on_gpu=True), xp.ones(1, np.float32)
    ring.open(LIMITS, 1, capacity_for(1))

    def prepare(tensors: list[Any], dtype: np.dtype, records: Any) -> Call:
        site = core.Site(ring, first_tag=0, tensors=len(tensors), run=0, ends_step=True)
        operands = _triples(tensors, dtype) + _triples([one, one], one.dtype)
        return lambda: cuda.record(site.id, operands, 0)

    def fetch(count: int) -> np.ndarray:
        if complaint := ring.take_complaint():
            raise RuntimeError(complaint)
        return ring.take()[0].reshape(-1, record.WIDTH)[-count - 1 : -1]

    return Contender("ring", prepare, record.agree, fetch=fetch)


def all_contenders(xp: Any, library: Library) -> list[Contender]:
    """probe comes first."""

    def shipped(tensors: list[Any], dtype: np.dtype, records: Any, target: str = "float16") -> Call:
        enqueue, triples = load_module("_cuda").enqueue, _triples(tensors, dtype)
        limits = formats.limits(target)
        return lambda: enqueue(triples, limits, records.data.ptr, 0)

    def statistics(tensors: list[Any], dtype: np.dtype, records: Any) -> Call:
        def fill_records() -> None:
            for i, x in enumerate(tensors):
                fill_record(xp, x, dtype, LIMITS, records[i])

        return fill_records

    def isfinite(tensors: list[Any], dtype: np.dtype, records: Any) -> Call:
        floats = [x.view(dtype) for x in tensors]
        return lambda: [xp.isfinite(x).all() for x in floats]

    return [
        Contender("probe", shipped),
        ring_contender(xp),
        Contender("read", library.preparer("RunRead")),
        Contender("mxfp8", functools.partial(shipped, target="mxfp8_e4m3"), _same_values),
        Contender("nvfp4", functools.partial(shipped, target="nvfp4"), _same_values),
        Contender("branchless", library.preparer("RunBranchless"), record.agree),
        Contender("per-block", library.preparer("RunBlockCounters"), record.agree),
        Contender("per-warp", library.preparer("RunWarpCounters"), record.agree),
        Contender("cub", library.preparer("RunCub"), _same_bins),
        Contender("cupy", statistics, record.agree, rounds=3),
        Contender("isfinite", isfinite, rounds=3),
    ]


def _triples(tensors: list[Any], dtype: np.dtype) -> list[tuple[int, int, int]]:
    return [(x.data.ptr, x.size, formats.DTYPES.index(dtype)) for x in tensors]


def _same_values(a: np.ndarray, b: np.ndarray) -> bool:
    """In all that does not depend on the target."""
    return np.array_equal(a[:, : record.OVERFLOW], b[:, : record.OVERFLOW])


def _same_bins(cub: np.ndarray, records: np.ndarray) -> bool:
    return np.array_equal(cub.view(np.uint32)[:, : record.BINS], records[:, : record.BINS])
