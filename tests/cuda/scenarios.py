"""python -m tests.cuda.scenarios DRIVER NAME...: what the tests run on the stand-in driver."""

import mmap
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import probe
from probe._core import formats, record
from probe._core.native import load_module
from probe._core.stats import stats_from_records
from probe._scan.device import cuda_status
from tests import scaled_reference
from tests.cuda import checks
from tests.cuda.emulated_gpu import DlpackArray, EmulatedGpu, InterfaceArray
from tests.cuda.ring_scenarios import RING_SCENARIOS
from tests.reference import SOURCES, assert_matches, sample

OUT_OF_MEMORY, STUB_LIBRARY, NO_DEVICE, NO_BINARY, NEWER_PTX = 2, 34, 100, 209, 222
LIMITS = formats.limits("float16")
FLOAT16, FLOAT32 = 0, 2


def values(size=5000, dtype=np.float32, seed=0):
    return sample(np.random.default_rng(seed), "random-bits", size, dtype)


def enqueue(gpu, tensors, stream, enabled=None, device=0):
    """Queues a scan as the op does, and gives the memory that its records will be in."""
    records = gpu.memory(np.full((len(tensors), record.WIDTH), -1), device=device)
    flag = 0 if enabled is None else enabled.ctypes.data
    load_module("_cuda").enqueue(tensors, LIMITS, records.ctypes.data, stream, flag)
    return records


def triple(memory):
    return memory.ctypes.data, memory.size, formats.DTYPES.index(memory.dtype)


def stats_of(records, dtype=FLOAT32):
    return stats_from_records(records.copy(), [dtype], "float16", 1.0)[0]


def any_grid_and_any_order(gpu):
    for generation, blocks in enumerate((1, 2, 7, 396)):
        gpu.set(generation=1 + generation)
        gpu.set(multiprocessors=blocks)
        for order in range(3):
            gpu.set(order=order)
            checks.tensors_ending_around_a_tile(gpu)
    assert gpu.calls("cuModuleLoadData") >= 4


def one_block_outlasts_its_16_bit_counts(gpu):
    gpu.set(multiprocessors=1)
    size = 2**26 + 2**16  # over 65,535 words for each thread
    stats = probe.scan(gpu.upload(np.full(size, 2.0**-20, np.float16)))
    assert (stats.size, stats.zeros, stats.subnormal, stats.histogram[44]) == (size, 0, size, size)


def more_than_32_bits_of_values(gpu):
    gpu.set(multiprocessors=1)
    size = 2**32 + 3
    # Pages that are only read all share one page of zeros.
    x = np.frombuffer(mmap.mmap(-1, 2 * size, mmap.MAP_PRIVATE), np.float16)
    x[-1] = 3.0
    stream = gpu.new_stream(0)
    records = enqueue(gpu, [triple(x)], stream)
    gpu.finish(stream)
    stats = stats_of(records, FLOAT16)
    assert (stats.size, stats.zeros, stats.histogram[65], stats.max_abs) == (size, size - 1, 1, 3)


def lists_split_only_when_they_must(gpu):
    def launches(sizes):
        before = gpu.calls("cuLaunchKernel")
        enqueue(gpu, [(256, size, FLOAT32) for size in sizes], gpu.new_stream(0))  # never run
        return gpu.calls("cuLaunchKernel") - before

    assert launches([512 * 512 * 9] * 214) == 1  # as many as ResNet-50's, each as its largest
    assert [launches([1] * count) for count in (0, 241, 242, 1000)] == [0, 1, 2, 5]
    assert launches([0, 0]) == 0
    assert launches([2**44] * 3) == 3  # two would number more tiles than 32 bits hold
    for size in (-1, 2**46, 2**63 - 1):
        with pytest.raises(RuntimeError, match="tensor 1 has an impossible size"):
            launches([1, size])


def scan_only_queues_work_on_the_streams_gpu(gpu):
    x, stream = values(), gpu.new_stream(1)
    records = enqueue(gpu, [triple(gpu.memory(x, device=1))], stream, device=1)
    assert (records == -1).all()
    assert gpu.calls("launches on GPU 1") == 1
    assert gpu.calls("cuCtxPushCurrent_v2") == gpu.calls("cuCtxPopCurrent_v2") == 1
    gpu.finish(stream)
    assert_matches(stats_of(records), x)


def first_use_can_be_captured_and_replayed(gpu):
    memory, stream = gpu.memory(values()), gpu.new_stream(0)
    with gpu.capture(stream) as graph:
        records = enqueue(gpu, [triple(memory)], stream)
    for seed in (1, 2):
        memory[:] = values(seed=seed)
        gpu.replay(graph, stream)
        assert_matches(stats_of(records), values(seed=seed))


