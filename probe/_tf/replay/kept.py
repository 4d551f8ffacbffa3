"""The results of ops that must not be run again: calls of Python, and an eager step's draws."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf

from probe._explain.limits import HARMFUL
from probe._tf.private.call_log import Exchange


@dataclass
class Kept:
    exchanges: dict[str, list[Exchange]] = field(default_factory=dict)
    """In the order of an op's runs. By its token if it calls Python, and otherwise by its name."""
    may_call: bool = False
    """There was no real step, so the first replay to reach a call of Python makes it."""

    def renamed(self, tokens: Sequence[str]) -> Kept:
        """For another trace of the step, whose calls have other tokens, in the same order."""
        own = sorted(self.exchanges, key=lambda token: (len(token), token))
        pairs = zip(tokens, own, strict=True) if len(own) == len(tokens) else ()
        return Kept({token: self.exchanges[old] for token, old in pairs}, self.may_call)


def turn_with(exchanges: Sequence[Exchange], inputs: Sequence[Any], usual: int) -> int:
    """Which call had these inputs. A loop's rounds call a stateless function in any order."""
    got = list(map(_array, inputs))
    turns = (*range(usual, len(exchanges)), *range(min(usual, len(exchanges))))
    alike = (i for i in turns if all(map(_is_same, got, map(_array, exchanges[i].inputs))))
    return next(alike, usual)


def answer(exchange: Exchange, inputs: Sequence[Any], is_linear: bool) -> list[Any] | None:
    """What the same call would give for these inputs. None if that cannot be told.

    A gradient function `is_linear`, so it can be followed to another loss scale.
    """
    had, gave = list(map(_array, exchange.inputs)), list(map(_array, exchange.outputs))
    sources = [next((i for i, x in enumerate(had) if _is_same(x, out)), None) for out in gave]
    if None not in sources:  # it only looks at what it is given
        return [inputs[i] for i in sources if i is not None]
    got = list(map(_array, inputs))
    if _are_near(got, had, 1.0):
        return gave
    factor = _size(got) / _size(had) if is_linear and _size(had) else math.nan
    if math.isfinite(factor) and _are_near(got, had, factor):
        return [out * factor if out.dtype.kind == "f" else out for out in gave]
    return None


def _array(value: Any) -> np.ndarray:
    value = value.numpy() if tf.is_tensor(value) else value
    array = np.asarray(value, object if isinstance(value, bytes) else None)
    return array.astype(np.float32) if array.dtype.name in ("float16", "bfloat16") else array


def _is_same(one: np.ndarray, other: np.ndarray) -> bool:
    return one.dtype == other.dtype and np.array_equal(one, other, equal_nan=one.dtype.kind == "f")


def _size(arrays: Sequence[np.ndarray]) -> float:
    floats = (array[np.isfinite(array)] for array in arrays if array.dtype.kind == "f")
    return math.hypot(*(np.linalg.norm(array.astype(np.float64)) for array in floats))


def _are_near(got: list[np.ndarray], had: list[np.ndarray], factor: float) -> bool:
    def is_near(new: np.ndarray, old: np.ndarray) -> bool:
        if new.shape != old.shape or new.dtype.kind not in "fiub":
            return np.array_equal(new, old)
        new, old = new.astype(np.float64), old.astype(np.float64) * factor
        is_alike = np.array_equal(np.isfinite(new), np.isfinite(old))
        return is_alike and _size([new - old]) <= HARMFUL * _size([old])

    return all(is_near(new, old) for new, old in zip(got, had, strict=True))
