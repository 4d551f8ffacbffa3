"""Python imports this as it starts, under `python -m tests.stand_in_gpu`."""

import ctypes

# JAX's plugin loads NVIDIA's wheel by its path. A look-up by name finds whichever came first.
ctypes.CDLL("libcudart.so.12")
