"""The custom op: for eager and graph mode, in the TensorFlow version it was built against."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from types import ModuleType

import tensorflow as tf

from probe._core.native import library_path

_GROUP_BYTES = 4 << 20


@functools.cache
def _library() -> ModuleType:
    version = ".".join(tf.__version__.split(".")[:2])
    path = library_path(f"libprobe_tf_{version}.so")
    if path is None:
        raise RuntimeError(f"it was not built for TensorFlow {version}")
    library = tf.load_op_library(str(path))
    tf.no_gradient("ProbeScan")
    return library


def scan(tensors: Sequence[tf.Tensor], limits: tuple[int, ...], enabled: tf.Tensor) -> tf.Tensor:
    return _library().probe_scan(enabled, list(tensors), limits=list(limits))


def scan_when_ready(
    tensors: Sequence[tf.Tensor], limits: tuple[int, ...], enabled: tf.Tensor
) -> tf.Tensor:
    """An op for every few megabytes, which can run while a CPU still has them in its cache."""
    groups: list[list[tf.Tensor]] = []
    size = _GROUP_BYTES
    for tensor in tensors:
        if size >= _GROUP_BYTES:
            groups.append([])
            size = 0
        groups[-1].append(tensor)
        size += (tensor.shape.num_elements() or 0) * tensor.dtype.size
    records = [scan(group, limits, enabled) for group in groups]
    return records[0] if len(records) == 1 else tf.concat(records, 0)
