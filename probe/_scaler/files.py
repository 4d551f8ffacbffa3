"""Keeping what only probe's scaler has in Keras's files, where Keras's own will pass it by."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import numpy as np


def saved_apart(package: ModuleType, variables: Sequence[Any]) -> Any:
    """As an optimizer's attribute, it gets a group of its own in a .keras or .weights.h5 file."""
    return _group_class(package)(variables)


@functools.cache
def _group_class(package: ModuleType) -> type:
    # Of the public classes whose objects Keras looks into as it saves, a loss has the least in it.
    class Group(package.losses.Loss):  # type: ignore[name-defined]
        def __init__(self, variables: Sequence[Any]) -> None:
            super().__init__(name="loss_scale")
            self._variables = lambda: variables

        def save_own_variables(self, store: Any) -> None:
            for index, variable in enumerate(self._variables()):
                store[str(index)] = variable.numpy()

        def load_own_variables(self, store: Any) -> None:
            for index, variable in enumerate(self._variables()):
                if str(index) in list(store.keys()):
                    load(variable, store[str(index)])

    return Group


def load(variable: Any, saved: Any) -> None:
    variable.assign(np.asarray(saved, getattr(variable.dtype, "name", variable.dtype)))
