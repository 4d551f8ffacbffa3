"""Run: a recorded history, and everything that can be asked of one."""

from __future__ import annotations

import difflib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from probe._core.formats import dtype_code
from probe._core.stats import History, history_from_records, merge_histories
from probe._findings.finding import Finding, Findings
from probe._storage import chunks, folder
from probe._storage.sources import SavedFile
from probe._storage.stream import Stream, read_stream

if TYPE_CHECKING:
    import pandas
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

    from probe._analysis.advice import ScaleAdvice


class Run:
    """The steps recorded so far. `run[name]` reads one tensor's `History` when it is asked for.

    Get one from `Probe.history`, `probe.load` or `probe.runs`.
    """

    steps: np.ndarray
    """The recorded steps' numbers, increasing."""
    loss: np.ndarray
    """NaN where none was given. Summed over replicas."""
    loss_scale: np.ndarray
    applied: np.ndarray
    """False where the loss scaler skipped the update."""
    names: list[str]
    """In the order first met: activations, their gradients, weight gradients."""
    dropped: int
    """How many steps could not be kept."""
    target: str
    label: str
    """Tells apart the runs of a script that has several optimizers."""
    replicas: list[int]

    def __init__(self, streams: Sequence[Stream]) -> None:
        self._streams = sorted(streams, key=_replica_of)
        about = self._streams[0].about
        self.target = about.get("target", "float16")
        self.label = about.get("label", "")
        self._compute_dtype: str | None = about.get("compute_dtype")
        self.replicas = [_replica_of(stream) for stream in self._streams]
        self.dropped = max(stream.dropped for stream in self._streams)

        self._series: dict[str, list[tuple[int, int, str | None]]] = {}
        for index, stream in enumerate(self._streams):
            for number, (name, dtype) in stream.series.items():
                self._series.setdefault(name, []).append((index, number, dtype))
        self.names = list(self._series)

        tables = [stream.step_table() for stream in self._streams]
        self.steps = np.unique(np.concatenate([table["step"] for table in tables]))
        self._positions = [np.searchsorted(self.steps, table["step"]) for table in tables]
        self._merge_step_tables(tables)

    def _merge_step_tables(self, tables: list[np.ndarray]) -> None:
        count = len(self.steps)
        self.loss, self.loss_scale = np.zeros(count), np.ones(count)
        first_flags, any_flags = np.zeros((2, count), np.uint8)
        self._nonfinite_by_replica = np.zeros((len(tables), count), bool)
        for marks, table, at in zip(
            self._nonfinite_by_replica, tables, self._positions, strict=True
        ):
            marks[at] = table["flags"] & chunks.NONFINITE_GRADIENT != 0
        for table, at in zip(tables[::-1], self._positions[::-1], strict=True):
            with np.errstate(invalid="ignore"):
                self.loss[at] += table["loss"]
            self.loss_scale[at], first_flags[at] = table["loss_scale"], table["flags"]
            any_flags[at] |= table["flags"]
        self._nonfinite_gradient = np.asarray(self._nonfinite_by_replica.any(axis=0))
        self._has_loss = any_flags & chunks.HAS_LOSS != 0
        self._optimizer_skips = any_flags & chunks.OPTIMIZER_SKIPS != 0
        # Keras 3 decides on the first replica's gradients alone. Any other scaler shows that it
        # skipped a step by lowering the scale.
        skip_flags = chunks.NONFINITE_GRADIENT | chunks.OPTIMIZER_SKIPS
        skipped = first_flags & skip_flags == skip_flags
        backed_off = (np.diff(self.steps) == 1) & (self.loss_scale[1:] < self.loss_scale[:-1])
        skipped[:-1] |= backed_off & self._nonfinite_gradient[:-1]
        self.applied = ~skipped

    def __getitem__(self, name: str) -> History:
        if name not in self._series:
            close = difflib.get_close_matches(str(name), self.names, cutoff=0.4)
            hint = f"did you mean {' or '.join(map(repr, close))}?" if close else "see run.names"
            raise KeyError(f"this run has no tensor {name!r}; {hint}")
        return merge_histories(self._parts(name), len(self.steps))

    def _parts(self, name: str) -> Iterator[History]:
        for index, number, dtype in self._series[name]:
            if dtype is not None:
                at, records = self._streams[index].records(number)
                positions, code = self._positions[index][at], dtype_code(dtype, name)
                yield history_from_records(len(self.steps), positions, records, code)

    def _dtype(self, name: str) -> str | None:
        """The dtype a tensor was recorded in; None for a variable that never had a gradient."""
        return next((dtype for _, _, dtype in self._series[name] if dtype), None)

    def _saved_findings(self) -> Findings:
        """What `explain` found while the run was being recorded."""
        saved = (Finding(**fields) for stream in self._streams for fields in stream.findings)
        return Findings(dict.fromkeys(saved))

    def __contains__(self, name: object) -> bool:
        return name in self._series

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    @property
    def damage(self) -> list[str]:
        """What was found torn or corrupt on disk."""
        return [damage for stream in self._streams for damage in stream.damage]

    def replica(self, replica: int) -> Run:
        """What one of `replicas` recorded."""
        if replica not in self.replicas:
            raise ValueError(f"this run has no replica {replica!r}; it has {self.replicas}")
        return Run([self._streams[self.replicas.index(replica)]])

    def findings(self) -> Findings:
        """What went wrong, where, and what to change; worst first."""
        from probe._analysis.findings import find

        return find(self)

    def advise_scale(self, *, target: str | None = None) -> ScaleAdvice:
        """The safe loss scales and the best, what each would lose, and which formats would fit."""
        from probe._analysis.advice import advise_scale

        return advise_scale(self, target)

    def plot_histogram(
        self,
        name: str | None = None,
        *,
        step: int | None = None,
        scaled: bool = True,
        ax: Axes | None = None,
    ) -> Figure:
        """The exponent histogram, over the target's zones. By default, of all gradients and steps.

        `name` is a tensor's, or a glob such as "act/*". `scaled=False` divides the loss scale out.
        """
        from probe._report.pictures import plot_histogram

        return plot_histogram(self, name, step, scaled, ax)

    def plot_timeline(
        self, name: str | None = None, *, scaled: bool = True, ax: Axes | None = None
    ) -> Figure:
        """Exponent against step, with the target's limits, the loss scale and skipped steps."""
        from probe._report.pictures import plot_timeline

        return plot_timeline(self, name, scaled, ax)

    def plot_layers(self, *, scaled: bool = True, ax: Axes | None = None) -> Figure:
        """Layer against step, which shows where trouble began."""
        from probe._report.pictures import plot_layers

        return plot_layers(self, scaled, ax)

    def to_tensorboard(self, folder: str | os.PathLike[str]) -> None:
        """Write scalars, exponent histograms and findings as TensorBoard events."""
        from probe._report.tensorboard import export

        export(self, Path(folder))

    def to_pandas(self, names: Sequence[str] | None = None) -> pandas.DataFrame:
        """A row for each step and tensor that has data, with everything but the histogram."""
        from probe._report.frame import to_pandas

        return to_pandas(self, names)

    def __str__(self) -> str:
        from probe._report.run_table import describe_run

        return describe_run(self)

    def __repr__(self) -> str:
        from probe._report.run_table import extent

        label = f" {self.label!r}" if self.label else ""
        return f"<Run{label}: {extent(self)}>"


def _replica_of(stream: Stream) -> int:
    return stream.about.get("replica", 0)


def load(logdir: str | os.PathLike[str]) -> Run:
    """Open the newest run in a log folder. It may still be being written."""
    return _open(folder.find_runs(logdir)[-1])


def runs(logdir: str | os.PathLike[str]) -> list[Run]:
    """Open every run in a log folder, oldest first."""
    return [_open(run) for run in folder.find_runs(logdir)]


def _open(run: Path) -> Run:
    return Run([read_stream([SavedFile(path)]) for path in folder.stream_paths(run)])
