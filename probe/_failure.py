"""Failure: the first step that harmed a run."""

from __future__ import annotations

import importlib
from typing import Any

from probe._storage.failure import SavedStep


class Failure:
    """Get one from `Run.failure`."""

    step: int
    batch: tuple[Any, ...]
    """The step's arguments as NumPy data, nested as they were given."""

    def __init__(self, saved: SavedStep) -> None:
        self.step, self.batch, self._saved = saved.step, saved.batch, saved

    def restore(self, model: Any, optimizer: Any = None) -> None:
        """Set the variables, statistics and seeds to what they were just before the step."""
        owners = importlib.import_module("probe._tf.owners")  # the rest needs no TensorFlow
        owners.restore(self._saved.models, self._saved.optimizer, model, optimizer)

    def __repr__(self) -> str:
        return f"<Failure at step {self.step:,}>"
