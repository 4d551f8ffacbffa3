"""A PyTorch step through the shipped launch code and kernel, on the emulator.

PyTorch's CPU build has no CUDA. So the tensors are host tensors over the emulated GPU's memory, and
probe is told that they lie on that GPU, and which of its streams is current.
"""

import sys
from dataclasses import dataclass
from unittest import mock

import numpy as np
import torch

import probe
from probe._torch import writer
from tests import reference
from tests.cuda.emulated_gpu import EmulatedGpu
from tests.stand_in_gpu.controls import Traffic

gpu = EmulatedGpu(sys.argv[1])
on_gpu = lambda x: torch.from_numpy(gpu.memory(x))  # noqa: E731


@dataclass
class Stream:
    cuda_stream: int

    def wait_stream(self, other):
        waits.append((self, other))

    def synchronize(self):
        if self.cuda_stream:
            gpu.finish(self.cuda_stream)
        else:
            probe.scan(gpu.upload(np.ones(1)))  # which waits for the default stream


waits, first, second = [], Stream(gpu.new_stream()), Stream(gpu.new_stream())
ring = writer.DeviceRing
writer.DeviceRing = lambda device, capacity: ring(torch.device("cuda:0"), capacity)
current = torch.cuda.current_stream = mock.Mock(return_value=first)
torch.cuda.is_current_stream_capturing = lambda: False

rng = np.random.default_rng(0)
arrays = [reference.sample(rng, "random-bits", size, np.float32) for size in range(1, 1481, 10)]
model = torch.nn.ParameterList(torch.zeros(x.shape) for x in arrays)
for parameter, x in zip(model, arrays, strict=True):
    parameter.grad = on_gpu(x)
scaler, loss = torch.amp.GradScaler("cpu"), on_gpu(np.float32([2.5]))
scaler._scale = on_gpu(np.float32([8]))
watcher = probe.Probe(model)
watcher.record(loss=loss, loss_scale=scaler)
watcher.history()

gpu.take()
for _ in range(3):
    watcher.record(loss=loss, loss_scale=scaler)
    assert watcher.logs()["step"] == 0  # the stream has yet to run
assert Traffic.of(gpu.take()) == Traffic(launches=3)
gpu.finish(second.cuda_stream)
assert watcher.logs()["step"] == 0
gpu.finish(first.cuda_stream)
assert (watcher.logs()["step"], waits) == (3, [])

current.return_value = second
watcher.record(loss=loss, loss_scale=scaler)
assert waits == [(second, first)]
watcher.history()
current.return_value = Stream(0)  # the default stream, on a thread with no context
watcher.record(loss=loss, loss_scale=scaler)

run = watcher.history()
assert (run.loss.tolist(), run.loss_scale.tolist()) == ([2.5] * 6, [8] * 6)
for index, x in enumerate(arrays):
    reference.assert_matches(run[f"grad/{index}"], x, step=5)
watcher.close()
print("passed")
