"""The next loss scale, from the largest gradient and the loss. It runs on the device.

Every size here is in bits: the base-2 logarithm of a scale, of an unscaled gradient or of a loss.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import tensorflow as tf

TARGET = 8
"""Where the largest scaled gradient is put. float16 ends at 16, and the rest is for spikes."""
_FORGETTING = 1 / 8
"""A step. Slow enough that a spike which comes back is still expected."""
_SLOWLY = 1 / 200
"""A step. An overflow costs 4 bits, so a ceiling that is real is met once in 800 steps."""
_HIGHEST_TARGET = 14
"""The largest gradient of long ago should still fit, if that leaves the present ones room."""
_SUDDEN = 10
"""A level that falls by this in one step is that of another loss, and the old one is forgotten."""
_ROOM, _MOST_ROOM = 8, 20
"""How far under the target the scale may be held: as a precaution, and for what has overflowed."""
_CURABLE = 3
"""Overflows in a row. They drop 32 bits, and what outlasts that was not the scale's doing."""
_ZEROS_RISE, _MOST_RISE, _ZEROS_REST = 16, 32, 200
"""Gradients that are all zero are sought in such strides, so far, and again after so many steps."""
_NONE = 2000.0


class Memory(NamedTuple):
    level: Any = -_NONE  # the largest gradient of recent steps
    highest: Any = -_NONE  # and of many more: the loss's own gradient can stay as others fade
    last: Any = -_NONE
    before_last: Any = -_NONE
    spread: Any = 1.0  # by how much the largest gradient changes from step to step
    over_loss: Any = 0.0  # the largest gradient less the loss, to guess one that cannot be seen
    ceiling: Any = _NONE  # on the scale: activations' gradients can overflow before weights' do
    proven: Any = -_NONE  # the highest scale that has worked since the last overflow
    overflows: Any = 0.0  # these four count steps in a row
    zeros: Any = 0.0
    skips: Any = 0.0
    bad_losses: Any = 0.0


def bounds(is_narrow: bool) -> tuple[int, int]:
    """`is_narrow` if the scale or its inverse is cast to float16: for such a loss or variable."""
    return (-15, 15) if is_narrow else (-60, 100)


def next_scale(
    scale: tf.Tensor,
    memory: Memory,
    peak: tf.Tensor,
    loss: tf.Tensor,
    is_narrow: bool = False,
) -> tuple[tf.Tensor, Memory]:
    """`peak` is the largest scaled magnitude, and `loss` the unscaled one. All are float64."""
    bits, loss_bits = _log2(scale), _log2(loss)
    guess = tf.floor(TARGET - loss_bits - memory.over_loss)
    has_size = (loss > 0) & (loss < math.inf)
    held = bits, memory
    seen = _seen(bits, memory, _log2(peak) - bits, loss_bits, has_size)
    zero = _either(has_size, _all_zero(bits, memory, guess, loss_bits), held)
    overflow = _either(loss < math.inf, _overflowed(bits, memory, guess), held)
    bits, memory = _either(peak < math.inf, _either(peak > 0, seen, zero), overflow)
    return _exp2(tf.clip_by_value(tf.round(bits), *map(float, bounds(is_narrow)))), memory


