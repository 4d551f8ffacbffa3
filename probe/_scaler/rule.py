"""The next loss scale, from the largest gradient and the loss. It runs on the device.

Every size here is in bits: the base-2 logarithm of a scale, of an unscaled gradient or of a loss.
The arithmetic is exact in float32, so every framework and device chooses the same scales.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from probe._scaler.arrays import Arrays

TARGET = 8
"""Where the largest scaled gradient is put. float16 ends at 16, and the rest is for spikes."""
_FORGETTING = 1 / 8
"""A step. Slow enough that a spike which comes back is still expected."""
_SLOWLY = 5 / 1024
"""A step. An overflow costs 4 bits, so a ceiling that is real is met once in 800 steps."""
_HIGHEST_TARGET = 14
"""The largest gradient of long ago should still fit, if that leaves the present ones room."""
_SUDDEN = 10
"""A level that falls by this in one step is that of another loss, and the old one is forgotten."""
_ROOM, _MOST_ROOM = 8, 20
"""How far under the target the scale may be held: as a precaution, and for what has overflowed."""
_CURABLE = 3
"""Overflows in a row. They drop 32 bits, and what outlasts that was not the scale's doing."""
_ZEROS_RISE, _MOST_RISE, _ZEROS_REST = 16, 32, 200.0
"""Gradients that are all zero are sought in such strides, so far, and again after so many steps."""
_NONE = 2000.0
SMALLEST, INFINITE = -126, 128
"""A size under the first is zero, and one that reaches the second is inf or NaN."""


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
    xp: Arrays, scale: Any, memory: Memory, peak: Any, loss: Any, is_narrow: bool = False
) -> tuple[Any, Memory]:
    """`peak` is the largest scaled magnitude, and `loss` the unscaled one. Both are in bits."""
    bits = xp.log2(scale)
    guess = xp.floor(TARGET - loss - memory.over_loss)
    has_size = (loss >= SMALLEST) & (loss < INFINITE)
    held = bits, memory
    seen = _seen(xp, bits, memory, peak - bits, loss, has_size)
    zero = xp.either(has_size, _all_zero(xp, bits, memory, guess, loss), held)
    overflow = xp.either(loss < INFINITE, _overflowed(xp, bits, memory, guess), held)
    bits, memory = xp.either(peak < INFINITE, xp.either(peak >= SMALLEST, seen, zero), overflow)
    lowest, highest = bounds(is_narrow)
    return xp.exp2(xp.minimum(xp.maximum(xp.floor(bits + 0.5), lowest), highest)), memory


def _seen(
    xp: Arrays, bits: Any, old: Memory, now: Any, loss: Any, has_size: Any
) -> tuple[Any, Memory]:
    is_known = old.level > -_NONE
    last = xp.either(is_known, old.last, now)
    spread = old.spread + xp.rounded((xp.minimum(abs(now - last), 4) - old.spread) / 16)
    # Three steps that are far smaller than chance would make them are a change, and not a lull.
    recent = xp.maximum(now, xp.maximum(last, old.before_last)) + 1 + 4 * spread
    level = xp.maximum(now, xp.minimum(old.level - _FORGETTING, recent))
    wanted, failed = xp.floor(TARGET - level), _usual(xp, old)

    # An overflow that the weights' gradients do not account for came from an activation's.
    has_overflowed = old.overflows > 0
    is_unexplained = is_known & has_overflowed & (old.overflows <= _CURABLE) & (failed < wanted + 4)
    lowered = xp.either(old.proven >= failed, xp.maximum(bits, wanted - _ROOM), bits)
    is_sudden = level < old.level - _SUDDEN
    lifted = xp.either(is_sudden, _NONE, xp.minimum(old.ceiling + _SLOWLY, _NONE))
    new = old._replace(
        level=level,
        highest=xp.either(is_sudden, level, xp.maximum(level, old.highest - _SLOWLY)),
        last=now,
        before_last=last,
        spread=spread,
        over_loss=xp.either(has_size, now - loss, old.over_loss),
        ceiling=xp.either(is_unexplained, lowered, lifted),
        proven=xp.either(has_overflowed, bits, xp.maximum(old.proven, bits)),
        overflows=0.0,
        zeros=0.0,
    )
    return _usual(xp, new), new


def _all_zero(xp: Arrays, bits: Any, old: Memory, guess: Any, loss: Any) -> tuple[Any, Memory]:
    """With a loss that is not zero, the gradients may all have underflowed."""
    is_known, has_overflowed = old.level > -_NONE, old.overflows > 0
    # If the search ends in an overflow, they are zero at any scale.
    is_in_vain = has_overflowed & (old.overflows <= _CURABLE) & (old.zeros > 0)
    zeros = xp.either(is_in_vain, -_ZEROS_REST, old.zeros + 1)
    higher = xp.maximum(xp.minimum(bits + _ZEROS_RISE, guess + _MOST_RISE), xp.maximum(guess, bits))
    # A batch or two may be masked, or be answered perfectly.
    has_lasted = ~is_known | (xp.maximum(old.last, old.before_last) < old.level - _ZEROS_RISE)
    sought = xp.either(has_lasted & (zeros > 0), higher, bits)
    fell_too_far = is_known & has_overflowed
    new = old._replace(
        last=-_NONE,
        before_last=old.last,
        over_loss=xp.either(fell_too_far, old.level - loss, old.over_loss),
        overflows=0.0,
        zeros=zeros,
    )
    return xp.either(fell_too_far, xp.maximum(bits, _usual(xp, old)), sought), new


def _overflowed(xp: Arrays, bits: Any, old: Memory, guess: Any) -> tuple[Any, Memory]:
    lower = bits - xp.minimum(4 + 4 * old.overflows * old.overflows, 24)
    # One overflow may be one odd batch, whose loss says nothing of the next.
    trusts_loss = (old.overflows > 0) | ((old.level <= -_NONE) & (old.zeros <= 0))
    new = old._replace(overflows=old.overflows + 1)
    return xp.either(trusts_loss, xp.minimum(lower, guess), lower), new


def _usual(xp: Arrays, memory: Memory) -> Any:
    wanted = TARGET - memory.level
    for_the_past = xp.maximum(_HIGHEST_TARGET - memory.highest, wanted - _ROOM)
    for_overflows = xp.maximum(memory.ceiling, wanted - _MOST_ROOM)
    return xp.floor(xp.minimum(wanted, xp.minimum(for_the_past, for_overflows)))
