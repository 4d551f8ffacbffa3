"""Failure: the first step that harmed a run."""

from __future__ import annotations

import functools
import importlib
from typing import Any

from probe._storage.batch import Composite, built
from probe._storage.failure import SavedStep


class Failure:
    """Get one from `Run.failure`."""

    step: int

    def __init__(self, saved: SavedStep) -> None:
        self.step, self._saved = saved.step, saved

    @functools.cached_property
    def batch(self) -> tuple[Any, ...]:
        """The step's arguments, nested as they were given. A dense tensor is a NumPy array."""
        return built(self._saved.batch, _composite)

    @functools.cached_property
    def keywords(self) -> dict[str, Any]:
        """Those of its arguments that can only be given by name."""
        return built(self._saved.keywords or {}, _composite)

    def restore(self, model: Any, optimizer: Any = None) -> None:
        """Set the variables, statistics and seeds to what they were just before the step."""
        owners = importlib.import_module("probe._tf.owners")  # the rest needs no TensorFlow
        owners.restore(self._saved, model, optimizer)

    def __repr__(self) -> str:
        return f"<Failure at step {self.step:,}>"


def _composite(saved: Composite) -> Any:
    return importlib.import_module("probe._tf.batch_data").from_parts(saved)
