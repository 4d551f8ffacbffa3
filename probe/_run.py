"""Run: the public front on a recorded history, its analysis and its reports."""

from __future__ import annotations

import functools
import importlib
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np

from probe._analysis.advice import ScaleAdvice, advise_scale
from probe._analysis.compare import Comparison, compare_runs
from probe._analysis.findings import find
from probe._analysis.job import Folder, Training
from probe._core.paths import local_path
from probe._core.stats import History
from probe._failure import Failure
from probe._findings.finding import Findings
from probe._recording.pipeline import close_abandoned
from probe._report.frame import to_pandas
from probe._report.tensorboard.export import export
from probe._report.text.headline import extent
from probe._report.text.report import describe_run
from probe._storage.failure import FILE_NAME, decode
from probe._storage.folder import find_runs
from probe._storage.reader import read_streams
from probe._storage.run_data import RunData
from probe._storage.stream import Stream

if TYPE_CHECKING:
    import pandas
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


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
    """The model's name, or the optimizer's if the user gave it one."""
    replicas: list[int]

    def __init__(self, streams: Sequence[Stream], saved_step: bytes | Path | None = None) -> None:
        self._saved_step = saved_step
        data = self._data = RunData(streams)
        self.steps, self.loss, self.loss_scale = data.steps, data.loss, data.loss_scale
        self.applied, self.names, self.dropped = data.applied, data.names, data.dropped
        self.target = data.scaled.name if data.scaled else data.target
        self.label, self.replicas = data.label, data.replicas

    def __getitem__(self, name: str) -> History:
        return self._data[name]

    def __contains__(self, name: object) -> bool:
        return name in self._data

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    @property
    def damage(self) -> list[str]:
        """What was found torn, corrupt or missing on disk."""
        return self._data.damage

    @functools.cached_property
    def failure(self) -> Failure | None:
        """The first step that did harm, if `explain=True` or `Probe.watch` caught one."""
        return Failure(decode(self._saved_step)) if self._saved_step else None

    def replica(self, replica: int) -> Run:
        """What one of `replicas` recorded."""
        if replica not in self.replicas:
            raise ValueError(f"this run has no replica {replica!r}; it has {self.replicas}")
        return Run(self._data.streams_of(replica))

    def findings(self) -> Findings:
        """What went wrong, where, and what to change; worst first."""
        return find(self._data)

    def advise_scale(self, *, target: str | None = None) -> ScaleAdvice:
        """The safe loss scales and the best, what each would lose, and which formats would fit."""
        return advise_scale(self._data, target)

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
        return _pictures().plot_histogram(self._data, name, step, scaled, ax)

    def plot_timeline(
        self, name: str | None = None, *, scaled: bool = True, ax: Axes | None = None
    ) -> Figure:
        """Exponent against step, with the target's limits, the loss scale and skipped steps."""
        return _pictures().plot_timeline(self._data, name, scaled, ax)

    def plot_layers(self, *, scaled: bool = True, ax: Axes | None = None) -> Figure:
        """Layer against step, which shows where trouble began."""
        return _pictures().plot_layers(self._data, scaled, ax)

    def to_tensorboard(self, folder: str | os.PathLike[str]) -> None:
        """Write scalars, exponent histograms and findings as TensorBoard events."""
        export(self._data, local_path(folder, "folder"))

    def to_pandas(self, names: Iterable[str] | None = None) -> pandas.DataFrame:
        """A row for each step and tensor that has data, with everything but the histogram."""
        return to_pandas(self._data, names)

    def __str__(self) -> str:
        return describe_run(self._data)

    def __repr__(self) -> str:
        label = f" {self.label!r}" if self.label else ""
        return f"<Run{label}: {extent(self._data)}>"


def _pictures() -> ModuleType:
    """Matplotlib takes a second to import."""
    return importlib.import_module("probe._report.plots.pictures")


def load(logdir: str | os.PathLike[str]) -> Run:
    """Open the newest run in a log folder. It may still be being written.

    If it was resumed from a checkpoint, the steps from before are part of it.
    """
    close_abandoned()
    return _open(Folder(find_runs(logdir)).training(-1))


def runs(logdir: str | os.PathLike[str]) -> list[Run]:
    """Open every run in a log folder, oldest first. Each start of a resumed job is one."""
    close_abandoned()
    return [_open(Training(read_streams(run), [run])) for run in find_runs(logdir)]


def _open(training: Training) -> Run:
    saved_steps = (run.absolute() / FILE_NAME for run in training.folders)
    return Run(training.streams, next((path for path in saved_steps if path.is_file()), None))


def compare(
    a: Run | str | os.PathLike[str], b: Run | str | os.PathLike[str], *, tolerance: float = 0.1
) -> Comparison:
    """Find where two runs' gradients first part, in which layer, and by how much.

    Each is a `Run` or a log folder. Loss scales are divided out. Gradients part when their size
    differs by more than `tolerance`, relatively, or their share of zeros does. Start both runs from
    the same weights and feed them the same batches.
    """
    return compare_runs(data_of(a, "a"), data_of(b, "b"), tolerance)


def data_of(source: object, label: str = "run") -> RunData:
    is_path = isinstance(source, str | os.PathLike)
    run = load(local_path(source, label)) if is_path else source
    if not isinstance(run, Run):
        raise TypeError(f"{label} must be a Run or a log folder, not {source!r}")
    return run._data
