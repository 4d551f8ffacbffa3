"""Telling the framework from what probe is given. None is imported until it has been chosen."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from typing import Any

from probe._core.frameworks import JAX, TENSORFLOW, TORCH, framework_of
from probe._keras import keras_parts
from probe._recording.instrument import Instrument

_INSTRUMENTS = {
    TENSORFLOW: ("probe._tf.instrument", "TensorFlowInstrument"),
    JAX: ("probe._jax.instrument", "JaxInstrument"),
    TORCH: ("probe._torch.instrument", "TorchInstrument"),
}


def instrument_for(framework: str | None) -> type[Instrument]:
    if framework is None:
        return Instrument
    if framework not in _INSTRUMENTS:
        raise RuntimeError(
            f"probe records TensorFlow, JAX and PyTorch, not {framework}; for Keras, set "
            "KERAS_BACKEND to tensorflow, jax or torch before importing it"
        )
    module, name = _INSTRUMENTS[framework]
    return getattr(importlib.import_module(module), name)


def of(*given: Any) -> str | None:
    """That of the first model, optimizer or tensor among these, or within them."""
    found = (keras_parts.backend_of(x) or framework_of(x) for x in given if x is not None)
    return next(filter(None, found), None)


def for_plain_arrays() -> str:
    """NumPy's arrays name no framework, and any will do."""
    loaded = [name for name in _INSTRUMENTS if sys.modules.get(name)]
    if usable := loaded or list(filter(importlib.util.find_spec, _INSTRUMENTS)):
        return usable[0]
    raise ModuleNotFoundError("probe.Probe needs a framework: pip install tensorflow, jax or torch")
