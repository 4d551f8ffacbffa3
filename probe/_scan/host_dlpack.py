"""Importing a DLPack tensor in host memory, bfloat16 included."""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np

from probe._scan.capsule import BFLOAT, UINT, tensor_in


class _BFloatAsInteger:
    """Passes an export on, with bfloat16 relabelled as uint16, which NumPy accepts."""

    def __init__(self, exporter: Any, label: str) -> None:
        self._exporter, self._label = exporter, label
        self.relabelled = False

    def __dlpack_device__(self) -> Any:
        return self._exporter.__dlpack_device__()

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self._exporter.__dlpack__(**options)
        tensor = tensor_in(capsule, self._label)
        if tensor.kind == BFLOAT:
            tensor.kind, self.relabelled = UINT, True
        return capsule


def from_dlpack(x: Any, label: str) -> np.ndarray:
    exporter = _BFloatAsInteger(x, label)
    try:
        array = np.from_dlpack(exporter)  # type: ignore[arg-type, unused-ignore]
    except (BufferError, RuntimeError) as error:
        raise TypeError(f"{label} cannot be read through DLPack: {error}") from error
    return array.view(ml_dtypes.bfloat16) if exporter.relabelled else array
