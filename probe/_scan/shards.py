"""The pieces of a JAX array, wherever they lie. Imports no JAX of its own."""

from __future__ import annotations

import sys
from typing import Any


def pieces_of(x: Any, label: str, is_whole: bool = False) -> list[Any]:
    """Arrays on one device each, which together hold each of `x`'s values once.

    There is only one if it `is_whole`, for a scale that depends on all the values.
    """
    jax = sys.modules.get("jax")
    if jax is None:
        return [x]
    if hasattr(x, "assign") and isinstance(value := getattr(x, "value", None), jax.Array):
        x = value  # a Keras variable
    if isinstance(x, jax.core.Tracer):
        raise TypeError(f"{label} is being traced; inside jit or grad use Probe.record or tap")
    if not isinstance(x, jax.Array):
        return [x]
    pieces = list({str(shard.index): shard.data for shard in x.addressable_shards}.values())
    if sum(piece.size for piece in pieces) != x.size:
        raise ValueError(
            f"other processes hold part of {label}; scan each of its addressable_shards, or use "
            "Probe.record"
        )
    return [jax.device_get(x)] if is_whole and len(pieces) > 1 else pieces
