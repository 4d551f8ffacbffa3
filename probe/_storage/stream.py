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
from probe._storage.track import Columns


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
    until: int | None = None
    """The step from which the job was resumed. This stream's steps from there on are left out."""

    def take_notes(self, notes: dict[str, Any]) -> None:
        self.about.update(notes.get("about", {}))
        self.series.update((n, (name, dtype)) for n, name, dtype in notes.get("series", ()))
        self.findings += [new for new in notes.get("findings", ()) if new not in self.findings]
        self.dropped = max(self.dropped + notes.get("dropped", 0), notes.get("dropped_so_far", 0))

    def step_table(self) -> np.ndarray:
        table = np.frombuffer(b"".join(chunk.step_table for chunk in self.chunks), chunks.STEP)
        return table if self.until is None else table[: np.searchsorted(table["step"], self.until)]

    def chunk_edges(self) -> np.ndarray:
        """The position of each chunk's first step among all, and then how many there are."""
        return np.cumsum([0, *(chunk.steps for chunk in self.chunks)])

    def records(self, series: int) -> Columns:
        """A series' records, with an entry for each step of `step_table()`."""
        name, dtype = self.series[series]
        segments = []
        for source, group in itertools.groupby(self.chunks, lambda chunk: chunk.source):
            with source.reading() as read:
                for chunk in group:
                    if (segment := chunks.segment(chunk, read, series)) is None:
                        self.report(f"{source.name}: some records of {name!r} are corrupt")
                    segments.append(segment or b"")
        infinity = infinity_magnitude(SOURCES[dtype_code(str(dtype), name)])
        unpack = load_module("_core").unpack
        try:
            present, fields, *histograms = unpack(
                segments, self.chunk_edges(), self.version, infinity
            )
        except ValueError:
            where = self.chunks[0].source.name
            raise ImpossibleContents(where, f"it has an impossible record of {name!r}") from None
        fields = fields.reshape(record.WIDTH - record.BINS, len(present))
        columns = Columns(present.view(bool), fields, *histograms)
        if self.until is None:
            return columns
        return columns.only(np.arange(len(present)) < len(self.step_table()))

    def report(self, damage: str) -> None:
        if damage not in self.damage:
            self.damage.append(damage)
            if len(self.damage) == 1:
                warn(f"{damage}; the rest of the run is kept, and run.damage lists all that is not")
