"""Scanning arrays in GPU memory."""

from __future__ import annotations

from types import ModuleType
from typing import Any

import numpy as np

from probe._core.native import REBUILD, load_module
from probe._scan.device_view import is_on_device, views_of

__all__ = ["cuda_status", "is_on_device", "scan_on_device"]


def scan_on_device(
    arrays: list[Any], labels: list[str], limits: tuple[int, ...]
) -> tuple[np.ndarray, list[int]]:
    """The arrays' records and dtype codes."""
    views = views_of(arrays, labels)
    try:
        records = _kernels().scan(views, limits)
    except RuntimeError as error:
        others = f" and {len(labels) - 1} more" if len(labels) > 1 else ""
        raise RuntimeError(f"cannot scan {labels[0]}{others} on the GPU: {error}") from None
    return records, [view.dtype for view in views]


def cuda_status() -> tuple[bool, str]:
    """Whether the kernels run on the first GPU, and a line on that GPU or on what to mend."""
    try:
        kernels = _kernels()
    except RuntimeError as error:
        return False, str(error)
    try:
        return True, f"built by {kernels.BUILD}; running on {kernels.self_test()}"
    except RuntimeError as error:
        return False, f"built by {kernels.BUILD}, but {error}"


def _kernels() -> ModuleType:
    try:
        return load_module("_cuda")
    except ImportError as error:
        # Python sets `path` only where it found a library and could not load it.
        cause = f"do not load ({error})" if error.path else "are not built"
        raise RuntimeError(
            f"the CUDA kernels {cause}. Fix, on Linux, with no toolkit needed: "
            f"PROBE_CUDA=nvrtc {REBUILD}"
        ) from None
