"""python -m tests.cuda.ring_laps [--small]: steps lap a ring while a thread takes its rows.

Every row that the thread gets must be the CPU kernel's, in its place. A step has a tap, the loss
scaler's scan and an update. It asks only for CUDA's driver, and so runs on the stand-in as it does
on a card. --small is for that, and for compute-sanitizer.
"""

import ctypes
import itertools
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_size_t, c_uint64, c_void_p

import numpy as np

from probe._core import formats, record
from probe._core.native import load_module
from probe._recording.ring import LOSS, LOSS_SCALE, STEP, capacity_for
from probe._scan.host import scan_on_host
from tests.reference import SOURCES, sample

LIMITS = formats.limits("float16")
SMALLEST_RING, PEAK_SLOTS, KEPT_BLOCK = 512, 512, 8192  # as in csrc
# A round has a step for each. 250 gradients take two launches.
GRADIENT_COUNTS = (5, 250, 1, 12, 30)
TAGS_FOR_A_STEP = 1000
LOSSES, SCALE = np.float16([1, 4] * 300), np.float32([8])


class Gpu:
    """The first one, with a stream that waits for no other."""

    def __init__(self):
        self._driver, context, self.stream = ctypes.CDLL("libcuda.so.1"), c_void_p(), c_void_p()
        self.call("cuInit", 0)
        self.call("cuDevicePrimaryCtxRetain", byref(context), 0)
        self.call("cuCtxSetCurrent", context)
        self.call("cuStreamCreate", byref(self.stream), 1)

    def call(self, function, *arguments):
        if error := getattr(self._driver, function)(*arguments):
            raise RuntimeError(f"{function} gave CUDA error {error}")

    def upload(self, x):
        """Its address, size and dtype. It is a whole allocation, whose end memcheck can see."""
        address, size = c_void_p(), c_size_t(x.nbytes)
        self.call("cuMemAlloc_v2", byref(address), size)
        self.call("cuMemcpyHtoDAsync_v2", address, c_void_p(x.ctypes.data), size, self.stream)
        self.finish()
        return address.value, x.size, formats.DTYPES.index(x.dtype)

    def download(self, address, size, dtype):
        x = np.empty(size, formats.DTYPES[dtype])
        self.call("cuMemcpyDtoH_v2", c_void_p(x.ctypes.data), c_void_p(address), c_size_t(x.nbytes))
        return x

    def as_graph(self, launches):
        graph, executable = c_void_p(), c_void_p()
        self.call("cuStreamBeginCapture_v2", self.stream, 0)
        launches()
        self.call("cuStreamEndCapture", self.stream, byref(graph))
        self.call("cuGraphInstantiateWithFlags", byref(executable), graph, c_uint64(0))
        return lambda: self.call("cuGraphLaunch", executable, self.stream)

    def finish(self):
        self.call("cuStreamSynchronize", self.stream)


class Step:
    """Its tensors on the GPU, and what it must write."""

    def __init__(self, gpu, index, largest):
        rng, self._gpu = np.random.default_rng(index), gpu
        self._tag = index * TAGS_FOR_A_STEP
        tapped = sample(rng, "random-bits", 3000, SOURCES[index % 4])
        sizes = [largest, *rng.integers(1, 400, GRADIENT_COUNTS[index] - 1)]
        gradients = [sample(rng, "normal", n, SOURCES[i % 4]) for i, n in enumerate(sizes, index)]
        if index == 3:
            gradients[-1][-1] = np.nan
        before, after, state = (sample(rng, "normal", KEPT_BLOCK + 5, np.float32) for _ in range(3))

        self._tapped, self._before = [gpu.upload(tapped)], [gpu.upload(before)]
        self._operands = list(map(gpu.upload, [*gradients, LOSSES, SCALE]))
        self._variables = list(map(gpu.upload, [after, state]))
        self._kept = gpu.upload(np.zeros(2 * KEPT_BLOCK, np.float32))[0]
        self._peaks = gpu.upload(np.zeros(PEAK_SLOTS))

        end = np.zeros(record.WIDTH, np.int64)
        end[[LOSS, LOSS_SCALE]] = np.array([2.5, 8]).view(np.int64)
        scanned = [tapped, *gradients, after - before, after, state]
        records, _ = scan_on_host(scanned, [""] * len(scanned), LIMITS)
        self._end = 1 + len(gradients)
        self._rows = list(enumerate([*records[: self._end], end, *records[self._end :]], self._tag))
        peak = np.max([np.abs(x.astype(np.float64)).max() for x in gradients])
        self._peak = np.inf if np.isnan(peak) else peak

    def connect(self, ring):
        site, tag, end = load_module("_core").Site, self._tag, self._end
        self._sites = [
            site(ring, tag, tensors=1, run=0, ends_step=False),
            site(ring, tag + 1, tensors=end - 1, run=0, ends_step=True),
            site(ring, tag + end + 1, tensors=3, run=0, ends_step=False, follows_end=True),
        ]

    def launch(self):
        cuda, stream = load_module("_cuda"), self._gpu.stream.value
        tap, scaler, update = (site.id for site in self._sites)
        cuda.record(tap, self._tapped, stream)
        cuda.measure(scaler, self._operands, self._end - 1, self._peaks[0], stream)
        cuda.keep_before(update, self._before, self._kept, stream)
        cuda.record_after(update, self._variables, 1, self._kept, stream)

    def rows(self, number, every):
        """Each with its tag."""
        tag, end = self._rows[self._end]
        end = [(tag, end + number * (np.arange(record.WIDTH) == STEP))]
        if number % every:
            return end
        return self._rows[: self._end] + end + self._rows[self._end + 1 :]

    def check_peak(self):
        """And spoils it, for the next check."""
        assert self._gpu.download(*self._peaks).max() == self._peak
        self._peaks = self._gpu.upload(np.full(PEAK_SLOTS, 1e300))


