"""One step of loss scaling on Keras's PyTorch backend.

Python must know whether to call the optimizer, so a step waits for the device once, as it does
with Keras's scaler. The rule then runs on the host.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from probe._core.warn import WarnOnce
from probe._scaler.arrays import Arrays
from probe._scaler.decision import Sizes, Step, decide
from probe._scaler.rule import Memory
from probe._scaler.stall import warn_if_stalled
from probe._scan.torch_values import stored

ARRAYS = Arrays(
    lambda condition, a, b: np.where(condition, a, b).astype(np.float32),
    np.minimum,
    np.maximum,
    np.floor,
    lambda x: np.asarray(x, np.float32).view(np.uint32).astype(np.float32),
    lambda x: np.asarray(x).astype(np.uint32).view(np.float32),
)


class Scaler:
    """Its variables are Keras's."""

    def __init__(self, scale: Any, memory: Any, counter: Any, growth_steps: int) -> None:
        self._state, self._growth_steps = (scale, counter, memory), growth_steps
        self._step, self._warn = Step(), WarnOnce()
        self._loss: Any = None
        self._has_losses = self._is_narrow = False

    @torch.compiler.disable
    def note_loss(self, loss: Any) -> None:
        size = stored(torch.as_tensor(getattr(loss, "value", loss))).abs()
        self._is_narrow, self._has_losses = size.dtype == torch.float16, True
        if self._is_narrow:  # its sum can overflow though the gradients would fit
            size = size.clamp(max=torch.finfo(size.dtype).max)
        self._loss = size.sum(dtype=torch.float32)

    @torch.compiler.disable
    @torch.no_grad()
    def apply(self, inner: Any, grads: Sequence[Any], variables: Sequence[Any]) -> None:
        # A float8 layer passes its own scales as gradients, which the loss scale never touched.
        is_scaled = [not getattr(v, "overwrite_with_gradient", False) for v in variables]
        pairs = [
            (g if g is None else torch.as_tensor(g), s)
            for g, s in zip(grads, is_scaled, strict=True)
        ]
        scaled, others = (
            [g for g, s in pairs if g is not None and s is kind] for kind in (True, False)
        )
        dtypes = {g.dtype for g in (*scaled, *others)}
        loss, self._loss = self._loss, None
        if loss is not None or (not self._has_losses and self._step.share >= 1):
            self._step = Step()
        # With no loss to go by, a step ends once all the variables have had their gradients.
        share = len(scaled + others) / len(inner._trainable_variables)
        size, peak, other_peak, scale, counter, *memory = self._read(loss, scaled, others)
        with np.errstate(all="ignore"):
            used = self._step.scale if self._step.goes_on(scale) else scale
            applies, remembered, self._step = decide(
                ARRAYS,
                scale,
                Memory(*memory),
                self._step,
                Sizes(size, peak, max(other_peak, peak / used) if others else None),
                limit=min((torch.finfo(dtype).max for dtype in dtypes), default=math.inf),
                is_narrow=self._is_narrow or torch.float16 in dtypes,
                share=1.0 if self._has_losses else math.ceil(share * 2**20) / 2**20,
            )
        if applies:
            inverse = 1 / float(self._step.scale)
            inner.apply([g * inverse if s and g is not None else g for g, s in pairs], variables)
        count = counter + 1 if applies and counter + 1 < self._growth_steps else 0
        for variable, value in zip(
            self._state, (self._step.following, count, remembered), strict=True
        ):
            variable.assign(np.asarray(value, variable.dtype))
        warn_if_stalled(self._warn, remembered)

    def _read(self, loss: Any, *groups: list[torch.Tensor]) -> np.ndarray:
        """The loss, each group's largest magnitude, and then the state, in one copy to the host."""
        state = [variable.value.float().reshape(-1) for variable in self._state]
        state = [x.to_local() if hasattr(x, "to_local") else x for x in state]
        sizes = [torch.ones(()) if loss is None else loss, *map(_peak, groups)]
        joined = torch.stack([size.to(state[0].device) for size in sizes])
        joined = joined.nan_to_num(math.inf, math.inf)
        if dist.is_available() and dist.is_initialized():  # the ranks must choose one scale
            dist.all_reduce(joined, dist.ReduceOp.MAX)
        return torch.cat([joined, *state]).cpu().numpy()


def _peak(gradients: list[torch.Tensor]) -> torch.Tensor:
    values = [x for x in map(stored, gradients) if x.numel()] or [torch.zeros(())]
    return torch.stack([peak.float() for peak in torch._foreach_norm(values, math.inf)]).max()
