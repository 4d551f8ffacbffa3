"""The options that Probe, Callback and `probe run` share. Needs no TensorFlow."""

from __future__ import annotations

import importlib.util
import numbers
import os
import re
from dataclasses import dataclass
from pathlib import Path

from probe._core import patterns
from probe._core.formats import MAX, Scaled, checked_target, scaled_format
from probe._core.paths import local_path

Folder = str | os.PathLike[str]
Activations = bool | str | re.Pattern[str]


@dataclass(frozen=True)
class Options:
    logdir: Path | None
    target: str | None
    activations: Activations
    every: int
    first_step: int | None
    stop_on_error: bool
    tensorboard: Path | None
    weights: bool
    scale: str | None = None

    @property
    def scaled(self) -> Scaled | None:
        return scaled_format(self.target, self.scale) if self.target else None


def is_tapped(pattern: Activations, layer_name: str) -> bool:
    if isinstance(pattern, bool):
        return pattern
    return patterns.compiled(pattern, "activations").search(layer_name) is not None


def check_options(
    *,
    logdir: Folder | None = None,
    target: str | None = None,
    scale: str | None = None,
    activations: Activations = False,
    every: int = 1,
    first_step: int | None = None,
    stop_on_error: bool = False,
    tensorboard: Folder | None = None,
    weights: bool = False,
) -> Options:
    if not isinstance(activations, bool | str | re.Pattern):
        raise TypeError(f"activations must be True, False or a name pattern, not {activations!r}")
    is_tapped(activations, "")  # which refuses a pattern that cannot be read
    if tensorboard is not None and importlib.util.find_spec("tensorboard") is None:
        raise ImportError("the tensorboard option needs TensorBoard: pip install tensorboard")
    return Options(
        _folder(logdir, "logdir"),
        None if target is None else checked_target(target),
        activations,
        _whole_number(every, "every", 1),
        None if first_step is None else _whole_number(first_step, "first_step", 0),
        bool(stop_on_error),
        _folder(tensorboard, "tensorboard"),
        bool(weights),
        _scale(scale, target),
    )


def _scale(scale: object, target: str | None) -> str | None:
    if scale is None:
        return None
    if not (isinstance(scale, str) and scale == MAX):
        raise ValueError(f"scale can only be {MAX!r}, not {scale!r}; a loss scale is loss_scale")
    if target is None:
        raise ValueError(f"scale={MAX!r} needs a target, such as 'float8_e4m3fn'")
    scaled_format(target, scale)  # which refuses a block format
    return MAX


def _folder(value: Folder | None, label: str) -> Path | None:
    return None if value is None else local_path(value, label).absolute()


def _whole_number(value: object, label: str, smallest: int) -> int:
    number = value.numpy() if hasattr(value, "numpy") else value
    if isinstance(number, bool) or not isinstance(number, numbers.Integral):
        raise TypeError(f"{label} must be a whole number, not {value!r}")
    if int(number) < smallest:
        raise ValueError(f"{label} must be at least {smallest}, not {number}")
    return int(number)
