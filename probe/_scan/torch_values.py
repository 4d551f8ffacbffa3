"""The values that a PyTorch tensor stores in this process. Imports no PyTorch of its own."""

from __future__ import annotations

import sys
from typing import Any

from probe._core.frameworks import TORCH


def is_torch_tensor(x: Any) -> bool:
    torch = sys.modules.get(TORCH)
    return torch is not None and isinstance(x, torch.Tensor)


def is_sharded(tensor: Any) -> bool:
    return hasattr(tensor, "placements")  # a DTensor, whose module is slow to import


def stored(tensor: Any) -> Any:
    """A dense tensor. Of the ranks that hold copies of a DTensor's values, the first has them."""
    tensor = tensor.detach()
    if is_sharded(tensor):
        places = zip(tensor.placements, tensor.device_mesh.get_coordinate() or (), strict=False)
        is_copy = any(at and (how.is_replicate() or how.is_partial()) for how, at in places)
        return tensor.to_local().new_empty(0) if is_copy else tensor.to_local()
    if tensor.is_sparse:
        return tensor.coalesce().values()  # a row that was looked up twice is one gradient
    is_dense = tensor.layout == sys.modules[TORCH].strided and not tensor.is_nested
    return tensor if is_dense else tensor.values()


def whole(tensor: Any, label: str) -> Any:
    """All of its values, for `probe.scan`."""
    if tensor.is_meta:
        raise ValueError(f"{label} is on the meta device, so it has no values")
    if is_sharded(tensor):
        if not all(how.is_replicate() for how in tensor.placements):
            raise ValueError(
                f"other processes hold part of {label}; scan its to_local() or its full_tensor()"
            )
        tensor = tensor.to_local()
    tensor = stored(tensor).resolve_neg()
    return tensor if tensor.is_cpu or tensor.is_cuda else tensor.cpu()
