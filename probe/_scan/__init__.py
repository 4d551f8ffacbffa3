"""probe.scan: the statistics of arrays, wherever they live."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from probe._core import formats
from probe._core.stats import Stats, stats_from_records
from probe._scan.device import is_on_device, scan_on_device
from probe._scan.host import scan_on_host, stored_values


def scan(x: Any, *, target: str = "float16", scale: float = 1.0) -> Any:
    """Count what a cast of `x * scale` to `target` would lose, and bin the exponents of `x`.

    `x` is a NumPy or CuPy array, an eager TensorFlow tensor or a DLPack exporter, and gives a
    `Stats`. A list or dict of them gives a list or dict; None in one stays None.
    """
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


def _refuse_integers(items: Any) -> None:
    """A list of variables often holds a counter or a seed."""
    is_dict = isinstance(items, Mapping)
    for key, item in items.items() if is_dict else enumerate(items):
        dtype = getattr(item, "dtype", "")
        if getattr(dtype, "kind", "") == "f":  # NumPy is slow to give a dtype's name
            continue
        if (dtype := str(getattr(dtype, "name", dtype))).startswith(("int", "uint", "bool")):
            name = getattr(item, "path", None) or getattr(item, "name", None)
            kept = "{k: v for k, v in x.items() if %s}" if is_dict else "[v for v in x if %s]"
            raise TypeError(
                f"x[{key!r}]{f' ({name})' if name else ''} is {dtype}; probe scans only floats. "
                "To leave it out, scan " + kept % '"float" in str(v.dtype)'
            )


def _scan_all(items: list[Any], labels: list[str], target: str, scale: float) -> list[Stats | None]:
    limits = formats.limits(target, scale)
    arrays = {i: stored_values(x, labels[i]) for i, x in enumerate(items) if x is not None}
    on_device = {i for i, array in arrays.items() if is_on_device(array)}
    found: dict[int, Stats] = {}
    for group, scanner in ((arrays.keys() - on_device, scan_on_host), (on_device, scan_on_device)):
        if indices := sorted(group):
            records, dtypes = scanner(
                [arrays[i] for i in indices], [labels[i] for i in indices], limits
            )
            stats = stats_from_records(records, dtypes, target, float(scale))
            found.update(zip(indices, stats, strict=True))
    return [found.get(i) for i in range(len(items))]
