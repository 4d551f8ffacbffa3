"""JAX calls `initialize` before it chooses a backend."""

from jax._src import hardware_utils


def initialize() -> None:
    hardware_utils.has_visible_nvidia_gpu = lambda: True  # it looks for /dev/nvidia0
