"""The step that harmed a run, as an .npz file. Nothing in it is pickled."""

from __future__ import annotations

import collections
import io
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

FILE_NAME = "failure.npz"
Variables = list[tuple[str, np.ndarray]]
"""Each one's path and value, in their owner's order."""


class SavedStep(NamedTuple):
    step: int
    batch: tuple[Any, ...]
    models: list[Variables]
    optimizer: Variables


def encode(saved: SavedStep) -> bytes:
    arrays: list[np.ndarray] = []

    def describe(item: Any) -> Any:
        if isinstance(item, np.ndarray):
            # NumPy's format has no bfloat16, and would pickle strings.
            plain = item.astype(bytes) if item.dtype == object else item
            arrays.append(plain.view(f"u{item.itemsize}") if item.dtype.kind == "V" else plain)
            return {"array": len(arrays) - 1, "dtype": item.dtype.name}
        if isinstance(item, Mapping):
            return {"dict": [[describe(key), describe(value)] for key, value in item.items()]}
        if isinstance(item, tuple):
            fields = getattr(item, "_fields", None)
            return {
                "tuple": list(map(describe, item)),
                "name": type(item).__name__,
                "fields": fields,
            }
        return list(map(describe, item)) if isinstance(item, list) else item

    layout = json.dumps(describe(list(saved))).encode()
    file = io.BytesIO()
    np.savez(file, *arrays, layout=np.frombuffer(layout, np.uint8))
    return file.getvalue()


def write(run: Path, data: bytes) -> Path:
    """Whole or not at all."""
    unfinished = run / f"{FILE_NAME}.part"
    try:
        unfinished.write_bytes(data)
        return unfinished.replace(run / FILE_NAME)
    finally:
        unfinished.unlink(missing_ok=True)


def decode(source: bytes | Path) -> SavedStep:
    data = source if isinstance(source, bytes) else source.read_bytes()

    def rebuild(item: Any) -> Any:
        if not isinstance(item, dict):
            return list(map(rebuild, item)) if isinstance(item, list) else item
        if "array" in item:
            array = file[f"arr_{item['array']}"]
            if item["dtype"] == "object":
                return array.astype(object)
            return array.view(item["dtype"]) if array.dtype.kind == "u" else array
        if "dict" in item:
            return {rebuild(key): rebuild(value) for key, value in item["dict"]}
        items = tuple(map(rebuild, item["tuple"]))
        fields = item["fields"]
        return collections.namedtuple(item["name"], fields)(*items) if fields else items

    try:
        with np.load(io.BytesIO(data), allow_pickle=False) as file:
            return SavedStep(*rebuild(json.loads(file["layout"].tobytes())))
    except Exception as error:  # zipfile, NumPy and json each have their own
        raise ValueError(f"{source!s} is damaged: {error}") from None
