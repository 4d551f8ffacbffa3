"""The GPU's ring, on the stand-in driver. scenarios.py runs these."""

import ctypes

import numpy as np

from probe._core import formats, record
from probe._core.native import library_path, load_module
from probe._core.stats import stats_from_records
from probe._recording.ring import LOSS, LOSS_SCALE, STEP
from tests.reference import SOURCES, assert_matches, sample
from tests.stand_in_gpu import build
from tests.stand_in_gpu.controls import Traffic

OUT_OF_MEMORY = 2
LIMITS = formats.limits("float16")


class Input(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("size", ctypes.c_int64), ("dtype", ctypes.c_int))


class Steps:
    """A ring, and a site that ends a step with these arrays."""

    def __init__(self, gpu, arrays, every=1):
        core = load_module("_core")
        self.gpu, self.stream, self.ring = gpu, gpu.new_stream(0), core.Ring(on_gpu=True)
        self.ring.open(LIMITS, every, 512)
        self.site = core.Site(self.ring, first_tag=7, tensors=len(arrays), run=0, ends_step=True)
        self.memory = [gpu.memory(x) for x in (*arrays, np.float16([1, 4] * 50), np.float32([8]))]
        self._caller = ctypes.CDLL(str(build.ring_caller(library_path("libprobe_runtime.so"))))

    def launch(self, count=1, padding=None, stream=None):
        inputs = [Input(x.ctypes.data, x.size, formats.DTYPES.index(x.dtype)) for x in self.memory]
        arguments = ctypes.c_int64(self.site.id), (Input * len(inputs))(*inputs), len(inputs)
        pointers = padding is not None and padding.ctypes.data, stream or self.stream
        for _ in range(count):
            self._caller.RecordOnStream(*arguments, *map(ctypes.c_void_p, pointers))

    def take(self):
        """Once the stream is done: the rows, their tags, and whether any were lost before them."""
        self.gpu.finish(self.stream)
        rows, tags, lost = self.ring.take()
        return rows.reshape(-1, record.WIDTH), tags.tolist(), lost

    def numbers(self):
        rows, tags, _ = self.take()
        return rows[np.array(tags) == 7 + len(self.memory) - 2, STEP].tolist()

    def close(self):
        self.ring.close()
        self.gpu.finish(self.stream)
        self.ring.release()


def assert_step(rows, arrays, number):
    codes = [formats.DTYPES.index(x.dtype) for x in arrays]
    for stats, x in zip(stats_from_records(rows[:-1], codes, "float16", 1.0), arrays, strict=True):
        assert_matches(stats, x)
    assert rows[-1, STEP] == number
    assert rows[-1, [LOSS, LOSS_SCALE]].view(np.float64).tolist() == [2.5, 8]


def rows_are_right_in_any_order_of_blocks_and_warps(gpu):
    rng = np.random.default_rng(0)
    sizes = [0, 1, 50_000, *rng.integers(0, 100, 247)]  # two launches
    arrays = [sample(rng, "random-bits", size, SOURCES[i % 4]) for i, size in enumerate(sizes)]
    steps = Steps(gpu, arrays)
    for order in range(3):  # the third step wraps round the ring
        gpu.set(order=order)
        steps.launch()
        assert steps.ring.unread() == 0  # nothing is published before it has run
        rows, tags, lost = steps.take()
        assert (tags, lost) == (list(range(7, 7 + 251)), False)
        assert_step(rows, arrays, order)
    steps.close()


def a_step_is_one_launch_and_reading_it_is_none(gpu):
    steps = Steps(gpu, [np.float32([1, 0, 0, 0])] * 214)
    steps.launch()
    steps.take()
    padding = gpu.memory(np.full(214, 2.0))
    gpu.take()
    steps.launch(padding=padding)
    assert Traffic.of(gpu.take()) == Traffic(launches=1)
    gpu.finish(steps.stream)
    gpu.take()
    rows = steps.ring.take()[0].reshape(-1, record.WIDTH)
    assert gpu.take() == []
    assert_step(rows, [np.float32([1, 0])] * 214, 1)


def a_reader_that_is_lapped_is_told(gpu):
    arrays = [np.float32([i]) for i in range(99)]
    steps = Steps(gpu, arrays)
    steps.launch(7)
    rows, tags, lost = steps.take()
    assert lost and 200 <= len(tags) <= 512
    assert_step(rows[-200:-100], arrays, 5)
    steps.launch()
    assert steps.take()[1:] == (list(range(7, 107)), False)


def a_graph_follows_the_ring_through_closing_and_opening(gpu):
    steps = Steps(gpu, [np.ones(1000, np.float32)], every=2)
    before = gpu.allocations()
    with gpu.capture(steps.stream) as graph:  # its first use
        steps.launch()
    for _ in range(3):
        gpu.replay(graph, steps.stream)
    assert steps.take()[1] == [7, 8, 8, 7, 8]
    steps.close()
    assert gpu.allocations() == before + 1  # the few bytes that the graph points to
    gpu.replay(graph, steps.stream)
    steps.ring.set_step(0, 41)
    steps.ring.open(LIMITS, 1, 512)
    gpu.replay(graph, steps.stream)
    assert_step(steps.take()[0], [np.ones(1000, np.float32)], 41)
    assert not steps.ring.take_complaint()


def a_failing_call_is_a_complaint_that_opening_again_mends(gpu):
    memory = ["cuMemAlloc_v2", "cuMemHostAlloc", "cuMemcpyHtoDAsync_v2"]
    for function in [*memory, "cuStreamCreate", "cuStreamGetCtx", "cuLaunchKernel"]:
        steps = Steps(gpu, [np.ones(3)])
        gpu.fail(function, OUT_OF_MEMORY)
        steps.launch()
        gpu.fail(function, 0)
        assert f"{function.removesuffix('_v2')} failed" in steps.ring.take_complaint()
        assert steps.numbers() == []
        steps.close()
        steps.ring.open(LIMITS, 1, 512)
        steps.launch(2)
        assert steps.numbers() == [0, 1]


def a_step_on_another_gpu_is_refused(gpu):
    steps = Steps(gpu, [np.ones(3)])
    steps.launch()
    steps.launch(stream=gpu.new_stream(1))
    assert "another GPU" in steps.ring.take_complaint()
    assert steps.numbers() == [0]


RING_SCENARIOS = [
    rows_are_right_in_any_order_of_blocks_and_warps,
    a_step_is_one_launch_and_reading_it_is_none,
    a_reader_that_is_lapped_is_told,
    a_graph_follows_the_ring_through_closing_and_opening,
    a_failing_call_is_a_complaint_that_opening_again_mends,
    a_step_on_another_gpu_is_refused,
]
