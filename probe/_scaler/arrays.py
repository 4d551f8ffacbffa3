"""The arithmetic that the scaling rule asks of a framework."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple


class Arrays(NamedTuple):
    """Each works on float32 scalars on the device, and takes Python's numbers too."""

    where: Callable[[Any, Any, Any], Any]
    minimum: Callable[[Any, Any], Any]
    maximum: Callable[[Any, Any], Any]
    floor: Callable[[Any], Any]
    to_pattern: Callable[[Any], Any]
    """A float32's 32 bits as a whole number, which is then rounded to float32."""
    from_pattern: Callable[[Any], Any]

    def either(self, condition: Any, this: Any, that: Any) -> Any:
        """`where` for nested tuples. Not a cond, for which a GPU would wait on the host."""
        if this is that:
            return this
        if not isinstance(this, tuple):
            return self.where(condition, this, that)
        parts = [self.either(condition, a, b) for a, b in zip(this, that, strict=True)]
        return getattr(type(this), "_make", tuple)(parts)

    def rounded(self, x: Any) -> Any:
        """Down to a multiple of 2^-12. Sums of these are exact, however a compiler orders them."""
        return self.floor(x * 2.0**12) * 2.0**-12

    # Through a float's bits, so that powers of two are exact, and all devices agree.
    def log2(self, size: Any) -> Any:
        """-127 for zero, and 128 or more for inf and NaN."""
        return self.rounded(self.to_pattern(size) * 2.0**-23) - 127

    def exp2(self, whole: Any) -> Any:
        return self.from_pattern((whole + 127) * 2.0**23)
