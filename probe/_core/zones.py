"""Which exponents a cast flushes, leaves subnormal, keeps, or overflows."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from probe._core.formats import Format
from probe._core.record import EXPONENTS

ZONE_NAMES = ("underflow", "subnormal", "normal", "overflow")


@dataclass(frozen=True)
class Zones:
    """The first exponent of each zone. Below `subnormal`, a value rounds to zero."""

    subnormal: int
    normal: int
    overflow: int

    @classmethod
    def of(cls, target: Format) -> Zones:
        lowest = target.min_exponent - target.mantissa_bits - 1
        return cls(lowest, target.min_exponent, target.max_exponent + 1)

    def index(self, exponents: np.ndarray) -> np.ndarray:
        """Each exponent's zone, as an index into ZONE_NAMES."""
        return np.searchsorted([self.subnormal, self.normal, self.overflow], exponents, "right")

    def counts(self, histogram: np.ndarray, bits: int = 0) -> np.ndarray:
        """How many values times 2**bits underflow, are subnormal, are normal, and overflow."""
        zone = self.index(EXPONENTS + bits)
        return histogram @ (zone[:, None] == np.arange(4)).astype(np.int64)
