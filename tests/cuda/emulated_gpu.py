"""Arrays in the stand-in driver's memory. Loading that driver is for good: use a new process."""

import ctypes

import numpy as np

import probe
from probe._scan.capsule import tensor_in
from tests.stand_in_gpu.controls import StandIn


class EmulatedGpu(StandIn):
    def scan(self, arrays, **options):
        return probe.scan(arrays, **options)

    def memory(self, x, offset=0, device=0, pooled=False):
        """A NumPy array over a copy of `x` on the GPU, which ends where its allocation does."""
        size = offset + x.nbytes
        buffer = (ctypes.c_char * size).from_address(self.allocate(size, device, pooled))
        buffer[offset:] = x.tobytes()
        return np.ndarray(x.shape, x.dtype, buffer, offset)

    def upload(self, x, offset=0, **where):
        return InterfaceArray(self.memory(x, offset, **where))


class InterfaceArray:
    """Describes itself as a CuPy array does."""

    def __init__(self, memory, **overrides):
        self.memory, self.dtype = memory, memory.dtype
        described = {**memory.__array_interface__, "version": 3, "stream": 1}
        self.__cuda_array_interface__ = described | overrides

    def __getitem__(self, key):
        return InterfaceArray(self.memory[key])

    @property
    def T(self):
        return InterfaceArray(self.memory.T)


class DlpackArray:
    """NumPy's own capsules, marked as on a GPU."""

    def __init__(self, memory, on_export=lambda stream: None):
        self.memory, self.on_export = memory, on_export

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, stream=None, **options):
        self.on_export(stream)
        is_bfloat16 = self.memory.dtype.name == "bfloat16"
        exported = self.memory.view(np.uint16) if is_bfloat16 else self.memory
        capsule = exported.__dlpack__(**options)
        tensor = tensor_in(capsule, "exported")
        tensor.device_type = 2
        if is_bfloat16:
            tensor.kind = 4
        return capsule
