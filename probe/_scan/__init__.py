"""probe.scan: the statistics of arrays, wherever they live."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from probe._core import formats, record
from probe._core.frameworks import JAX, framework_of
from probe._core.stats import Stats, stats_from_records
from probe._scan.device import is_on_device, scan_on_device
from probe._scan.host import scan_on_host, stored_values
from probe._scan.shards import pieces_of


def scan(x: Any, *, target: str = "float16", scale: float | str = 1.0) -> Any:
    """Count what a cast of `x * scale` to `target` would lose, and bin the exponents of `x`.

    `x` is a NumPy, JAX or CuPy array, a PyTorch or eager TensorFlow tensor, or a DLPack exporter.
    It gives a `Stats`. A list, dict or JAX tree gives one of the same shape; None stays None.

    `scale="max"` takes each array's largest value to the target's. A block format, such as
    "nvfp4", scales each block along the last axis. With either, `Stats.error` says what is lost.
    """
    if _is_jax_tree(x):
        trees = sys.modules[JAX].tree_util
        found, shape = trees.tree_flatten_with_path(x)
        labels = [f"x{trees.keystr(path)}" for path, _ in found]
        return shape.unflatten(_scan_all([leaf for _, leaf in found], labels, target, scale))
    if isinstance(x, Mapping | list | tuple):
        _refuse_integers(x)
    if isinstance(x, Mapping):
        found = _scan_all(list(x.values()), [f"x[{key!r}]" for key in x], target, scale)
        return dict(zip(x, found, strict=True))
    if isinstance(x, list | tuple):
        return _scan_all(list(x), [f"x[{i}]" for i in range(len(x))], target, scale)
    if x is None:
        raise TypeError("x is None; probe scans floating-point arrays")
    return _scan_all([x], ["x"], target, scale)[0]


def _is_jax_tree(x: Any) -> bool:
    """One that is more than a list or a dict of arrays."""
    if not sys.modules.get(JAX):
        return False
    is_plain = type(x) in (dict, list, tuple)
    children = (x.values() if isinstance(x, dict) else x) if is_plain else [x]
    nodes = [child for child in children if child is not None]
    return not sys.modules[JAX].tree_util.all_leaves(nodes) and framework_of(x) == JAX


def _refuse_integers(items: Any) -> None:
    """A list of variables often holds a counter or a seed."""
    is_dict = isinstance(items, Mapping)
    for key, item in items.items() if is_dict else enumerate(items):
        dtype = getattr(item, "dtype", "")
        if getattr(dtype, "kind", "") == "f":  # NumPy is slow to give a dtype's name
            continue
        if (dtype := str(getattr(dtype, "name", dtype)).removeprefix("torch.")).startswith(
            ("int", "uint", "bool")
        ):
            name = getattr(item, "path", None) or getattr(item, "name", None)
            kept = "{k: v for k, v in x.items() if %s}" if is_dict else "[v for v in x if %s]"
            raise TypeError(
                f"x[{key!r}]{f' ({name})' if name else ''} is {dtype}; probe scans only floats. "
                "To leave it out, scan " + kept % '"float" in str(v.dtype)'
            )


def _scan_all(
    items: list[Any], labels: list[str], target: str, scale: float | str
) -> list[Stats | None]:
    limits = formats.limits(target, scale)
    is_whole = formats.scaled_format(target, scale) is not None
    owners, arrays = [], []
    for i, x in enumerate(items):
        for piece in (
            [] if x is None else pieces_of(stored_values(x, labels[i]), labels[i], is_whole)
        ):
            owners.append(i)
            arrays.append(piece)
    on_device = np.array([is_on_device(array) for array in arrays], bool)
    records, dtypes = np.zeros((len(arrays), record.WIDTH), np.int64), np.zeros(len(arrays), int)
    for group, scanner in ((~on_device, scan_on_host), (on_device, scan_on_device)):
        if at := np.flatnonzero(group).tolist():
            given = [arrays[i] for i in at], [labels[owners[i]] for i in at]
            records[at], dtypes[at] = scanner(*given, limits)
    present, starts = np.unique(np.array(owners, int), return_index=True)
    if len(present) < len(owners):
        records = record.merge(records, starts)
    stats = stats_from_records(records, dtypes[starts].tolist(), target, scale)
    found = dict(zip(present.tolist(), stats, strict=True))
    return [found.get(i) for i in range(len(items))]
