"""What one replica recorded."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from probe._core import record
from probe._core.formats import SOURCES, dtype_code, infinity_magnitude
from probe._core.native import load_module
from probe._core.warn import warn
from probe._storage import chunks
from probe._storage.chunks import Chunk
from probe._storage.contents import ImpossibleContents


@dataclass
class Stream:
    about: dict[str, Any] = field(default_factory=dict)
    series: dict[int, tuple[str, str | None]] = field(default_factory=dict)
    """Each series' name and dtype. A variable with no gradient has no dtype."""
    findings: list[dict[str, Any]] = field(default_factory=list)
    dropped: int = 0
    chunks: list[Chunk] = field(default_factory=list)
    damage: list[str] = field(default_factory=list)
    version: int = field(default_factory=lambda: chunks.VERSION)
    is_unfinished: bool = False
    """Its log has no end mark."""
    missing_replicas: list[int] = field(default_factory=list)
    """Those of the same run that its folder has no step of."""

    def take_notes(self, notes: dict[str, Any]) -> None:
        self.about.update(notes.get("about", {}))
        self.series.update((n, (name, dtype)) for n, name, dtype in notes.get("series", ()))
        self.findings += [new for new in notes.get("findings", ()) if new not in self.findings]
        self.dropped = max(self.dropped + notes.get("dropped", 0), notes.get("dropped_so_far", 0))

    def step_table(self) -> np.ndarray:
        return np.frombuffer(b"".join(chunk.step_table for chunk in self.chunks), chunks.STEP)

    def records(self, series: int) -> tuple[np.ndarray, np.ndarray]:
        """A series' records, and their positions in `step_table()`."""
        name, dtype = self.series[series]
        segments, spans, position = [], [], 0
        for source, group in itertools.groupby(self.chunks, lambda chunk: chunk.source):
            with source.reading() as read:
                for chunk in group:
                    segment = chunks.segment(chunk, read, series)
                    if segment is None:
                        self.report(f"{source.name}: some records of {name!r} are corrupt")
                    elif segment:
                        segments.append(segment)
                        spans.append((position, position + chunk.steps))
                    position += chunk.steps
        infinity = infinity_magnitude(SOURCES[dtype_code(str(dtype), name)])
        try:
            positions, rows = load_module("_core").unpack(segments, spans, self.version, infinity)
        except ValueError:
            where = self.chunks[0].source.name
            raise ImpossibleContents(where, f"it has an impossible record of {name!r}") from None
        rows = rows.reshape(-1, record.WIDTH)
        if self.version < 2:
            rows.view(np.float64)[:, record.SQUARES] = np.nan
        return positions, rows

    def report(self, damage: str) -> None:
        if damage not in self.damage:
            self.damage.append(damage)
            if len(self.damage) == 1:
                warn(f"{damage}; the rest of the run is kept, and run.damage lists all that is not")