def take_until(ring, is_over, lags):
    """Lets the steps get each of `lags` rows ahead in turn. Gives the pieces that it took."""
    pieces = []
    for lag in itertools.cycle(lags):
        while ring.unread() < lag and not is_over.wait(1e-4):
            pass
        if is_over.is_set() and not ring.unread():
            return pieces
        rows, tags, lost_before = ring.take()
        pieces.append((rows.reshape(-1, record.WIDTH), tags, lost_before))


def compare(pieces, expected):
    """Rows may be missing only where a piece says so. Gives how many were there."""
    runs = [[]]
    for rows, tags, lost_before in pieces:
        runs += [[]] * lost_before
        runs[-1] += zip(tags.tolist(), rows, strict=True)
    numbers, models = {}, []
    for tag, row in expected:
        if numbers.setdefault((tag, row[: record.SQUARES].tobytes()), len(models)) == len(models):
            models.append(row)

    def numbered(rows):
        found = [numbers.get((tag, row[: record.SQUARES].tobytes()), -1) for tag, row in rows]
        assert -1 not in found, f"a torn or wrong row: {rows[found.index(-1)]}"
        return found

    order, at = numbered(expected), 0
    for index, run in enumerate(runs):
        if not (found := numbered(run)):
            continue
        taken, wanted = np.array([row for _, row in run]), np.array([models[i] for i in found])
        assert record.agree(taken, wanted), "a row has the wrong norm"
        starts = range(at + 1, len(order)) if index else [0]
        fits = (i for i in starts if order[i] == found[0] and order[i : i + len(found)] == found)
        start = next(fits, None)
        assert start is not None, f"rows out of place, after row {at}"
        at = start + len(found)
    assert at == len(order) or (len(runs) > 1 and found == order[-len(found) :]), "no last rows"
    return sum(map(len, runs))


def lap(gpu, steps, rounds, every, capacity, *, in_graph, is_drained=False):
    """Gives how many rows were taken, and how many written."""
    ring = load_module("_core").Ring(on_gpu=True)
    ring.open(LIMITS, every, capacity, is_drained)
    ring.start(0)
    for step in steps:
        step.connect(ring)

    def launch_round():
        for step in steps:
            step.launch()

    launch = gpu.as_graph(launch_round) if in_graph else launch_round
    # Rows tear where the steps are just overtaking the reader, at about half of the smallest ring.
    lags, is_over = [capacity + 1, 1, 200, 260, 1, 400], threading.Event()
    with ThreadPoolExecutor(1) as pool:
        reader = pool.submit(take_until, ring, is_over, lags)
        try:
            for _ in range(rounds):
                launch()
            gpu.finish()
        finally:
            is_over.set()
    complaint = ring.take_complaint()
    assert not complaint, complaint
    ring.close()
    ring.release()
    for step in steps:
        step.check_peak()
    expected = [row for n, step in enumerate(steps * rounds) for row in step.rows(n, every)]
    assert len(expected) > capacity
    return compare(reader.result(), expected), len(expected)


def main(is_small):
    gpu = Gpu()
    # The larger gives every block of a large GPU a tile.
    largest, rounds, capacity = (20_000, 5, 1024) if is_small else (2**23, 500, capacity_for(1))
    steps = [Step(gpu, index, largest + index) for index in range(len(GRADIENT_COUNTS))]
    for name, options in {
        "a graph that laps its reader": {"every": 1, "in_graph": True},
        "launches of which one step in three is scanned": {"every": 3, "in_graph": False},
    }.items():
        taken, written = lap(gpu, steps, rounds, capacity=SMALLEST_RING, **options)
        assert 0 < taken < written, (taken, written)
        print(f"passed {name}: {taken:,} of {written:,} rows taken", flush=True)
    taken, written = lap(gpu, steps, 2 * rounds, 2, capacity, in_graph=True, is_drained=True)
    assert taken == written, f"a drained ring kept only {taken:,} of {written:,} rows"
    print(f"passed a drained ring: all {written:,} rows taken", flush=True)


if __name__ == "__main__":
    main("--small" in sys.argv)
