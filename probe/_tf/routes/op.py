"""The custom op: for eager and graph mode, in the TensorFlow version it was built against."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from types import ModuleType

import tensorflow as tf

from probe._core.native import library_path
from probe._tf.private.ordering import only_reads


@functools.cache
def _library() -> ModuleType:
    version = ".".join(tf.__version__.split(".")[:2])
    path = library_path(f"libprobe_tf_{version}.so")
    if path is None:
        raise RuntimeError(f"it was not built for TensorFlow {version}")
    return tf.load_op_library(str(path))


def record(site: int, turn: tf.Tensor, operands: Sequence[tf.Tensor]) -> tf.Operation | None:
    return _library().probe_record(turn, operands, site=site)


def measure(
    site: int, turn: tf.Tensor, tensors: Sequence[tf.Tensor], extras: Sequence[tf.Tensor]
) -> tf.Tensor:
    return _library().probe_measure(turn, [*tensors, *extras], site=site, tensors=len(tensors))


def peaks(tensors: Sequence[tf.Tensor]) -> tf.Tensor:
    return _library().probe_peaks(tensors)


def keep(site: int, turn: tf.Tensor, updated: Sequence[tf.Tensor]) -> tf.Tensor:
    kept = _library().probe_keep(turn, updated, site=site)
    if not tf.executing_eagerly():
        only_reads(kept.op, len(updated))
    return kept


def record_state(
    site: int, turn: tf.Tensor, variables: Sequence[tf.Tensor], kept: tf.Tensor, updated: int
) -> tf.Operation | None:
    done = _library().probe_record_state(turn, variables, kept, updated=updated, site=site)
    if done is not None:
        only_reads(done, len(variables))
    return done
