"""Saying why, once, when step after step is skipped."""

from __future__ import annotations

from probe._core.warn import WarnOnce
from probe._scaler.rule import Memory

STALL_STEPS = 64


def warn_if_stalled(warn: WarnOnce, memory: Memory, advice: str = "") -> None:
    if memory.skips < STALL_STEPS:
        return
    if 2 * memory.bad_losses > memory.skips:
        why = (
            "The loss is inf or NaN, and no loss scale mends that: check the inputs, the weights, "
            "and any log, sqrt or division."
        )
    else:
        why = (
            "The gradients are inf or NaN at every loss scale: look for an infinite derivative "
            "(sqrt, log or a division at zero), or for NaN in the inputs."
        )
    stall = f"the loss scaler has skipped the last {memory.skips:,.0f} steps"
    warn("stall", f"{stall}, so nothing is being learnt. {why} {advice}".strip())
