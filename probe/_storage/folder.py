"""A log folder: a subfolder for each run, and in it a file for each replica."""

from __future__ import annotations

import contextlib
import os
import re
import time
from pathlib import Path

from probe._core.paths import local_path

_RUN = re.compile(r"run-([0-9]+)(?:-(\w+))?")
_STREAM = re.compile(r"replica-([0-9]+)\.probe")
# Workers start together. A run that has waited longer for one belongs to an earlier job.
_JOIN_SECONDS = 300


class RunFolder:
    """Where a run's replicas write. It is made when needed, and made again if it has gone.

    Workers that give the same `job` get the same one.
    """

    def __init__(self, logdir: Path, job: str | None = None) -> None:
        self.logdir, self._job = logdir, job
        self._path: Path | None = None

    def stream_path(self, replica: int) -> Path:
        if self._path is None:
            self._path = _new_run(self.logdir, replica, self._job)
        elif not self._path.is_dir():
            self._path.mkdir(parents=True, exist_ok=True)
        return _stream_path(self._path, replica)

    def abandon(self) -> None:
        """Another run has taken this one's name, so take a new one."""
        self._path = None


def _stream_path(run: Path, replica: int) -> Path:
    return run / f"replica-{replica}.probe"


def stream_paths(run: Path) -> dict[Path, int]:
    """Each replica's file, and its number."""
    matches = [(path, _STREAM.fullmatch(path.name)) for path in sorted(run.iterdir())]
    return {path: int(match[1]) for path, match in matches if match and path.is_file()}


def run_number(run: Path) -> int:
    """1 for run-0001. A run's folder that has been given another name counts as 0."""
    match = _RUN.fullmatch(run.absolute().name)
    return int(match[1]) if match else 0


def runs_in(logdir: Path) -> list[Path]:
    """Oldest first. There are none where the folder is yet to be made."""
    return [run for _, _, run in _numbered_runs(logdir)] if os.path.isdir(logdir) else []


def next_run_number(logdir: Path) -> int:
    """Past anything that bears a run's name, be it a folder or not."""
    names = os.listdir(logdir) if os.path.isdir(logdir) else []
    matches = filter(None, map(_RUN.fullmatch, names))
    return max((int(match[1]) + 1 for match in matches), default=0)


def _new_run(logdir: Path, replica: int, job: str | None) -> Path:
    logdir.mkdir(parents=True, exist_ok=True)
    while True:
        # First, so that a worker that makes the run meanwhile is either seen or collided with.
        number = next_run_number(logdir)
        same_job = [run for _, run_job, run in _numbered_runs(logdir) if job and run_job == job]
        if same_job and _awaits(same_job[-1], replica):
            return same_job[-1]
        run = logdir / (f"run-{number:04d}" + (f"-{job}" if job else ""))
        with contextlib.suppress(FileExistsError):  # another process was quicker
            run.mkdir()
            return run


def _awaits(run: Path, replica: int) -> bool:
    is_fresh = time.time() - run.stat().st_mtime < _JOIN_SECONDS
    return is_fresh and not os.path.lexists(_stream_path(run, replica))


def _numbered_runs(logdir: Path) -> list[tuple[int, str, Path]]:
    matches = [(_RUN.fullmatch(path.name), path) for path in logdir.iterdir() if path.is_dir()]
    return sorted((int(match[1]), match[2] or "", path) for match, path in matches if match)


def find_runs(logdir: object) -> list[Path]:
    """The runs in a log folder, oldest first. A run's own folder gives just that run."""
    folder = local_path(logdir, "logdir")
    if not folder.exists():
        raise FileNotFoundError(f"{folder} does not exist; give the folder passed as logdir")
    if not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file; give the folder passed as logdir")
    if stream_paths(folder):
        return [folder]
    if found := runs_in(folder):
        return found
    nearby = sorted({str(path.parents[1]) for path in folder.glob("*/run-*/*.probe")})
    hint = f"try {', '.join(nearby[:5])}" if nearby else "give the folder passed as logdir"
    if not nearby and _RUN.fullmatch(folder.name):
        return [folder]  # an empty run
    raise FileNotFoundError(f"{folder} holds no probe run; {hint}")
