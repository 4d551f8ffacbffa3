"""The step that harmed a run, as an .npz file. Nothing in it is pickled."""

from __future__ import annotations

import io
import json
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from probe._storage import batch

FILE_NAME = "failure.npz"
Variables = list[tuple[str, np.ndarray]]
"""Each one's path and value, in their owner's order."""


class SavedStep(NamedTuple):
    step: int
    batch: tuple[Any, ...]
    models: list[Variables]
    optimizer: Variables
    optimizer_kind: str = ""
    keywords: dict[str, Any] | None = None


def _write_to(file: IO[bytes], saved: SavedStep) -> None:
    arrays: list[np.ndarray] = []
    layout = json.dumps(batch.describe(list(saved), arrays)).encode()
    np.savez(file, *arrays, layout=np.frombuffer(layout, np.uint8))


def encode(saved: SavedStep) -> bytes:
    _write_to(file := io.BytesIO(), saved)
    return file.getvalue()


def write(run: Path, saved: SavedStep) -> Path:
    """Whole or not at all."""
    unfinished = run / f"{FILE_NAME}.part"
    try:
        with unfinished.open("wb") as file:
            _write_to(file, saved)
        return unfinished.replace(run / FILE_NAME)
    finally:
        unfinished.unlink(missing_ok=True)


def decode(source: bytes | Path) -> SavedStep:
    with io.BytesIO(source) if isinstance(source, bytes) else source.open("rb") as stream:
        try:
            with np.load(stream, allow_pickle=False) as file:
                layout = json.loads(file["layout"].tobytes())
                return SavedStep(*batch.rebuild(layout, lambda number: file[f"arr_{number}"]))
        except Exception as error:  # zipfile, NumPy and json each have their own
            name = "the failing step" if isinstance(source, bytes) else source
            raise ValueError(f"{name} is damaged: {error}") from None
