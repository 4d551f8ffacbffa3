"""Tapping tensors and modules. The hook is the process's, so a model holds nothing of probe's."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Hashable
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_hook

from probe._core.patching import Patches
from probe._core.roles import Role
from probe._keras import keras_parts
from probe._keras.containers import leaves
from probe._recording.names import TapName
from probe._recording.options import is_tapped
from probe._recording.passes import Label, Passes
from probe._torch import ops, private
from probe._torch.models import Models, parts_of
from probe._torch.tensors import is_float


class Taps:
    """One model's. Its rows go to the next step that any of its `optimizers` takes."""

    def __init__(self, instrument: Any) -> None:
        self._instrument, self._key = instrument, ops.new_key(self)
        self.passes = Passes(instrument.recorder)
        self.optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
        self.labels: dict[str, tuple[Hashable, str]] = {}
        """With a suffix, for each name. A Keras layer's has no settled text yet."""

    @private.only_inlined
    def tap(self, name: str, value: Any, is_training: bool = True) -> Any:
        if torch.compiler._is_exporting_flag:  # in 2.9, is_exporting() is true in any compile
            return value
        if torch.compiler.is_dynamo_compiling():
            return ops.tap(self._key, name, value, is_training, True)
        return self._tap_eagerly(name, value, is_training)

    @torch.compiler.disable
    def _tap_eagerly(self, name: str, value: Any, is_training: bool) -> Any:
        if is_float(value) and not torch.jit.is_tracing():
            with self._instrument.warn.on_failure("record a tap"):
                return ops.tap(self._key, name, value, is_training, False)
        return value

    def forward(self, x: torch.Tensor, name: str, is_training: bool, has_gradient: bool) -> None:
        # A checkpoint computes its block again, in the backward pass.
        if self._instrument.is_recording() and not private.is_in_backward():
            queue = self.passes.queue_for(name, is_training, has_gradient)
            self._write(Role.ACTIVATION, name, queue, x)

    def backward(self, gradient: torch.Tensor, name: str) -> None:
        if self._instrument.is_recording():
            self.passes.note_gradient(name)
            self._write(Role.ACTIVATION_GRADIENT, name, self.passes.queue, gradient)

    def _write(self, role: Role, name: str, queue: int, x: torch.Tensor) -> None:
        instrument = self._instrument
        with instrument.warn.on_failure("record a tap"):
            runs = [*map(instrument.run_for, self.optimizers or ())] or [
                instrument.recorder.tap_run
            ]
            if not instrument.recorder.rings:
                instrument.describe_dtype(runs[0], [x])
            whole = TapName(role, *self.labels.setdefault(name, (Label(name), "")))
            run = runs[0] if len(runs) == 1 else instrument.recorder.tap_run
            x = (writer := instrument.writer).readable(x)
            writer.write_part(run, queue, x.device, (whole,), [writer.operand(x)])


class ModuleTaps:
    def __init__(self) -> None:
        self.tapped: dict[int, tuple[Taps, str]] = {}

    def intercept(self, patches: Patches) -> None:
        # The extra call that it warns of is for a wrapper, which is not tapped.
        warnings.filterwarnings("ignore", r"Using `torch.compile\(module\)` when there are global")
        private.allow_a_program_for_each_block()
        patches.add_hook(register_module_forward_hook, self._after_forward)

    def add(self, models: Models, pattern: Any, taps: Taps) -> None:
        own = {at: model for at, model in models.items() if not keras_parts.backend_of(model)}
        found = dict(parts_of(own))  # a wrapper gives way to the module within it
        for prefix, module in reversed(found.items()):  # a shared module keeps its first path
            path = prefix[:-1] or type(module).__name__
            if (prefix or len(found) == 1) and is_tapped(pattern, path):
                self.tapped[id(module)] = taps, path
                weakref.finalize(module, self.tapped.pop, id(module), None).atexit = False
        if self.tapped:
            torch.compiler.reset()  # what has been compiled so far would not notice the hook

    @private.only_inlined
    def _after_forward(self, module: Any, inputs: Any, outputs: Any) -> Any:
        if id(module) not in self.tapped:
            return None
        taps, path = self.tapped[id(module)]
        if is_float(outputs):
            return taps.tap(path, outputs, module.training)
        for index, x in enumerate([x for _, x in leaves(outputs) if is_float(x)]):
            taps.tap(f"{path}:{index}" if index else path, x, module.training)
        return None