def _seen(bits: Any, old: Memory, now: Any, loss_bits: Any, has_size: Any) -> tuple[Any, Memory]:
    is_known = old.level > -_NONE
    last = _either(is_known, old.last, now)
    spread = old.spread + (tf.minimum(tf.abs(now - last), 4) - old.spread) / 16
    # Three steps that are far smaller than chance would make them are a change, and not a lull.
    recent = tf.maximum(now, tf.maximum(last, old.before_last)) + 1 + 4 * spread
    level = tf.maximum(now, tf.minimum(old.level - _FORGETTING, recent))
    wanted, failed = tf.floor(TARGET - level), _usual(old)

    # An overflow that the weights' gradients do not account for came from an activation's.
    has_overflowed = old.overflows > 0
    is_unexplained = is_known & has_overflowed & (old.overflows <= _CURABLE) & (failed < wanted + 4)
    lowered = _either(old.proven >= failed, tf.maximum(bits, wanted - _ROOM), bits)
    is_sudden = level < old.level - _SUDDEN
    lifted = _either(is_sudden, _NONE, old.ceiling + _SLOWLY)
    new = old._replace(
        level=level,
        highest=_either(is_sudden, level, tf.maximum(level, old.highest - _SLOWLY)),
        last=now,
        before_last=last,
        spread=spread,
        over_loss=_either(has_size, now - loss_bits, old.over_loss),
        ceiling=_either(is_unexplained, lowered, lifted),
        proven=_either(has_overflowed, bits, tf.maximum(old.proven, bits)),
        overflows=0.0,
        zeros=0.0,
    )
    return _usual(new), new


def _all_zero(bits: Any, old: Memory, guess: Any, loss_bits: Any) -> tuple[Any, Memory]:
    """With a loss that is not zero, the gradients may all have underflowed."""
    is_known, has_overflowed = old.level > -_NONE, old.overflows > 0
    # If the search ends in an overflow, they are zero at any scale.
    is_in_vain = has_overflowed & (old.overflows <= _CURABLE) & (old.zeros > 0)
    zeros = _either(is_in_vain, -_ZEROS_REST, old.zeros + 1)
    higher = tf.maximum(tf.minimum(bits + _ZEROS_RISE, guess + _MOST_RISE), tf.maximum(guess, bits))
    # A batch or two may be masked, or be answered perfectly.
    has_lasted = ~is_known | (tf.maximum(old.last, old.before_last) < old.level - _ZEROS_RISE)
    sought = _either(has_lasted & (zeros > 0), higher, bits)
    fell_too_far = is_known & has_overflowed
    new = old._replace(
        last=-_NONE,
        before_last=old.last,
        over_loss=_either(fell_too_far, old.level - loss_bits, old.over_loss),
        overflows=0.0,
        zeros=zeros,
    )
    return _either(fell_too_far, tf.maximum(bits, _usual(old)), sought), new


def _overflowed(bits: Any, old: Memory, guess: Any) -> tuple[Any, Memory]:
    lower = bits - tf.minimum(4 + 4 * old.overflows * old.overflows, 24)
    # One overflow may be one odd batch, whose loss says nothing of the next.
    trusts_loss = (old.overflows > 0) | ((old.level <= -_NONE) & (old.zeros <= 0))
    new = old._replace(overflows=old.overflows + 1)
    return _either(trusts_loss, tf.minimum(lower, guess), lower), new


def _usual(memory: Memory) -> Any:
    wanted = TARGET - memory.level
    for_the_past = tf.maximum(_HIGHEST_TARGET - memory.highest, wanted - _ROOM)
    for_overflows = tf.maximum(memory.ceiling, wanted - _MOST_ROOM)
    return tf.floor(tf.minimum(wanted, tf.minimum(for_the_past, for_overflows)))


def _either(condition: tf.Tensor, this: Any, that: Any) -> Any:
    """Not a cond, for which a GPU would wait on the host."""

    def choose(a: Any, b: Any) -> Any:
        return a if a is b else tf.where(condition, tf.cast(a, tf.float64), tf.cast(b, tf.float64))

    return tf.nest.map_structure(choose, this, that)


# Through a float64's bits, so that powers of two are exact, and all devices agree.
def _log2(size: tf.Tensor) -> tf.Tensor:
    return tf.cast(tf.bitcast(size, tf.int64), tf.float64) * 2.0**-52 - 1023


def _exp2(bits: tf.Tensor) -> tf.Tensor:
    return tf.bitcast(tf.cast((bits + 1023) * 2.0**52, tf.int64), tf.float64)
