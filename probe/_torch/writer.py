"""One launch to write a list of tensors to their device's ring, on that device's current stream."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist

from probe._core.native import load_module
from probe._recording.eager import EagerRing, EagerWriter, Job, Operand
from probe._scan.torch_values import is_sharded
from probe._storage.chunks import HAS_LOSS, OPTIMIZER_SKIPS
from probe._torch import private
from probe._torch.tensors import CODES, readable

Tensors = Mapping[str, Any]
_HOST = torch.device("cpu")


class DeviceRing(EagerRing):
    def __init__(self, device: torch.device, capacity: int) -> None:
        private.RECORDING.require()
        if device.type not in ("cpu", "cuda"):
            raise RuntimeError(f"probe has kernels for CPUs and NVIDIA's GPUs, not for {device}")
        super().__init__(capacity, on_gpu=device.type == "cuda")
        self._ring.start(device.index or 0)
        self._device, self._record = (
            device,
            load_module("_cuda" if self.is_on_gpu else "_core").record,
        )
        self._stream: Any = None

    def launch(self, site: int, operands: Sequence[Operand]) -> None:
        if not self.is_on_gpu:
            return self._record(site, operands, torch.get_num_threads())
        earlier, self._stream = self._stream, torch.cuda.current_stream(self._device)
        if earlier and earlier != self._stream and not torch.cuda.is_current_stream_capturing():
            self._stream.wait_stream(earlier)  # a ring's launches must not overlap
        return self._record(site, operands, self._stream.cuda_stream)

    def wait(self) -> None:
        if self._stream:
            self._stream.synchronize()


def _scalar_on(device: torch.device, value: Any) -> torch.Tensor:
    if not isinstance(value, torch.Tensor):
        return _constant(device, value)
    value = readable(value.to_local() if is_sharded(value) else value)
    if value.is_cpu and device != _HOST:  # filling needs no copy from the host
        return _constant(device, value.double().mean().item())
    return value if value.device == device else value.to(device)


@functools.lru_cache(1024)
def _constant(device: torch.device, value: float) -> torch.Tensor:
    return torch.full((), value, dtype=torch.float64, device=device)


class Writer(EagerWriter):
    def job(self) -> Job:
        if not (dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1):
            return Job()
        meeting_place = f"{os.environ.get('MASTER_ADDR')}:{os.environ.get('MASTER_PORT')}"
        return Job(dist.get_rank(), dist.get_world_size(), meeting_place)

    def new_ring(self, device: torch.device, capacity: int) -> DeviceRing:
        return DeviceRing(device, capacity)

    def readable(self, tensor: torch.Tensor) -> torch.Tensor:
        return readable(tensor, self._recorder.keeps_order)

    def operand(self, tensor: torch.Tensor) -> Operand:
        """Of a readable tensor, which must live until the launch."""
        found = tensor.data_ptr(), tensor.numel(), CODES[tensor.dtype]
        return (*found, *tensor.shape[-1:]) if self._recorder.keeps_order else found

    def counted(self, run: int, tensor: torch.Tensor) -> torch.Tensor:
        """In a sharded run, the first rank alone counts a variable that each holds whole."""
        is_copy = run in self.sharded_runs and not is_sharded(tensor) and self.job().rank
        return self.readable(tensor.new_empty(0) if is_copy else tensor.detach())

    def write(self, run: int, queue: int, tensors: Tensors, follows_end: bool) -> None:
        for device in {tensor.device for tensor in tensors.values()}:
            own = {name: self.operand(x) for name, x in tensors.items() if x.device == device}
            self.write_part(run, queue, device, tuple(own), list(own.values()), follows_end)

    def end_step(
        self, run: int, queue: int, gradients: Tensors, loss: Any, scale: Any, skips: bool
    ) -> None:
        if self.job().ranks > 1 and any(map(is_sharded, gradients.values())):
            self.sharded_runs.add(run)
        read = functools.partial(self.counted, run) if run in self.sharded_runs else self.readable
        alive = [g if g is None else read(g) for g in gradients.values()]
        found = [x if x is None else (x.device, self.operand(x)) for x in alive]

        def scalars_on(device: torch.device) -> list[Operand]:
            given = math.nan if loss is None else loss, 1 if scale is None else scale
            alive.extend([_scalar_on(device, value) for value in given])
            return list(map(self.operand, alive[-2:]))

        flags = skips * OPTIMIZER_SKIPS | (loss is not None) * HAS_LOSS
        self.write_end(
            run, queue, dict(zip(gradients, found, strict=True)), scalars_on, flags, _HOST
        )
