"""Statistics as text."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from probe._core.formats import BLOCK_FORMATS, TARGETS, Format
from probe._core.record import EXPONENTS
from probe._core.text import table
from probe._core.zones import ZONE_NAMES, Zones

if TYPE_CHECKING:
    from probe._core.stats import Stats

PREDICTION_NOTE = (
    "overflow and underflow predict a cast to {target}. In values that have already been through\n"
    'it, the damage shows as infs, zeros and subnormals: "underflow 0" does not mean nothing lost.'
)
ROUNDING_NOTE = (
    "error is |x - rounded x| / |x| in {target}. overflow counts the values that it clips, and\n"
    "underflow those that it rounds to zero."
)
_LEVELS = " .:-=+*#"
_BAR_WIDTH = 40
_MAX_BARS = 16


def share(count: float, total: float) -> str:
    """A percentage that reads 0 or 100% only when that is exact."""
    if count == 0:
        return "0"
    percent = 100 * count / total
    if percent < 0.1:
        return "<0.1%"
    return "100%" if count == total else f"{min(percent, 99.9):.1f}%"


def sparkline(histogram: np.ndarray, target: Format) -> str:
    """Two exponents a character, with a bar at each end of the target's range."""
    zones = Zones.of(target)
    low, high = max(zones.subnormal, EXPONENTS[0] + 1), min(zones.overflow, EXPONENTS[-1])
    stride = -(-(high - low) // 21)
    edges = np.array([EXPONENTS[0], *range(low, high, stride), high]) - EXPONENTS[0]
    counts = np.add.reduceat(histogram, edges)
    levels = np.ceil(counts / max(counts.max(), 1) * (len(_LEVELS) - 1)).astype(int)
    marks = "".join(_LEVELS[level] for level in levels)
    return f"{marks[0]}|{marks[1:-1]}|{marks[-1]}"


def describe_stats(stats: Stats) -> str:
    scaled = "" if stats.scale == 1 else f" x {stats.scale:g}"
    rows = [
        [name, f"{getattr(stats, name):,}", share(getattr(stats, name), stats.size)]
        for name in ("zeros", "nans", "infs", "overflow", "underflow", "subnormal")
    ]
    is_rounded = stats.target in BLOCK_FORMATS or not np.isnan(stats.error)
    rows += [["error", "", f"{stats.error:.2%}"]] * is_rounded
    parts = [
        f"{stats.size:,} {stats.dtype} values{scaled}, target {stats.target}; "
        f"non-zero |x| from {stats.min_abs:.3g} to {stats.max_abs:.3g}, norm {stats.norm:.3g}",
        table(rows, "<>>"),
        _bars(stats.histogram, TARGETS.get(stats.target), stats.scale),
        (ROUNDING_NOTE if is_rounded else PREDICTION_NOTE).format(target=stats.target),
    ]
    return "\n\n".join(filter(None, parts))


def _bars(histogram: np.ndarray, target: Format | None, scale: float) -> str:
    used = np.flatnonzero(histogram)
    if not len(used):
        return ""
    stride = -(-(used[-1] + 1 - used[0]) // _MAX_BARS)
    starts = np.arange(used[0], used[-1] + 1, stride)
    counts = np.add.reduceat(histogram, starts)
    rows = [["|x| from", "values", "", ""]]
    for start, count in zip(starts, counts, strict=True):
        low = EXPONENTS[start] + np.log2(scale)
        ends = np.array([np.floor(low), np.ceil(low + stride) - 1])
        zones = [ZONE_NAMES[index] for index in Zones.of(target).index(ends)] if target else []
        bar = "#" * int(np.ceil(_BAR_WIDTH * count / counts.max()))
        label = f"2^{EXPONENTS[start]}" if start else "0"
        rows.append([label, f"{count:,}", "/".join(dict.fromkeys(zones)), bar])
    return table(rows, ">><<")
