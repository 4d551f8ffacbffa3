"""The scaled formats on one CPU thread, against a plain read and quantising with torchao."""

import importlib.util
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from bench.kernel import gradient_like, plain_read
from bench.results import Row
from probe._core.formats import BLOCK_FORMATS, DTYPES, limits
from probe._core.timing import estimate, interleave
from probe._scan.host import scan_on_host

_SHAPE = (4096, 4096)
_CASES = {name: (name, None) for name in BLOCK_FORMATS if name != "mxfp8_e5m2"}
_CASES["float8_e4m3fn, max"] = ("float8_e4m3fn", "max")


def round_trip(x: Any, target: str) -> Any:
    """A matrix through torchao's reference code for a block format, as float32."""
    import torch
    from torchao.prototype.mx_formats import mx_tensor, nvfp4_tensor

    if target == "nvfp4":
        scale = nvfp4_tensor.per_tensor_amax_to_scale(x.abs().max().float())
        return nvfp4_tensor.NVFP4Tensor.to_nvfp4(x, per_tensor_scale=scale).dequantize(
            torch.float32
        )
    modes = mx_tensor.ScaleCalculationMode
    element, mode = {
        "mxfp8_e4m3": (torch.float8_e4m3fn, modes.RCEIL),
        "mxfp8_e5m2": (torch.float8_e5m2, modes.RCEIL),
        "mxfp4": (torch.float4_e2m1fn_x2, modes.FLOOR),
    }[target]
    return mx_tensor.MXTensor.to_mx(x, element, 32, mode).dequantize(torch.float32)


def _cpu_timed(call: Callable[[], object]) -> Callable[[], float]:
    def timed() -> float:
        start = time.thread_time()
        call()
        return time.thread_time() - start

    return timed


def _scan(x: np.ndarray, *target: Any) -> Callable[[], float]:
    return _cpu_timed(lambda: scan_on_host([x], [""], limits(*target), threads=1))


def against_a_read(seconds: float) -> Iterator[Row]:
    read = plain_read()
    for dtype in (DTYPES[2], DTYPES[1], DTYPES[0]):
        x = gradient_like(_SHAPE[0] * _SHAPE[1], dtype).reshape(_SHAPE)
        # A copy each, so that no contender finds its data left in the cache by another.
        contenders = {name: _scan(x.copy(), *target) for name, target in _CASES.items()}
        contenders["read"] = _cpu_timed(lambda x=x: read(x))
        times = interleave(contenders, seconds=seconds, min_rounds=5)
        for name in _CASES:
            ratio, note = (
                estimate(times[name] / times["read"]),
                f"{np.median(times[name]) * 1e3:.2f} ms",
            )
            yield Row("scaled", f"{dtype}, {name} / read", ratio, note=note, at_most=3)


def against_torchao(seconds: float) -> Iterator[Row]:
    if importlib.util.find_spec("torchao") is None:
        return
    import torch

    torch.set_num_threads(1)
    x = gradient_like(_SHAPE[0] * _SHAPE[1], DTYPES[1]).reshape(_SHAPE)
    tensor = torch.from_numpy(x.astype(np.float32)).bfloat16()
    for name in _CASES.keys() & BLOCK_FORMATS.keys():
        theirs = _cpu_timed(lambda name=name: round_trip(tensor, name))
        times = interleave(
            {"probe": _scan(x, name), "torchao": theirs}, seconds=seconds, min_rounds=5
        )
        ratio = estimate(times["torchao"] / times["probe"])
        yield Row("scaled", f"bfloat16, {name}: torchao / probe", ratio, at_least=20)
