"""The reference checks, for any way of reaching the kernel: the emulator, CuPy or JAX.

A backend has `upload(x, offset=0)`, which copies `x` to `offset` bytes past an aligned address, and
`scan(arrays, target=, scale=)`, which gives a list of `Stats`. Needs no pytest and no TensorFlow.
"""

import numpy as np

from tests import reference, scaled_reference
from tests.reference import KINDS, SOURCES, TARGETS, sample

TILE_BYTES = 32768


def compare(backend, arrays, target="float16", scale=1.0, offsets=None):
    offsets = offsets or [0] * len(arrays)
    uploaded = [backend.upload(x, offset) for x, offset in zip(arrays, offsets, strict=True)]
    for stats, x in zip(backend.scan(uploaded, target=target, scale=scale), arrays, strict=True):
        reference.assert_matches(stats, x, target, scale)


def every_16_bit_pattern(backend):
    patterns = [reference.all_patterns(dtype) for dtype in SOURCES[:2]]
    # Two values share a word, so each pattern must also come second.
    patterns += [np.roll(x, 1) for x in patterns]
    for target in TARGETS:
        for scale in (1.0, 1024.0, 2.0**-200, 2.0**200):
            compare(backend, patterns, target, scale)


def rounding_edges(backend):
    for target in TARGETS:
        for scale in (1.0, 2.0**15, 0.3, 1e30):
            edges = [reference.rounding_edges(dtype, target, scale) for dtype in SOURCES]
            compare(backend, edges, target, scale)


def extremes_in_any_position(backend):
    arrays = []
    for dtype in SOURCES:
        for fill in (0.0, 1.0, np.inf, np.nan):
            arrays.append(np.full(5, fill, dtype))
            for position in (0, 1, 7, 300, TILE_BYTES // dtype.itemsize - 1):
                x = np.full(TILE_BYTES // dtype.itemsize + 3, fill, dtype)
                x[position], x[-1 - position] = -0.25, 3.0
                arrays.append(x)
    compare(backend, arrays)


def one_rare_value_among_common_ones(backend):
    # The kernel branches for a thread's whole load, and must count its neighbours as before.
    rng, arrays = np.random.default_rng(8), []
    for dtype in SOURCES:
        for rare in (np.nan, -np.inf, 500.0):
            x = sample(rng, "half-zero", TILE_BYTES // dtype.itemsize, dtype)
            x[rng.choice(x.size, 64, replace=False)] = rare
            arrays.append(x)
    compare(backend, arrays, "float8_e4m3fn")


def tensors_ending_around_a_tile(backend):
    rng = np.random.default_rng(1)
    arrays = [
        sample(rng, "random-bits", tiles * TILE_BYTES // dtype.itemsize + extra, dtype)
        for dtype in SOURCES
        for tiles in (1, 3)
        for extra in (-9, -1, 0, 1, 9, 1500)
    ]
    compare(backend, arrays)


def empty_and_scalar_tensors(backend):
    empty, scalar = np.zeros((3, 0), np.float32), np.array(7e4, np.float32)
    compare(backend, [empty])
    compare(backend, [empty, empty, scalar, empty, empty, np.ones(9, np.float16), empty])
    compare(backend, [empty] * 300 + [scalar])


def a_thousand_tensors(backend):
    rng = np.random.default_rng(2)
    sizes = [rng.integers(0, 40_000 if i % 50 == 0 else 300) for i in range(1000)]
    compare(backend, [sample(rng, KINDS[i % 7], n, SOURCES[i % 4]) for i, n in enumerate(sizes)])


def random_lists(backend):
    rng = np.random.default_rng(3)
    for _ in range(8):
        sizes = (2 ** rng.uniform(0, 17.5, rng.integers(1, 9))).astype(int)
        arrays = [sample(rng, rng.choice(KINDS), n, SOURCES[rng.integers(4)]) for n in sizes]
        offsets = [x.itemsize * int(rng.integers(8)) for x in arrays]
        compare(backend, arrays, str(rng.choice(TARGETS)), 2.0 ** rng.integers(-8, 24), offsets)


def unaligned_heads_and_tails(backend):
    rng = np.random.default_rng(4)
    for dtype in SOURCES:
        sizes = (1, 2, 7, 8, 9, 35, TILE_BYTES // dtype.itemsize + 5)
        arrays = [sample(rng, "random-bits", size, dtype) for size in sizes for _ in range(16)]
        compare(backend, arrays, offsets=list(range(16)) * len(sizes))


def strided_arrays(backend):
    selections = [
        lambda x: x.T,
        lambda x: x[::-1, :, ::-1],
        lambda x: x[2:5],
        lambda x: x[:, 3],
        lambda x: x[::2, 1:, ::-3],
        lambda x: x[1:2, :1, 4:5],
        lambda x: x[:, :0],
    ]
    rng = np.random.default_rng(5)
    for dtype in SOURCES:
        x = sample(rng, "random-bits", 7 * 11 * 40, dtype).reshape(7, 11, 40)
        uploaded = backend.upload(x)
        found = backend.scan([select(uploaded) for select in selections])
        for stats, select in zip(found, selections, strict=True):
            reference.assert_matches(stats, select(x))


VALUE_CHECKS = [
    every_16_bit_pattern,
    rounding_edges,
    extremes_in_any_position,
    one_rare_value_among_common_ones,
    tensors_ending_around_a_tile,
    empty_and_scalar_tensors,
    a_thousand_tensors,
    random_lists,
]


# XLA's buffers are always aligned and contiguous.
def scaled_formats(backend):
    def scan(arrays, target, scale):
        return backend.scan(list(map(backend.upload, arrays)), target=target, scale=scale)

    for check in scaled_reference.CHECKS:
        check(scan)


ALL_CHECKS = [*VALUE_CHECKS, unaligned_heads_and_tails, strided_arrays]
