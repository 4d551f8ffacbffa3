"""python -m tests.cuda.through_cupy [--small]: the reference checks on a GPU, with CuPy 14.

--small keeps to a few checks that reach all of the kernels' code, for compute-sanitizer.
"""

import sys

import cupy
import numpy as np

import probe
from probe._core import formats, record
from probe._core.native import load_module
from probe._core.stats import stats_from_records
from tests import reference
from tests.cuda import checks

FILL_LATE = r"""
extern "C" __global__ void fill_late(float* x) {
  for (const long long start = clock64(); clock64() - start < 200000000;) {}
  x[threadIdx.x] = 1.0f;
}"""


class CupyBackend:
    scan = staticmethod(probe.scan)

    def upload(self, x, offset=0):
        if x.size == 0:
            return cupy.ndarray(x.shape, x.dtype)
        padded = np.frombuffer(bytes(offset) + x.tobytes(), np.uint8).copy()
        return cupy.ndarray(x.shape, x.dtype, cupy.asarray(padded).data + offset)


class OnlyDlpack:
    def __init__(self, x):
        self.__dlpack__, self.__dlpack_device__ = x.__dlpack__, x.__dlpack_device__


def blocks_cross_from_tensor_to_tensor(backend):
    # More tiles than a large GPU has resident blocks, so that a block flushes more than once.
    rng = np.random.default_rng(7)
    sizes = [3 * checks.TILE_BYTES // 8 + 1] * 240
    checks.compare(backend, [reference.sample(rng, "normal", n, np.float64) for n in sizes])


def waits_for_the_producers_stream(backend):
    for wrap in (lambda x: x, OnlyDlpack):
        with cupy.cuda.Stream(non_blocking=True):
            x = cupy.zeros(256, np.float32)
            cupy.RawKernel(FILL_LATE, "fill_late")((1,), (256,), (x,))
            reference.assert_matches(probe.scan(wrap(x)), np.ones(256, np.float32))


def arrays_on_every_gpu_in_one_call(backend):
    x = reference.all_patterns(np.float16)
    arrays = []
    for device in range(cupy.cuda.runtime.getDeviceCount()):
        with cupy.cuda.Device(device):
            arrays.append(backend.upload(x))
    for stats in probe.scan(arrays):
        reference.assert_matches(stats, x)


def memory_from_a_pool_and_managed_memory(backend):
    x = reference.all_patterns(np.float16)
    for allocate in (cupy.cuda.malloc_async, cupy.cuda.malloc_managed):
        with cupy.cuda.using_allocator(allocate):
            reference.assert_matches(probe.scan(backend.upload(x)), x)


def replays_in_a_graph(backend):
    x = cupy.zeros(100_000, np.float32)
    records = cupy.full((1, record.WIDTH), -1, np.int64)
    code = formats.DTYPES.index(x.dtype)
    stream = cupy.cuda.Stream(non_blocking=True)
    cupy.cuda.Device().synchronize()
    with stream:
        stream.begin_capture()
        load_module("_cuda").enqueue(
            [(x.data.ptr, x.size, code)], formats.limits("float16"), records.data.ptr, stream.ptr
        )
        graph = stream.end_capture()
        for value in (1.0, 1e5):
            x.fill(value)
            graph.launch(stream)
            stats = stats_from_records(records.get(), [code], "float16", 1.0)[0]
            reference.assert_matches(stats, np.full(x.size, value, np.float32))


def more_than_32_bits_of_values(backend):
    # A smaller GPU gets what it can hold.
    size = min(2**32 + 12_345, cupy.cuda.runtime.memGetInfo()[0] // 4)
    x = cupy.ndarray(size, np.float16)
    x.data.memset(0x3C, x.nbytes)  # 0x3c3c is 1.06
    x[-1:].data.memset(0, 2)
    stats = probe.scan(x)
    assert (stats.size, stats.zeros, stats.histogram[64]) == (size, 1, size - 1), stats


GPU_CHECKS = [
    blocks_cross_from_tensor_to_tensor,
    waits_for_the_producers_stream,
    arrays_on_every_gpu_in_one_call,
    memory_from_a_pool_and_managed_memory,
    replays_in_a_graph,
    more_than_32_bits_of_values,
]
SMALL_CHECKS = [
    checks.tensors_ending_around_a_tile,
    checks.empty_and_scalar_tensors,
    checks.unaligned_heads_and_tails,
    checks.strided_arrays,
    blocks_cross_from_tensor_to_tensor,
]

if __name__ == "__main__":
    # Without CuPy's pool each array is an allocation of its own, whose end memcheck can see.
    cupy.cuda.set_allocator(None)
    for check in SMALL_CHECKS if "--small" in sys.argv else checks.ALL_CHECKS + GPU_CHECKS:
        check(CupyBackend())
        print("passed", check.__name__, flush=True)
