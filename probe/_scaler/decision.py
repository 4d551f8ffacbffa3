"""Whether to apply some gradients, and the scale to follow. The same in every framework.

One scaled loss may be applied in several parts. Each is unscaled by the scale that the loss had,
and together they count as one step of the rule.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from probe._scaler import rule
from probe._scaler.arrays import Arrays
from probe._scaler.rule import Memory

FLOAT32_MAX = (2 - 2.0**-23) * 2.0**127


class Step(NamedTuple):
    """The parts that have been applied so far. None have, if `scale` is zero."""

    scale: Any = 0.0
    following: Any = 0.0  # what they left as the optimizer's scale
    peak: Any = 0.0  # these two are in bits
    loss: Any = 0.0
    share: Any = 1.0  # of the step
    skips: Any = 0.0  # 1 if any was skipped
    memory: Memory = Memory()  # as it was before the first

    def flat(self) -> list[Any]:
        return [*self[:-1], *self.memory]

    @classmethod
    def of(cls, flat: Sequence[Any]) -> Step:
        own = len(cls._fields) - 1
        return cls._make([*flat[:own], Memory(*flat[own:])])

    def goes_on(self, scale: Any) -> Any:
        """False too once a checkpoint or the user has set the optimizer's `scale`."""
        return (self.scale > 0) & (self.following == scale)


class Sizes(NamedTuple):
    """The largest magnitudes in one part, each inf if any value is inf or NaN."""

    loss: Any
    scaled: Any
    as_applied: Any = None
    """If what is applied is not just the scaled gradients, unscaled."""


class Decision(NamedTuple):
    applies: Any
    memory: Memory
    step: Step
    """Its `scale` unscales these gradients, and its `following` is the optimizer's next."""


def decide(
    xp: Arrays,
    scale: Any,
    memory: Memory,
    so_far: Step,
    sizes: Sizes,
    *,
    limit: float,
    is_narrow: bool,
    share: float = 1.0,
) -> Decision:
    """`limit` is the most that the gradients' dtypes hold.

    The scale stays as it is until the parts' shares add up to 1.
    """
    start = Step(scale, scale, rule.SMALLEST - 1.0, xp.log2(sizes.loss), share=0.0, memory=memory)
    old: Step = xp.either(so_far.goes_on(scale), so_far, start)
    # Under a scale of 1, unscaling can itself overflow.
    largest = sizes.scaled / old.scale if sizes.as_applied is None else sizes.as_applied
    applies, peak = largest <= min(limit, FLOAT32_MAX), sizes.scaled
    if sizes.as_applied is not None:
        peak = xp.where(applies & (peak > 0), peak, largest * old.scale)
    peak, loss = xp.maximum(xp.log2(peak), old.peak), old.loss
    skips = xp.where(applies, old.skips, 1.0)
    counted = old.memory._replace(
        skips=skips * (old.memory.skips + 1),
        bad_losses=skips * (old.memory.bad_losses + xp.where(loss < rule.INFINITE, 0.0, 1.0)),
    )
    following, memory = rule.next_scale(xp, old.scale, counted, peak, loss, is_narrow)
    done = old.share + share
    if share < 1:
        following, memory = xp.either(done >= 1, (following, memory), (old.scale, old.memory))
    step = old._replace(following=following, peak=peak, share=done, skips=skips)
    return Decision(applies, memory, step)
