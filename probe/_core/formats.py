"""The floating-point formats, and where a cast between them changes its outcome."""

from __future__ import annotations

import enum
import functools
import math
import numbers
from dataclasses import dataclass
from fractions import Fraction

import ml_dtypes
import numpy as np


@dataclass(frozen=True)
class Format:
    name: str
    mantissa_bits: int
    min_exponent: int
    """Of the smallest normal value."""
    max: float

    @property
    def min_normal(self) -> float:
        return 2.0**self.min_exponent

    @property
    def min_subnormal(self) -> float:
        return 2.0 ** (self.min_exponent - self.mantissa_bits)

    @property
    def max_exponent(self) -> int:
        return math.frexp(self.max)[1] - 1


def _format(dtype: type) -> Format:
    info = ml_dtypes.finfo(dtype)
    return Format(np.dtype(dtype).name, int(info.nmant), int(info.minexp), float(info.max))


_SOURCES = (np.float16, ml_dtypes.bfloat16, np.float32, np.float64)
_TARGETS = (np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2)

DTYPES: tuple[np.dtype, ...] = tuple(map(np.dtype, _SOURCES))
"""What can be scanned. A dtype's code is its index here, as in csrc/core/record.h."""
SOURCES = tuple(map(_format, _SOURCES))
TARGETS = {target.name: target for target in map(_format, _TARGETS)}
LIMIT_WORDS = 3 * len(SOURCES)
_CODES = {source.name: code for code, source in enumerate(SOURCES)}


class Rule(enum.IntEnum):
    """How a scale is chosen, as `ScaleRule` in csrc/core/scaled.h says."""

    TENSOR_LARGEST, POWER_ABOVE, POWER_BELOW, TWO_LEVELS = range(1, 5)


@dataclass(frozen=True)
class Scaled:
    """A format that takes its scale from the values: for each `block` of them, or the tensor."""

    name: str
    element: Format
    rule: Rule
    block: int | None = None
    block_scale: Format | None = None
    """What holds a block's scale, if that is not a power of two."""

    @property
    def title(self) -> str:
        return self.name if self.block else f"{self.name} with scale={MAX}"


MAX = "max"
_E2M1, _E4M3 = Format("float4_e2m1fn", 1, 0, 6.0), TARGETS["float8_e4m3fn"]
BLOCK_FORMATS = {
    each.name: each
    for each in (
        Scaled("mxfp8_e4m3", _E4M3, Rule.POWER_ABOVE, 32),
        Scaled("mxfp8_e5m2", TARGETS["float8_e5m2"], Rule.POWER_ABOVE, 32),
        Scaled("mxfp4", _E2M1, Rule.POWER_BELOW, 32),
        Scaled("nvfp4", _E2M1, Rule.TWO_LEVELS, 16, _E4M3),
    )
}
TARGET_NAMES = (*TARGETS, *BLOCK_FORMATS)
_WORK_BLOCK = 32  # where the tensor has one scale


def dtype_code(name: str, label: str) -> int:
    """The code of the dtype called `name`. `label` names the tensor in the error."""
    if name not in _CODES:
        raise TypeError(f"{label} is {name}; probe scans only {', '.join(_CODES)}")
    return _CODES[name]


def target_format(target: str) -> Format:
    if checked_target(target) in BLOCK_FORMATS:
        raise ValueError(
            f"{target} scales each block by its own values, so it needs no other scale"
        )
    return TARGETS[target]


def checked_target(target: object) -> str:
    if not isinstance(target, str) or target not in TARGET_NAMES:
        choices = ", ".join(map(repr, TARGET_NAMES))
        raise ValueError(f"unknown target {target!r}; choose from {choices}")
    return target


def scaled_format(target: str, scale: object = None) -> Scaled | None:
    """None for a plain cast, whose `scale` is a number or absent."""
    checked_target(target)
    if isinstance(scale, str):
        if scale != MAX:
            raise TypeError(f"scale must be a number or {MAX!r}, not {scale!r}")
        return Scaled(target, target_format(target), Rule.TENSOR_LARGEST)
    if scale is not None and checked_scale(scale) != 1:
        target_format(target)  # which refuses a block format
    return BLOCK_FORMATS.get(target)


def checked_scale(scale: object, label: str = "scale") -> float:
    value = scale if isinstance(scale, numbers.Real) else np.asarray(scale)
    if isinstance(value, np.ndarray) and (value.ndim or value.dtype.kind not in "fiuV"):
        raise TypeError(f"{label} must be a number, not {scale!r}")
    if not 0 < float(value) < math.inf:
        raise ValueError(f"{label} must be positive and finite, not {scale}")
    return float(value)


def limits(target: str, scale: float | str | None = None) -> tuple[int, ...]:
    """For each of DTYPES, the first magnitudes that stay non-zero, stay normal, and overflow.

    A magnitude is a value's bits without the sign. With these, the kernels predict the rounding of
    `x * scale` to `target` by comparing integers. A scaled format has no such limits, and its
    description follows them, as `TargetOf` in csrc/python/operands.h reads it.
    """
    if scaled := scaled_format(target, scale):
        return _description(scaled)
    return _limits(target_format(target), checked_scale(1 if scale is None else scale))


def has_blocks(limits: tuple[int, ...]) -> bool:
    """Then the order of the values matters."""
    return limits[LIMIT_WORDS : LIMIT_WORDS + 1] not in ((), (Rule.TENSOR_LARGEST,))


@functools.cache
def _description(scaled: Scaled) -> tuple[int, ...]:
    words = [word for source in SOURCES for word in (1, 1, infinity_magnitude(source))]
    words += [int(scaled.rule), scaled.block or _WORK_BLOCK]
    for each in (scaled.element, scaled.block_scale or scaled.element):
        words += [each.mantissa_bits, each.min_exponent, int(np.float64(each.max).view(np.int64))]
    return tuple(words)


@functools.lru_cache(maxsize=256)
def _limits(target: Format, scale: float) -> tuple[int, ...]:
    half_step = Fraction(2) ** (target.min_exponent - target.mantissa_bits - 1)
    top_step = Fraction(2) ** (target.max_exponent - target.mantissa_bits)
    largest = Fraction(target.max)
    # Each edge is a tie, which rounds up only if the value below it is odd.
    edges = [
        (half_step, False),
        (Fraction(target.min_normal) - half_step, True),
        (largest + top_step / 2, largest / top_step % 2 == 1),
    ]
    return tuple(
        _first_magnitude(source, edge / Fraction(scale), inclusive)
        for source in SOURCES
        for edge, inclusive in edges
    )


def _first_magnitude(source: Format, bound: Fraction, inclusive: bool) -> int:
    """The smallest magnitude above `bound` (or at it), and infinity's if no finite one is."""
    exponent = bound.numerator.bit_length() - bound.denominator.bit_length()
    exponent -= bound < Fraction(2) ** exponent
    exponent = max(exponent, source.min_exponent)
    steps = bound / Fraction(2) ** (exponent - source.mantissa_bits)
    mantissa = math.ceil(steps) if inclusive else math.floor(steps) + 1
    magnitude = ((exponent - source.min_exponent) << source.mantissa_bits) + mantissa
    return min(magnitude, infinity_magnitude(source))


def infinity_magnitude(source: Format) -> int:
    return (source.max_exponent - source.min_exponent + 2) << source.mantissa_bits
