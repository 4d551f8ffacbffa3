"""python -m tests.cuda.through_jax cpu|cuda: the reference checks on an XLA handler."""

import ctypes
import sys

import jax
import numpy as np

from probe._core import formats, record
from probe._core.native import library_path
from probe._core.stats import stats_from_records
from tests import reference
from tests.cuda import checks

HANDLERS = {"cpu": ("ProbeScanHost", "cpu"), "cuda": ("ProbeScanCuda", "CUDA")}


class JaxBackend:
    def __init__(self, platform):
        jax.config.update("jax_enable_x64", True)
        self.device = jax.devices(platform)[0]
        symbol, xla_platform = HANDLERS[platform]
        self.library = ctypes.CDLL(str(library_path("libprobe_xla.so")))
        handler = jax.ffi.pycapsule(self.library[symbol])
        jax.ffi.register_ffi_target("probe_scan", handler, platform=xla_platform)

    def upload(self, x, offset=0):
        return jax.device_put(x, self.device)

    def records(self, arrays, target, scale):
        result = jax.ShapeDtypeStruct((len(arrays), record.WIDTH), np.int64)
        limits = np.array(formats.limits(target, scale), np.int64)
        return jax.ffi.ffi_call("probe_scan", result)(np.int64(1), *arrays, limits=limits)

    def scan(self, arrays, target="float16", scale=1.0):
        with jax.default_device(self.device):
            records = jax.jit(lambda xs: self.records(xs, target, scale))(arrays)
        return stats_of(records, arrays, target, scale)


def stats_of(records, arrays, target="float16", scale=1.0):
    dtypes = [formats.DTYPES.index(x.dtype) for x in arrays]
    return stats_from_records(np.array(records), dtypes, target, scale)


def repeated_calls_see_the_step_before(backend):
    step = jax.jit(lambda x: (2 * x, backend.records([2 * x], "float16", 1.0)))
    x = reference.sample(np.random.default_rng(6), "normal", 1_000_000, np.float32)
    uploaded, queued = backend.upload(x), []
    for _ in range(5):
        uploaded, records = step(uploaded)
        queued.append(records)
    for records in queued:
        x = 2 * x
        reference.assert_matches(stats_of(records, [x])[0], x)


if __name__ == "__main__":
    backend = JaxBackend(sys.argv[1])
    for check in [*checks.VALUE_CHECKS, repeated_calls_see_the_step_before]:
        check(backend)
        print("passed", check.__name__, flush=True)
