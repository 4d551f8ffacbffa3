"""Following a training loop by what it calls: autocast, backward, the scaler, clipping and steps.

Gradients are taken at the first call that may change them, so they are scaled and not yet clipped.
A scaler does not call the optimizer for a step that it skips, so its own calls are followed too.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook as after_each_step
from torch.optim.optimizer import register_optimizer_step_pre_hook as before_each_step

from probe._core.patching import Interceptor, Patches, argument
from probe._findings.errors import NumericsError
from probe._scan.torch_values import is_sharded
from probe._torch import optimizers, private
from probe._torch.models import statistics_of, trained_by
from probe._torch.writer import Tensors


class Steps:
    def __init__(self, instrument: Any) -> None:
        self._instrument, self._follows = instrument, instrument.follows_optimizers
        self.dtypes: set[torch.dtype] = set()
        """Those that have been computed in since a run last began."""
        self.scaler: Any = None
        """The one that scaled the last loss to be differentiated."""
        self.is_recorded = False
        """Whether the step under way has ended, so that its update follows its end."""
        self._unscaled: set[int] = set()  # the ids of parameters, like `_recorded`
        self._scaling: Any = None
        self._loss: Any = None
        self._is_loss_spent = True
        self._recorded: set[int] = set()
        self._updates: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        """For each optimizer, what to call after its update. The latest in use comes last."""

    def intercept(self, patches: Patches) -> None:
        def add(owner: Any, name: str, look: Callable[..., None]) -> None:
            patches.add(owner, name, self._observer(look))
            private.only_inlined(getattr(owner, name))

        scaler = torch.amp.GradScaler
        add(torch.autocast, "__enter__", self._autocast)
        add(torch.autograd, "backward", self._backward)
        add(scaler, "scale", self._scale)
        add(scaler, "update", self._update)
        for kind in (scaler, *scaler.__subclasses__()):
            for name in {"unscale_", "step"} & vars(kind).keys():
                add(kind, name, self._unscale)
        if private.CLIPPING.works():  # every way to clip calls it, however that was imported
            add(torch.nn.utils.clip_grad, "_group_tensors_by_device_and_dtype", self._clip)
        if self._follows:
            patches.add(torch.optim.Optimizer, "__init__", torch.compiler.disable(self._make))
            for owner in (torch.optim.Optimizer, torch.nn.Module):  # a loop may give a batch up
                add(owner, "zero_grad", lambda *args, **kwargs: self.take_loss(None))
        if self._follows or self._instrument.options.weights:
            patches.add_hook(before_each_step, self._guarded(self._before_step))
            patches.add_hook(after_each_step, self._guarded(self._after_step))

    def _guarded(self, look: Callable[..., Any]) -> Callable[..., Any]:
        @torch.compiler.disable
        def guarded(*args: Any, **kwargs: Any) -> Any:
            with self._instrument.warn.on_failure("follow a step", but=NumericsError):
                return look(*args, **kwargs)

        return guarded

    def _observer(self, look: Callable[..., None]) -> Interceptor:
        """It sees no call inside a compiled graph. A scaler's never are."""
        guarded = self._guarded(look)

        @private.only_inlined
        def observe(method: Any, /, *args: Any, **kwargs: Any) -> Any:
            if not torch.compiler.is_dynamo_compiling():
                guarded(*args, **kwargs)
            return method(*args, **kwargs)

        return observe

    def _make(self, method: Any, optimizer: Any, /, *args: Any, **kwargs: Any) -> None:
        method(optimizer, *args, **kwargs)
        self._updates[optimizer] = None
        if self._instrument.options.activations:
            self._guarded(self._instrument.tap_models_of)(optimizer)

    def _autocast(self, mode: Any) -> None:
        if mode._enabled and torch.is_grad_enabled():
            self.dtypes.add(mode.fast_dtype)

    def _scale(self, scaler: Any, *args: Any, **kwargs: Any) -> None:
        self._scaling = scaler if scaler.is_enabled() else None

    def _update(self, *args: Any, **kwargs: Any) -> None:
        self._scaling = None
        if self._follows:
            self._unscaled.clear()

    def _backward(self, *args: Any, **kwargs: Any) -> None:
        if private.is_in_backward():  # of a reentrant checkpoint
            return
        self.scaler, self.is_recorded = self._scaling, False
        (self._recorded if self._follows else self._unscaled).clear()
        if not isinstance(loss := argument(args, kwargs, 0, "tensors"), torch.Tensor):
            return
        if not self._instrument.recorder.steps_launched:
            self.dtypes |= private.dtypes_behind(loss)
        if self._follows and loss.numel() == 1:
            # A copy, since a loop may go on to change its loss in place.
            so_far = torch.zeros((), device="cpu") if self._is_loss_spent else self._loss
            loss = (loss.to_local() if is_sharded(loss) else loss).detach().reshape(())
            self._loss, self._is_loss_spent = so_far + loss, False

    def take_loss(self, scale: Any) -> Any:
        """The sum of what was differentiated. Optimizers that share a backward pass share it."""
        self._is_loss_spent = True
        return self._loss if self._loss is None or scale is None else self._loss / scale

    def _unscale(self, scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        if scaler.is_enabled():
            self._record(optimizer, scaler)
            self._unscaled.update(map(id, trained_by(optimizer)))

    def _clip(self, lists: Any, *args: Any, **kwargs: Any) -> None:
        given, instrument = set(map(id, lists[0])), self._instrument
        if not self._follows:
            return instrument.recorder.describe(instrument.recorder.tap_run, clips_gradients=True)
        for optimizer in reversed(list(self._updates)):  # an earlier one may have been given up
            if any(id(p.grad) in given for p in trained_by(optimizer)):
                if self._recorded.isdisjoint(map(id, trained_by(optimizer))):
                    self._record(optimizer, self._scaling)
                if (run := instrument.run_of(optimizer)) is not None:
                    instrument.recorder.describe(run, clips_gradients=True)
        return None

    def _record(self, optimizer: Any, scaler: Any) -> None:
        ids = set(map(id, trained_by(optimizer))) if self._follows else set()
        if not ids <= self._recorded | self._unscaled:
            self._recorded |= ids
            run, scale = self._instrument.run_for(optimizer), scaler and private.scale_of(scaler)
            gradients = self.scaled_gradients(self._instrument.trained(run, optimizer), scale)
            self._instrument.end_step(run, gradients, self.take_loss(scale), scale, bool(scaler))

    def scaled_gradients(self, parameters: Tensors, scale: Any) -> dict[str, Any]:
        """A scale is a power of two, so a gradient that has been unscaled can be put back."""
        undone = self._unscaled if scale is not None else ()
        return {
            path: p.grad * scale if undone and p.grad is not None and id(p) in undone else p.grad
            for path, p in parameters.items()
        }

    def _keep_weights(self, optimizer: Any) -> Callable[[], None] | None:
        instrument = self._instrument
        run = instrument.run_for(optimizer) if self._follows else instrument.recorder.tap_run
        ours = instrument.listed(None) if not self._follows else None
        if ours and set(map(id, ours.values())).isdisjoint(map(id, trained_by(optimizer))):
            return None
        trained = instrument.trained(run, optimizer)
        statistics = statistics_of(instrument.owners(run, ()))
        return optimizers.keep_weights(
            instrument, run, trained, lambda: (statistics, optimizers.slots_of(optimizer, trained))
        )

    def _before_step(self, optimizer: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        closure = argument(args, kwargs, 1, "closure")
        if not callable(closure):
            self._record(optimizer, None)
        if self._instrument.options.weights:
            self._updates[optimizer] = self._keep_weights(optimizer)
        if not (callable(closure) and self._follows):
            return None

        @functools.wraps(closure, updated=())
        def recording(*args: Any, **kwargs: Any) -> Any:
            loss = closure(*args, **kwargs)
            self._guarded(self._record)(optimizer, None)
            return loss

        if "closure" in kwargs:
            return args, {**kwargs, "closure": recording}
        return (optimizer, recording, *args[2:]), kwargs

    def _after_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        self._recorded.difference_update(map(id, trained_by(optimizer)))
        if after_update := self._updates.pop(optimizer, None):
            after_update()
        self._updates[optimizer] = None
