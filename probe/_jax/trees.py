"""Naming the arrays in a tree by their key paths."""

from __future__ import annotations

from typing import Any

import jax

from probe._core.formats import SOURCES, dtype_code

_FLAX_BOXES = ("Variable", "VariableState", "AxisMetadata")
_FLOATS = {source.name for source in SOURCES}


def is_float_array(value: Any) -> bool:
    return getattr(getattr(value, "dtype", None), "name", None) in _FLOATS


def checked(value: Any, label: str) -> Any:
    if isinstance(value, float):
        return value
    if not hasattr(value, "dtype"):
        raise TypeError(f"{label} is a {type(value).__name__}, not an array")
    dtype_code(value.dtype.name, label)
    return value


def change(old: Any, new: Any) -> Any:
    """Of a weight as it is stored. On a GPU, XLA would keep the bits that a narrow dtype drops."""
    return (jax.lax.optimization_barrier(new) if new.dtype.itemsize < 4 else new) - old


def leaves(tree: Any) -> list[tuple[str, Any]]:
    """Each with its path. The box that Flax puts round an array adds nothing to that."""
    found = jax.tree.leaves_with_path(tree, is_leaf=_is_flax_box)
    return [
        (jax.tree_util.keystr(path, simple=True, separator="/") or "0", leaf)
        for path, node in found
        for leaf in jax.tree.leaves(node)
    ]


def gradients_in(tree: Any) -> list[tuple[str, Any]]:
    """Without what JAX gives for an integer, and the scales that Flax's float8 passes as such."""
    return [
        (path, leaf)
        for path, leaf in leaves(tree)
        if getattr(leaf, "dtype", None) != jax.dtypes.float0
        and "_overwrite_with_gradient" not in path.split("/")
    ]


def _is_flax_box(node: Any) -> bool:
    kinds = type(node).__mro__
    return any(c.__name__ in _FLAX_BOXES and c.__module__.startswith("flax.") for c in kinds)
