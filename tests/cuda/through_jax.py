"""python -m tests.cuda.through_jax cpu|cuda: the reference checks on an XLA handler."""

import ctypes
import sys

import jax
import numpy as np

from probe._core import formats, record
from probe._core.native import library_path, load_module
from probe._core.stats import stats_from_records
from probe._recording.ring import NO_RUN
from tests import reference
from tests.cuda import checks

HANDLERS = {"cpu": ("ProbeRecordHost", "cpu"), "cuda": ("ProbeRecordCuda", "CUDA")}
_core = load_module("_core")


class JaxBackend:
    def __init__(self, platform):
        jax.config.update("jax_enable_x64", True)
        self.device = jax.devices(platform)[0]
        symbol, xla_platform = HANDLERS[platform]
        self.library = ctypes.CDLL(str(library_path("libprobe_xla.so")))
        handler = jax.ffi.pycapsule(self.library[symbol])
        jax.ffi.register_ffi_target("probe_record", handler, platform=xla_platform)
        self.ring = _core.Ring(on_gpu=platform == "cuda")

    def upload(self, x, offset=0):
        return jax.device_put(x, self.device)

    def record(self, site, turn, arrays):
        call = jax.ffi.ffi_call(
            "probe_record",
            jax.ShapeDtypeStruct((), np.float32),
            has_side_effect=True,
            input_output_aliases={0: 0},
        )
        return call(turn, *arrays, site=np.int64(site.id), padded=np.int64(0))

    def rows_from(self, steps, tensors, target="float16", scale=1.0):
        """`steps` is given a site, and gives what it computed."""
        self.ring.open(formats.limits(target, scale), 1, 4096)
        site = _core.Site(self.ring, first_tag=0, tensors=tensors, run=NO_RUN, ends_step=False)
        with jax.default_device(self.device):
            jax.block_until_ready(steps(site))
        rows, _, _ = self.ring.take()
        self.ring.close()
        self.ring.release()
        assert not self.ring.take_complaint()
        return rows.reshape(-1, record.WIDTH)

    def scan(self, arrays, target="float16", scale=1.0):
        def step(site):
            return jax.jit(lambda xs: self.record(site, np.float32(0), xs))(arrays)

        return stats_of(self.rows_from(step, len(arrays), target, scale), arrays, target, scale)


def stats_of(records, arrays, target="float16", scale=1.0):
    dtypes = [formats.DTYPES.index(x.dtype) for x in arrays]
    return stats_from_records(np.array(records), dtypes, target, scale)


def repeated_calls_see_the_step_before(backend):
    x = reference.sample(np.random.default_rng(6), "normal", 1_000_000, np.float32)

    def steps(site):
        step = jax.jit(lambda turn, x: (backend.record(site, turn, [2 * x]), 2 * x))
        state = np.float32(0), backend.upload(x)
        for _ in range(5):
            state = step(*state)
        return state

    for index, stats in enumerate(stats_of(backend.rows_from(steps, 1), [x] * 5)):
        reference.assert_matches(stats, x * np.float32(2 << index))


if __name__ == "__main__":
    backend = JaxBackend(sys.argv[1])
    for check in [*checks.VALUE_CHECKS, repeated_calls_see_the_step_before]:
        check(backend)
        print("passed", check.__name__, flush=True)
