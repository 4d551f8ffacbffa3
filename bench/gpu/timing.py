"""python -m bench.gpu.timing LIBRARY OUT: times every workload, one line of JSON for each.

Lines are written as they come, so that a run that is cut short keeps what it measured.
"""

from __future__ import annotations

import ctypes
import itertools
import json
import sys

import cupy

from bench.gpu.contenders import Call, Library, all_contenders
from bench.gpu.race import race
from bench.gpu.workloads import DTYPES, KINDS, SIZES, make_workload

# About 4 ms, in which the host queues the timed work, so that launch costs stay out of the time.
_HEAD_START_CYCLES = ctypes.c_longlong(8_000_000)


def main(library_path: str, out_path: str) -> None:
    library = Library(library_path)
    contenders = all_contenders(cupy, library)
    l2_bytes = cupy.cuda.runtime.getDeviceProperties(0)["l2CacheSize"]
    start, end = cupy.cuda.Event(), cupy.cuda.Event()

    def time_us(call: Call) -> float:
        library.call("RunSpin", _HEAD_START_CYCLES)
        start.record()
        call()
        end.record()
        end.synchronize()
        return 1000 * cupy.cuda.get_elapsed_time(start, end)

    with open(out_path, "w") as out:
        for tensors, dtype, kind in itertools.product(SIZES, DTYPES, KINDS):
            workload = make_workload(cupy, SIZES[tensors], dtype, kind, l2_bytes)
            row = {"tensors": tensors, "dtype": dtype, "data": kind}
            launches = {"launches": library.launches(SIZES[tensors], dtype)}
            result = row | launches | race(cupy, workload, contenders, time_us)
            print(json.dumps(result), file=out, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
