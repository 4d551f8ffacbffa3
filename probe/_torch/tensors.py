"""The values that a PyTorch tensor holds in this process, as the kernels read them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from probe._core.formats import DTYPES, checked_scale
from probe._keras.containers import leaves
from probe._scan.torch_values import is_sharded, stored

CODES = {getattr(torch, dtype.name): code for code, dtype in enumerate(DTYPES)}
"""Of the dtypes that the kernels read."""


def is_float(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and (value.is_floating_point() or value.is_complex())


def checked(value: Any, label: str) -> torch.Tensor:
    if isinstance(value, (np.ndarray, np.floating, float)):
        value = torch.as_tensor(value)
    if not is_float(value):
        kind = getattr(value, "dtype", f"a {type(value).__name__}")
        raise TypeError(f"{label} is {kind}; probe records floating-point tensors")
    return value


def checked_scalars(loss: Any, scale: Any) -> tuple[Any, Any]:
    """A tensor's value is not checked: that would wait for the device."""
    if not isinstance(loss, int | float | None):
        loss = checked(loss, "loss")
    if not isinstance(scale, torch.Tensor):
        scale = None if scale is None else checked_scale(scale, "loss_scale")
    elif scale.numel() != 1:
        raise ValueError(f"loss_scale must be a scalar, not of shape {tuple(scale.shape)}")
    return loss, scale


def named(gradients: Any, parameters: Mapping[str, Any] | None) -> dict[str, Any]:
    """By their own keys, or by the paths of the `parameters` that a list of them is of."""
    pairs = leaves(gradients)
    if parameters is not None:
        both = zip(pairs, parameters.values(), strict=False)
        misfits = [g for (_, g), p in both if g is not None and getattr(g, "shape", ()) != p.shape]
        if misfits or len(pairs) != len(parameters):
            raise ValueError(
                f"record was given {len(pairs)} gradients, which do not fit the shapes of the "
                f"{len(parameters)} trainable parameters; pass variables=, or a dict"
            )
        pairs = [(path, gradient) for path, (_, gradient) in zip(parameters, pairs, strict=True)]
    return {path: g if g is None else checked(g, f"grad/{path}") for path, g in pairs}


def is_dense(tensor: Any) -> bool:
    return tensor is None or not (is_sharded(tensor) or tensor.is_sparse)


def readable(tensor: torch.Tensor, keeps_order: bool = False) -> torch.Tensor:
    """Its stored values, with no gaps. Unless it `keeps_order`, transposed ones need no copy."""
    is_plain = type(tensor) is torch.Tensor and tensor.layout is torch.strided
    if is_plain and tensor.dtype in CODES and tensor.is_contiguous():
        return tensor
    tensor = stored(tensor)
    if tensor.dtype not in CODES:
        tensor = (
            torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor.float()
        )
    if keeps_order:
        return tensor.contiguous()
    by_stride = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    return tensor.permute(by_stride).contiguous()