def a_disabled_scan_reads_nothing(gpu):
    enabled, stream = gpu.memory(np.ones(1, np.int64)), gpu.new_stream(0)
    records = enqueue(gpu, [triple(gpu.memory(values()))], stream, enabled)
    gpu.finish(stream)
    assert_matches(stats_of(records), values())
    enqueue(gpu, [(256, 10**6, FLOAT32)], stream, enabled)  # reading this would crash
    enabled[0] = 0
    gpu.finish(stream)


def threads_share_one_module(gpu):
    arrays = [values(seed=seed) for seed in range(16)]
    uploaded = [gpu.upload(x) for x in arrays]
    with ThreadPoolExecutor(4) as pool:
        for stats, x in zip(pool.map(probe.scan, uploaded), arrays, strict=True):
            assert_matches(stats, x)
    assert gpu.calls("cuModuleLoadData") == 1


def each_array_is_scanned_where_it_lies(gpu):
    arrays = [values(seed=seed) for seed in range(4)]
    places = [gpu.upload(arrays[0], device=1), arrays[1], gpu.upload(arrays[2])]
    places.append(gpu.upload(arrays[3], device=1, pooled=True))
    for stats, x in zip(probe.scan(places), arrays, strict=True):
        assert_matches(stats, x)
    assert (gpu.calls("launches on GPU 0"), gpu.calls("launches on GPU 1")) == (1, 1)


def the_producers_stream_is_waited_for(gpu):
    x, stream = values(), gpu.new_stream(0)

    def unfinished():
        memory = gpu.memory(np.zeros_like(x))
        gpu.copy_later(memory.ctypes.data, x.ctypes.data, x.nbytes, stream)
        return memory

    def order_before(consumer):
        assert consumer == 1
        gpu.finish(stream)

    def refuse_streams(consumer):
        if consumer is not None:
            raise RuntimeError("no streams here")

    assert_matches(probe.scan(InterfaceArray(unfinished(), stream=stream)), x)
    assert_matches(probe.scan(DlpackArray(unfinished(), order_before)), x)
    assert gpu.calls("cuCtxSynchronize") == 0
    assert_matches(probe.scan(InterfaceArray(unfinished(), stream=None, version=2)), x)
    assert_matches(probe.scan(DlpackArray(unfinished(), refuse_streams)), x)
    assert_matches(probe.scan(DlpackArray(unfinished()).__dlpack__()), x)


def a_scan_may_run_beside_a_capture(gpu):
    x = gpu.upload(values())
    with gpu.capture(gpu.new_stream(0)), ThreadPoolExecutor(1) as pool:
        assert_matches(pool.submit(probe.scan, x[::2]).result(), values()[::2])


def dlpack_exporters_and_capsules(gpu):
    for dtype in SOURCES:
        x = values(600, dtype).reshape(20, 30)
        memory = gpu.memory(x)
        for key in (np.s_[:], np.s_[3:, ::-2], np.s_[:0], np.s_[2, 3, ...]):
            assert_matches(probe.scan(DlpackArray(memory[key])), x[key])
        capsule = DlpackArray(memory).__dlpack__(max_version=(1, 0))
        assert "dltensor_versioned" in repr(capsule)
        assert_matches(probe.scan(capsule), x)


def dense_arrays_are_not_copied(gpu):
    x = gpu.upload(values(6000).reshape(10, 20, 30))
    probe.scan([x, x.T, x[::-1, :, ::-1], x[2:4], x[None, 3]])
    assert (gpu.calls("cuLaunchKernel"), gpu.calls("cuMemAlloc_v2")) == (1, 1)


def gaps_are_packed_a_piece_at_a_time(gpu):
    row = values(1001, np.float64)
    wide = np.broadcast_to(gpu.memory(row), (2200, 1001))
    assert_matches(probe.scan(InterfaceArray(wide)), np.broadcast_to(row, wide.shape))
    assert gpu.calls("cuLaunchKernel") == 4


def bad_arrays_are_named(gpu):
    memory = gpu.memory(values())
    refusals = [
        (gpu.upload(np.arange(3, dtype=np.int32)), TypeError, "is int32"),
        (DlpackArray(gpu.memory(np.zeros(3, np.complex64))), TypeError, "is complex64"),
        (InterfaceArray(memory, typestr=">f4"), TypeError, "has its bytes swapped"),
        (InterfaceArray(memory, mask=memory), TypeError, "has a mask"),
        (InterfaceArray(memory, shape=(-1,)), ValueError, "has an impossible shape"),
        (InterfaceArray(memory, strides=(4, 4)), ValueError, "has a shape and strides of diff"),
        (InterfaceArray(values()), RuntimeError, "says it is on a GPU, but CUDA does not know"),
        (DlpackArray(memory, lambda _: int("detach")), TypeError, "will not share.*detach"),
    ]
    for array, error, cause in refusals:
        with pytest.raises(error, match=rf"x\['bad'\] {cause}"):
            probe.scan({"good": InterfaceArray(memory), "bad": array})


