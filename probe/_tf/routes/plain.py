"""Plain TensorFlow ops: exact on any device and version, but slow."""

from __future__ import annotations

import math
from collections.abc import Sequence

import tensorflow as tf

from probe._core import formats, record

Limits = Sequence[int | tf.Tensor]

_INTEGERS = {2: tf.int16, 4: tf.int32, 8: tf.int64}
# Temporaries take tens of bytes for each value, so a larger tensor is scanned in slices.
_SLICE = 1 << 24


def scan(tensors: Sequence[tf.Tensor], limits: Limits) -> tf.Tensor:
    return tf.stack([_scan_one(tensor, limits) for tensor in tensors])


def peaks(tensors: Sequence[tf.Tensor]) -> tf.Tensor:
    def peak(tensor: tf.Tensor) -> tf.Tensor:
        # Devices differ on whether a maximum keeps a NaN.
        sizes = tf.where(
            tf.math.is_nan(tensor), tf.constant(math.inf, tensor.dtype), tf.abs(tensor)
        )
        return tf.cast(tf.reduce_max(sizes), tf.float64)

    return tf.maximum(tf.stack(list(map(peak, tensors))), 0)


def _scan_one(tensor: tf.Tensor, limits: Limits) -> tf.Tensor:
    code = formats.dtype_code(tensor.dtype.name, "a tensor")
    source, thresholds = formats.SOURCES[code], limits[3 * code : 3 * code + 3]
    bits = tf.reshape(tf.bitcast(tensor, _INTEGERS[tensor.dtype.size]), [-1])
    size = bits.shape[0]
    if size is None or size <= _SLICE:
        return _record(bits, source, thresholds)

    def add_slice(start: tf.Tensor, total: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        part = _record(tf.slice(bits, [start], tf.constant([_SLICE], tf.int64)), source, thresholds)
        return start + _SLICE, _merge(total, part)

    whole = size - size % _SLICE
    rest = _record(bits[tf.constant(whole, tf.int64) :], source, thresholds)
    start = tf.constant(0, tf.int64)
    return tf.while_loop(lambda at, _: at < whole, add_slice, (start, rest), parallel_iterations=1)[
        1
    ]


def _merge(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
    squares = tf.bitcast(tf.bitcast(a, tf.float64) + tf.bitcast(b, tf.float64), tf.int64)
    field = tf.range(record.WIDTH, dtype=tf.int64)
    return tf.where(
        field < record.MIN_KEY, a + b, tf.where(field < record.SQUARES, tf.maximum(a, b), squares)
    )


def _record(bits: tf.Tensor, source: formats.Format, thresholds: Limits) -> tf.Tensor:
    magnitude = tf.bitwise.bitwise_and(tf.cast(bits, tf.int64), _int64(bits.dtype.max))
    infinity = formats.infinity_magnitude(source)
    is_live = (magnitude > 0) & (magnitude < infinity)
    live = tf.where(is_live, magnitude, _int64(0))
    is_zero, is_inf = tf.equal(magnitude, 0), tf.equal(magnitude, infinity)
    other = tf.where(is_zero, _int64(record.ZEROS), record.NANS + tf.cast(is_inf, tf.int64))
    field = tf.where(is_live, _bins(live, source), other)
    # GPUs have no int64 segment sum; float64 counts exactly to 2^53.
    ones = tf.ones_like(field, tf.float64)
    counts = tf.cast(tf.math.unsorted_segment_sum(ones, field, record.INFS + 1), tf.int64)
    histogram, special = counts[: record.BINS], counts[record.ZEROS :]
    nonzero, normal, overflow = (tf.reduce_sum(tf.cast(live >= t, tf.int64)) for t in thresholds)
    keys = tf.where(is_live, _int64(record.MIN_KEY_BASE) - live, _int64(0)), live
    outcomes = [overflow, tf.reduce_sum(histogram) - nonzero, nonzero - normal]
    extremes = [tf.maximum(tf.reduce_max(key), 0) for key in keys]
    size = tf.reduce_sum(counts, keepdims=True)
    return tf.concat(
        [
            histogram,
            size,
            special,
            tf.stack(outcomes + extremes),
            _squares(live, source),
            _int64([0]),
        ],
        0,
    )


def _squares(magnitude: tf.Tensor, source: formats.Format) -> tf.Tensor:
    """Built from the bits, because TensorFlow reads a subnormal as zero."""
    bits, shift = _int64(source.mantissa_bits), record.SQUARES_SHIFT
    steps = tf.maximum(tf.bitwise.right_shift(magnitude, bits) - 1, 0)
    mantissa = tf.cast(magnitude - tf.bitwise.left_shift(steps, bits), tf.float64)
    exponent = steps + (source.min_exponent - source.mantissa_bits)

    def total(counts: tf.Tensor | None, shift: int) -> tf.Tensor:
        power = tf.bitcast(tf.bitwise.left_shift(exponent + (shift + 1023), _int64(52)), tf.float64)
        squares = tf.square(mantissa * power)
        return tf.reduce_sum(
            squares if counts is None else tf.where(counts, squares, tf.zeros([], tf.float64))
        )

    if source.max_exponent < shift // 2:
        sums = [total(None, 0), *[tf.zeros([], tf.float64)] * 2]
    else:
        is_tiny, is_huge = exponent < -shift // 2, exponent > shift // 2
        sums = [total(~is_tiny & ~is_huge, 0), total(is_tiny, shift), total(is_huge, -shift)]
    return tf.bitcast(tf.stack(sums), tf.int64)


def _bins(magnitude: tf.Tensor, source: formats.Format) -> tf.Tensor:
    field = tf.bitwise.right_shift(magnitude, _int64(source.mantissa_bits))
    exponent = field + (source.min_exponent - 1)
    if source.min_exponent > record.EXPONENTS[0]:
        # A subnormal's exponent is that of its mantissa, read as an integer.
        as_float = tf.bitcast(tf.cast(magnitude, tf.float64), tf.int64)
        highest_bit = tf.bitwise.right_shift(as_float, _int64(52)) - 1023
        lowest = source.min_exponent - source.mantissa_bits
        exponent = tf.where(field > 0, exponent, highest_bit + lowest)
    return tf.minimum(tf.maximum(exponent - int(record.EXPONENTS[0]), 0), record.BINS - 1)


def _int64(value: int | list[int]) -> tf.Tensor:
    return tf.constant(value, tf.int64)
