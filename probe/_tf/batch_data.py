"""A step's arguments as a copy to keep, as data to store, and from that data again."""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from probe._storage.batch import Composite, Record, as_record, instance, mapped
from probe._tf.private import functions
from probe._tf.private.call_log import batch_leaves, bytes_of, is_composite

_SCALARS = (type(None), np.generic, int, float, complex, str, bytes, bytearray)


def none_if_optional(leaf: Any) -> Any:
    """Keras passes None through `tf.data` as an Optional."""
    return None if isinstance(leaf, tf.experimental.Optional) else leaf


def map_leaves(convert: Callable[[Any], Any], item: Any) -> Any:
    """Unlike `tf.nest`, it looks inside objects, and runs no constructor of the user's."""
    if _is_array(item):
        return convert(item)
    found = mapped(_record(item) or item, functools.partial(map_leaves, convert))
    if isinstance(found, Record):
        return instance(type(item), found)
    return convert(item) if found is NotImplemented else found


def kept_copy(item: Any) -> tuple[Any, int]:
    """With its size in bytes. A loader may use its memory again."""
    sizes = []

    def keep(leaf: Any) -> Any:
        sizes.append(_size(leaf))
        is_mutable = isinstance(leaf, np.ndarray | bytearray) or _is_table(leaf)
        return leaf.copy() if is_mutable else leaf

    return map_leaves(keep, item), sum(sizes)


def _is_table(item: Any) -> bool:
    return type(item).__module__.partition(".")[0] in ("pandas", "scipy") and hasattr(item, "shape")


def _is_array(item: Any) -> bool:
    return isinstance(item, np.ndarray | tf.Tensor) or is_composite(item) or _is_table(item)


def _size(leaf: Any) -> int:
    if _is_table(leaf):
        is_sparse = hasattr(type(leaf), "tocoo")
        return leaf.nnz * (leaf.dtype.itemsize + 8) if is_sparse else sys.getsizeof(leaf)
    return sum(map(bytes_of, batch_leaves(leaf))) if _is_array(leaf) else sys.getsizeof(leaf)


def _record(item: Any) -> Record | None:
    def is_data(attributes: dict[str, Any]) -> bool:
        values = list(attributes.values())
        return any(map(_is_array, values)) and all(
            _is_array(leaf) or isinstance(leaf, _SCALARS) for leaf in tf.nest.flatten(values)
        )

    return None if _is_array(item) else as_record(item, is_data)


def as_data(item: Any) -> Any:
    """What is not data, such as a model or an iterator, becomes None."""
    if isinstance(item, np.ndarray) and item.dtype == object:
        return np.fromiter(map(as_data, item.flat), object, item.size).reshape(item.shape)
    if is_composite(item):
        parts = tf.nest.flatten(item, expand_composites=True)
        return Composite("tensorflow", functions.serialized_spec(item), as_data(parts))
    if (found := mapped(_record(item) or item, as_data)) is not NotImplemented:
        return found
    if isinstance(item, _SCALARS):
        return item
    if found := _of_another_library(item):
        return found
    dtype = getattr(item, "dtype", None)
    if isinstance(dtype, tf.DType) and dtype in (tf.resource, tf.variant):
        return None
    if isinstance(dtype, tf.DType):
        return np.array(item.numpy(), object if dtype == tf.string else None)
    array = np.asarray(item) if hasattr(item, "__array__") else None
    return as_data(array) if array is not None and array.dtype == object else array


def _of_another_library(item: Any) -> Composite | None:
    library, kind = type(item).__module__.partition(".")[0], type(item).__name__
    if library == "scipy" and hasattr(item, "tocoo"):
        parts = item.tocoo()
        return Composite("scipy", [kind, item.shape], [parts.data, parts.row, parts.col])
    if library == "pandas" and kind == "DataFrame":
        columns = [np.asarray(item.iloc[:, i]) for i in range(item.shape[1])]
        return Composite("frame", as_data([list(item.columns), item.index]), as_data(columns))
    return None


def from_parts(saved: Composite) -> Any:
    if saved.kind == "scipy":
        (kind, shape), (data, *where) = saved.spec, saved.parts
        sparse = importlib.import_module("scipy.sparse")
        make = sparse.coo_matrix if kind.endswith("matrix") else sparse.coo_array
        return make((data, tuple(where)), shape).asformat(kind[:3])
    if saved.kind == "frame":
        (columns, index), pandas = saved.spec, importlib.import_module("pandas")
        return pandas.DataFrame(dict(enumerate(saved.parts)), index).set_axis(columns, axis=1)
    parts = [tf.constant(part, tf.string if part.dtype == object else None) for part in saved.parts]
    return tf.nest.pack_sequence_as(
        functions.parsed_spec(saved.spec), parts, expand_composites=True
    )
