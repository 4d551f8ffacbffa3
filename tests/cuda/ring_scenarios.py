"""The GPU's ring, on the stand-in driver. scenarios.py runs these."""

from types import SimpleNamespace

import numpy as np

from bench.gpu.contenders import Contender, ring_contender
from bench.gpu.race import race
from bench.gpu.workloads import Workload
from probe._core import formats, record
from probe._core.native import load_module
from probe._core.stats import stats_from_records
from probe._recording.ring import LOSS, LOSS_SCALE, STEP
from probe._scan.host import scan_on_host
from tests.reference import SOURCES, assert_matches, sample
from tests.stand_in_gpu.controls import Traffic

OUT_OF_MEMORY = 2
LIMITS = formats.limits("float16")


class Steps:
    """A ring, and a site that ends a step with these arrays."""

    def __init__(self, gpu, arrays, every=1, limits=LIMITS):
        core = load_module("_core")
        self.gpu, self.stream, self.ring = gpu, gpu.new_stream(0), core.Ring(on_gpu=True)
        self.ring.open(limits, every, 512)
        self.site = core.Site(self.ring, first_tag=7, tensors=len(arrays), run=0, ends_step=True)
        self.memory = [gpu.memory(x) for x in (*arrays, np.float16([1, 4] * 50), np.float32([8]))]

    def launch(self, count=1, padding=None, stream=None):
        inputs = [
            (x.ctypes.data, x.size, formats.DTYPES.index(x.dtype), *x.shape[-1:])
            for x in self.memory
        ]
        pointers = stream or self.stream, 0 if padding is None else padding.ctypes.data
        for _ in range(count):
            load_module("_cuda").record(self.site.id, inputs, *pointers)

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


def a_started_ring_leaves_its_first_step_only_the_launch(gpu):
    for generation, is_open in enumerate([True, False]):
        gpu.set(generation=100 + generation)  # so that the kernels are not loaded yet
        steps = Steps(gpu, [np.ones(3)])
        if not is_open:
            steps.close()
        steps.ring.start(0)
        if not is_open:
            steps.ring.open(LIMITS, 1, 512)
        loads, _ = gpu.calls("cuModuleLoadData"), gpu.take()
        steps.launch()
        assert [event.kind for event in gpu.take()] == ["kernel"]
        assert gpu.calls("cuModuleLoadData") == loads
        assert steps.numbers() == [0]
    steps.ring.start(1)
    assert "another GPU" in steps.ring.take_complaint()
    steps.ring.start(99)
    assert "cuDeviceGet failed" in steps.ring.take_complaint()


def opening_or_renumbering_in_the_middle_of_a_launch_spoils_no_row(gpu):
    arrays = [np.ones(30_000, np.float32)]  # for several blocks
    steps = Steps(gpu, arrays)
    steps.launch()
    steps.close()
    steps.launch()
    gpu.after_next_block(lambda: steps.ring.open(LIMITS, 2, 512))
    assert steps.take()[1] == []
    steps.launch()
    assert_step(steps.take()[0], arrays, 0)

    steps.launch()  # step 1, which is left out
    gpu.after_next_block(lambda: steps.ring.set_step(0, 4))
    assert steps.take()[1] == [8]
    steps.launch(2)
    assert_step(steps.take()[0][1:], arrays, 6)


def a_drained_ring_loses_nothing_of_a_graph_that_laps_it(gpu):
    steps = Steps(gpu, [np.ones(0)] * 240)
    steps.ring.open(LIMITS, 1, 2**14, is_drained=True)
    with gpu.capture(steps.stream) as graph:
        steps.launch()
    for _ in range(150):
        gpu.replay(graph, steps.stream)
    numbers = []
    while steps.ring.unread():
        numbers += steps.numbers()
    assert numbers == list(range(150))
    steps.close()


def a_step_on_another_gpu_is_refused(gpu):
    steps = Steps(gpu, [np.ones(3)])
    steps.launch()
    steps.launch(stream=gpu.new_stream(1))
    assert "another GPU" in steps.ring.take_complaint()
    assert steps.numbers() == [0]


def the_benchmark_times_the_rings_one_launch(gpu):
    def upload(x):
        memory = gpu.memory(x)
        where = SimpleNamespace(ptr=memory.ctypes.data)
        return SimpleNamespace(data=where, size=x.size, nbytes=x.nbytes, dtype=x.dtype)

    def launches_of(call):
        gpu.take()
        call()
        return Traffic.of(gpu.take()).launches

    def asnumpy(records):
        gpu.finish(0)
        return records.copy()

    gpu.driver.cudaSetDevice(0)
    xp = SimpleNamespace(empty=np.empty, asnumpy=asnumpy, ones=lambda *a: upload(np.ones(*a)))
    ring = ring_contender(xp)
    for count in (3, 2):  # the second finds the first's rows in the ring
        arrays = [sample(np.random.default_rng(i), "normal", 99, np.float16) for i in range(count)]
        right, _ = scan_on_host(arrays, [""] * count, LIMITS)
        host = Contender("host", lambda _, __, out, right=right: lambda: np.copyto(out, right))
        workload = Workload(arrays[0].dtype, [list(map(upload, arrays))])
        result = race(xp, workload, [host, ring], launches_of)
        assert (result["errors"], result["median_us"]) == ({}, {"host": 0, "ring": 1})
    gpu.finish(0)


def a_block_format_is_recorded_at_the_steps_that_are_due(gpu):
    rng = np.random.default_rng(0)
    shapes = [(300, 40), *[(0,)] * 119, (5,), (2, 17), *[(0,)] * 119, (64,), (3, 33)]  # two batches
    arrays = [rng.standard_t(3, shape).astype(SOURCES[i % 4]) for i, shape in enumerate(shapes)]
    limits = formats.limits("nvfp4")
    expected, _ = scan_on_host(arrays, [""] * len(arrays), limits)
    steps = Steps(gpu, arrays, every=2, limits=limits)
    for step in range(3):
        steps.launch()
        rows = steps.take()[0]
        assert record.agree(rows[:-1], expected[: 0 if step % 2 else None])
    steps.close()


RING_SCENARIOS = [
    a_block_format_is_recorded_at_the_steps_that_are_due,
    rows_are_right_in_any_order_of_blocks_and_warps,
    a_step_is_one_launch_and_reading_it_is_none,
    a_reader_that_is_lapped_is_told,
    a_graph_follows_the_ring_through_closing_and_opening,
    a_failing_call_is_a_complaint_that_opening_again_mends,
    a_started_ring_leaves_its_first_step_only_the_launch,
    opening_or_renumbering_in_the_middle_of_a_launch_spoils_no_row,
    a_drained_ring_loses_nothing_of_a_graph_that_laps_it,
    a_step_on_another_gpu_is_refused,
    the_benchmark_times_the_rings_one_launch,
]
