"""Which framework an object belongs to. It asks only those that are already imported."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

TENSORFLOW, JAX, TORCH = "tensorflow", "jax", "torch"
_BY_PACKAGE = {
    **dict.fromkeys(("tensorflow", "tf_keras"), TENSORFLOW),
    **dict.fromkeys(("jax", "jaxlib", "flax", "equinox", "optax"), JAX),
    "torch": TORCH,
}


def framework_of(value: Any) -> str | None:
    """That of its class, or failing that of the first item within it that has one."""
    for cls in type(value).__mro__:
        if framework := _BY_PACKAGE.get(str(cls.__module__).partition(".")[0]):
            return framework
    if isinstance(value, Mapping | list | tuple):
        items = value.values() if isinstance(value, Mapping) else value
        return next(filter(None, map(framework_of, items)), None)
    jax = sys.modules.get(JAX)
    return JAX if jax and any(isinstance(x, jax.Array) for x in jax.tree.leaves(value)) else None


def refuse_unless_tensorflow(feature: str, framework: str | None) -> None:
    if framework not in (None, TENSORFLOW):
        raise RuntimeError(f"{feature} works only with TensorFlow for now, not with {framework}")
