"""A run's data: its replicas' streams, as one history."""

from __future__ import annotations

import collections
import dataclasses
import difflib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from probe._core import record
from probe._core.formats import BLOCK_FORMATS, Scaled, dtype_code, scaled_format
from probe._core.roles import PARTS, TOTAL, Role, role_of
from probe._core.stats import History
from probe._findings.finding import Findings, from_fields
from probe._storage import chunks
from probe._storage.stream import Stream
from probe._storage.track import Track, merge_tracks, track_of

_UNLISTED = (Role.SUM, Role.FULLNESS)


class RunData:
    """What analysis and reports read. The fields that `Run` shares are described there."""

    scaled: Scaled | None
    """The format that the tensors' errors were measured in, if any."""
    target: str
    """The format whose range they are judged by. A scaled format has no range of its own, so it is
    then the model's 16-bit format."""
    compute_dtype: str | None
    """The narrowest dtype that the model computes in, if that is known."""
    scale_is_measured: bool
    """By probe's own loss scaler, for which no scale is odd."""
    layer_paths: dict[str, str]
    """The whole path of each tapped layer, by the end of it that names its tensors."""
    job: str
    """The same for runs that trained side by side. Empty if that is not known."""
    optimizer: dict[str, Any]
    """Its settings before the first step, as far as they are known."""
    has_loss: np.ndarray
    optimizer_skips: np.ndarray
    """True where the optimizer is one that skips a non-finite step."""
    nonfinite_gradient: np.ndarray
    nonfinite_by_replica: np.ndarray
    """A row for each of `replicas`; one for all, where they are the shards of one program."""

    def __init__(self, streams: Sequence[Stream]) -> None:
        """A replica of a resumed job has several streams, the newest first."""
        self.streams = sorted(streams, key=replica_of)
        about = collections.ChainMap(*(stream.about for stream in self.streams))
        self.target = about.get("target", "float16")
        self.label = about.get("label", "")
        self.framework = about.get("framework", "tensorflow")
        self.compute_dtype = about.get("compute_dtype")
        self.scaled = _scaled(self.streams[0].about)
        if self.scaled:
            recorded = {dtype for stream in self.streams for _, dtype in stream.series.values()}
            is_float16 = "float16" in ({self.compute_dtype} if self.compute_dtype else recorded)
            self.target = "float16" if is_float16 else "bfloat16"
        self.scale_is_measured = about.get("scale_is_measured", False)
        self.layer_paths = dict(about.get("layers", ()))
        self.clips_gradients = about.get("clips_gradients", False)
        self.job = about.get("job", "")
        self.first_step = about.get("first_step", 0)
        self.optimizer = about.get("optimizer", {})
        self.ops_are_measured = about.get("ops_are_measured", False)
        self.replicas = sorted(set(map(replica_of, self.streams)))
        self.dropped = max(sum(s.dropped for s in self.streams_of(r)) for r in self.replicas)
        self.has_norms = all(stream.version >= 2 for stream in self.streams)
        self.is_unfinished = any(stream.is_unfinished for stream in self.streams)
        self._are_copies = about.get("replicas_are_copies", False)
        missing = {replica for stream in self.streams for replica in stream.missing_replicas}
        self.missing_replicas = [] if self._are_copies else sorted(missing)

        self._series: dict[str, list[tuple[int, int, str | None]]] = {}
        for index, stream in enumerate(self.streams):
            for number, (name, dtype) in stream.series.items():
                self._series.setdefault(name, []).append((index, number, dtype))
        self.names = [name for name in self._series if role_of(name) not in _UNLISTED]
        self.fullness_names = [name for name in self._series if role_of(name) is Role.FULLNESS]

        tables = [stream.step_table() for stream in self.streams]
        self.steps = np.unique(np.concatenate([table["step"] for table in tables]))
        self._positions = [np.searchsorted(self.steps, table["step"]) for table in tables]
        self._merge_step_tables(tables, about.get("replicas_are_shards", False))

    def _merge_step_tables(self, tables: list[np.ndarray], are_shards: bool) -> None:
        count = len(self.steps)
        self.loss, self.loss_scale = np.zeros(count), np.ones(count)
        first_flags, any_flags = np.zeros((2, count), np.uint8)
        self.nonfinite_by_replica = np.zeros((len(self.replicas), count), bool)
        for stream, table, at in zip(self.streams, tables, self._positions, strict=True):
            marks = self.nonfinite_by_replica[self.replicas.index(replica_of(stream))]
            marks[at] = table["flags"] & chunks.NONFINITE_GRADIENT != 0
        for table, at in zip(tables[::-1], self._positions[::-1], strict=True):
            with np.errstate(invalid="ignore"):
                self.loss[at] += table["loss"]
            self.loss_scale[at], first_flags[at] = table["loss_scale"], table["flags"]
            any_flags[at] |= table["flags"]
        if self._are_copies:
            self.loss /= self._copies()
        self.nonfinite_gradient = np.asarray(self.nonfinite_by_replica.any(axis=0))
        if are_shards:
            self.nonfinite_by_replica, first_flags = self.nonfinite_gradient[None], any_flags
        self.has_loss = any_flags & chunks.HAS_LOSS != 0
        self.optimizer_skips = any_flags & chunks.OPTIMIZER_SKIPS != 0
        # Keras 3 decides on the first replica's gradients alone. Any other scaler but probe's
        # shows that it skipped a step by lowering the scale.
        skip_flags = chunks.NONFINITE_GRADIENT | chunks.OPTIMIZER_SKIPS
        skipped = (any_flags if self.scale_is_measured else first_flags) & skip_flags == skip_flags
        backed_off = (np.diff(self.steps) == 1) & (self.loss_scale[1:] < self.loss_scale[:-1])
        skipped[:-1] |= backed_off & self.nonfinite_gradient[:-1]
        self.applied = ~skipped

    @property
    def target_title(self) -> str:
        """What the user asked to count against."""
        return self.scaled.title if self.scaled else self.target

    def streams_of(self, replica: int) -> list[Stream]:
        return [stream for stream in self.streams if replica_of(stream) == replica]

    def __getitem__(self, name: str) -> History:
        return self.track(name).history()

    def track(self, name: str) -> Track:
        if name not in self._series:
            close = difflib.get_close_matches(str(name), self.names, cutoff=0.4)
            hint = f"did you mean {' or '.join(map(repr, close))}?" if close else "see run.names"
            raise KeyError(f"this run has no tensor {name!r}; {hint}")
        track = merge_tracks(list(self._parts(name)), len(self.steps))
        if not self.has_norms:
            track.norm[:] = np.nan
        if not self.scaled:
            track.error[:] = np.nan
        return track

    def summing_factor(self) -> np.ndarray:
        """The norm of the replicas' summed gradient, over that of their gradients side by side."""
        if PARTS not in self or TOTAL not in self:
            return np.ones(len(self.steps))
        return record.summing_factor(self.track(PARTS).norm, self.track(TOTAL).norm, self._copies())

    def _copies(self) -> np.ndarray:
        """How many replicas have each step."""
        copies = np.zeros(len(self.steps))
        for positions in self._positions:
            copies[positions] += 1
        return copies

    def _parts(self, name: str) -> Iterator[Track]:
        series = self._series[name]
        if self._are_copies and not role_of(name).is_tapped:
            first = replica_of(self.streams[series[0][0]])
            series = [each for each in series if replica_of(self.streams[each[0]]) == first]
        for index, number, dtype in series:
            if dtype is not None:
                columns, code = self.streams[index].records(number), dtype_code(dtype, name)
                track = track_of(len(self.steps), self._positions[index], columns, code)
                if self.scaled and _scaled(self.streams[index].about) != self.scaled:
                    track.error[track.present] = np.nan  # from before a job was resumed
                yield track

    def part(self, wanted: np.ndarray) -> RunData:
        """The steps marked in `wanted`, and some near them, as a run that is quicker to read."""
        marked = np.append(0, np.cumsum(wanted))
        streams = []
        for stream, positions in zip(self.streams, self._positions, strict=True):
            edges = np.unique(np.minimum(stream.chunk_edges(), len(positions)))
            has_some = marked[positions[edges[1:] - 1] + 1] > marked[positions[edges[:-1]]]
            kept = list(itertools.compress(stream.chunks, has_some))
            streams.append(dataclasses.replace(stream, chunks=kept))
        return RunData(streams)

    def dtype(self, name: str) -> str | None:
        """The dtype a tensor was recorded in; None for a variable that never had a gradient."""
        return next((dtype for _, _, dtype in self._series[name] if dtype), None)

    def saved_findings(self) -> Findings:
        """What `explain` found while the run was being recorded."""
        saved = (from_fields(fields) for stream in self.streams for fields in stream.findings)
        return Findings(dict.fromkeys(saved))

    def __contains__(self, name: object) -> bool:
        return name in self._series

    @property
    def damage(self) -> list[str]:
        """What was found torn or corrupt on disk."""
        return [damage for stream in self.streams for damage in stream.damage]


def _scaled(about: dict[str, Any]) -> Scaled | None:
    target = about.get("target", "float16")
    return BLOCK_FORMATS.get(target) or scaled_format(target, about.get("scale"))


def replica_of(stream: Stream) -> int:
    return stream.about.get("replica", 0)