def every_failing_call_is_reported(gpu):
    x = gpu.upload(values(), pooled=True)
    arrays = [x, x[::2], InterfaceArray(x.memory, stream=None)]
    functions = """
        cuCtxGetDevice cuCtxGetId cuCtxPushCurrent cuCtxSynchronize cuDeviceGet cuDeviceGetAttribute
        cuDevicePrimaryCtxRetain cuLaunchKernel cuMemAlloc cuMemcpyDtoH cuMemsetD32Async
        cuModuleGetFunction cuModuleLoadData cuOccupancyMaxActiveBlocksPerMultiprocessor
        cuPointerGetAttributes cuStreamGetCtx cuStreamSynchronize cuThreadExchangeStreamCaptureMode
    """
    renamed = {"cuCtxPushCurrent", "cuMemAlloc", "cuMemcpyDtoH"}
    for generation, function in enumerate(functions.split()):
        symbol = function + "_v2" * (function in renamed)
        gpu.set(generation=generation)
        gpu.fail(symbol, OUT_OF_MEMORY)
        with pytest.raises(RuntimeError, match=f"{function} failed with CUDA_ERROR_OUT_OF_MEMORY"):
            probe.scan(arrays)
        gpu.fail(symbol, 0)
        assert gpu.allocations() == 1
        assert_matches(probe.scan(x), values())


def the_status_gives_each_cause_and_remedy(gpu):
    def assert_unusable(*phrases):
        usable, line = cuda_status()
        assert not usable
        assert "\n" not in line
        assert all(phrase in line for phrase in phrases), line

    gpu.fail("cuDriverGetVersion", STUB_LIBRARY)
    assert_unusable("not a working driver", "stubs")
    gpu.fail("cuDriverGetVersion", 0)
    gpu.set(version=11080)
    assert_unusable("driver supports CUDA 11.8", "update the driver")
    if " 12." not in load_module("_cuda").BUILD:
        gpu.set(version=12040)
        assert_unusable("driver supports CUDA 12.4", "PROBE_CUDA=nvrtc")
    gpu.set(version=14000)
    gpu.fail("cuInit", NO_DEVICE)
    assert_unusable("CUDA_ERROR_NO_DEVICE", "CUDA_VISIBLE_DEVICES")
    gpu.fail("cuInit", 0)
    gpu.fail("cuModuleLoadData", NO_BINARY)
    assert_unusable("no kernel for Stand-in GPU (sm_80)", "PROBE_CUDA=nvrtc")
    gpu.fail("cuModuleLoadData", NEWER_PTX)
    assert_unusable("too old to compile", "update")
    gpu.fail("cuModuleLoadData", 0)
    usable, line = cuda_status()
    assert usable
    assert line.endswith("running on Stand-in GPU (sm_80), driver for CUDA 14.0")


def the_default_build_runs_on_the_first_cuda_12_driver(gpu):
    gpu.set(version=12000)
    usable, line = cuda_status()
    assert usable, line


def blocks_follow_the_last_axis_whatever_the_strides(gpu):
    x = np.random.default_rng(0).standard_t(2, (130, 70)).astype(np.float32)
    views = [lambda a: a, lambda a: a.T, lambda a: a[::-1, ::-1], lambda a: a[::3, 1::2]]
    for order, (target, scale) in enumerate(scaled_reference.CASES[2:5]):
        gpu.set(order=order)
        arrays = [view(gpu.upload(x)) for view in views] + [gpu.upload(x, 1), gpu.upload(x, 4)]
        found = gpu.scan(arrays, target=target, scale=scale)
        for stats, values in zip(found, [view(x) for view in views] + [x, x], strict=True):
            scaled_reference.assert_matches(stats, values, target, scale)


LAUNCH_SCENARIOS = [
    checks.scaled_formats,
    blocks_follow_the_last_axis_whatever_the_strides,
    one_block_outlasts_its_16_bit_counts,
    more_than_32_bits_of_values,
    lists_split_only_when_they_must,
    scan_only_queues_work_on_the_streams_gpu,
    first_use_can_be_captured_and_replayed,
    a_disabled_scan_reads_nothing,
    threads_share_one_module,
    each_array_is_scanned_where_it_lies,
    the_producers_stream_is_waited_for,
    a_scan_may_run_beside_a_capture,
    dlpack_exporters_and_capsules,
    dense_arrays_are_not_copied,
    gaps_are_packed_a_piece_at_a_time,
    bad_arrays_are_named,
    every_failing_call_is_reported,
    the_status_gives_each_cause_and_remedy,
    the_default_build_runs_on_the_first_cuda_12_driver,
]
KERNEL_SCENARIOS = [*checks.ALL_CHECKS, any_grid_and_any_order]

if __name__ == "__main__":
    scenarios = KERNEL_SCENARIOS + LAUNCH_SCENARIOS + RING_SCENARIOS
    by_name = {scenario.__name__: scenario for scenario in scenarios}
    gpu = EmulatedGpu(sys.argv[1])
    for name in sys.argv[2:]:
        by_name[name](gpu)
        print("passed", name, flush=True)
