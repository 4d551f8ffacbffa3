"""A log folder: a subfolder for each run, and in it a file for each replica."""

from __future__ import annotations

import os
import re
import time
from pathlib import Path

_RUN = re.compile(r"run-(\d+)(?:-(\w+))?")
_STREAM = re.compile(r"replica-\d+\.probe")
# Workers start together. A run that has waited longer for one belongs to an earlier job.
_JOIN_SECONDS = 300


def stream_path(run: Path, replica: int) -> Path:
    return run / f"replica-{replica}.probe"


def stream_paths(run: Path) -> list[Path]:
    return [path for path in run.iterdir() if _STREAM.fullmatch(path.name)]


def new_run(logdir: Path, replica: int, job: str | None) -> Path:
    """Make a folder for a run. Workers that give the same `job` get the same one."""
    logdir.mkdir(parents=True, exist_ok=True)
    while True:
        existing = _numbered_runs(logdir)
        same_job = [run for _, run_job, run in existing if job and run_job == job]
        if same_job and _awaits(same_job[-1], replica):
            return same_job[-1]
        number = existing[-1][0] + 1 if existing else 0
        run = logdir / (f"run-{number:04d}" + (f"-{job}" if job else ""))
        try:
            run.mkdir()
        except FileExistsError:
            if not run.is_dir():
                raise
        else:
            return run


def _awaits(run: Path, replica: int) -> bool:
    is_fresh = time.time() - run.stat().st_mtime < _JOIN_SECONDS
    return is_fresh and not stream_path(run, replica).exists()


def _numbered_runs(logdir: Path) -> list[tuple[int, str, Path]]:
    matches = [(_RUN.fullmatch(path.name), path) for path in logdir.iterdir() if path.is_dir()]
    return sorted((int(match[1]), match[2] or "", path) for match, path in matches if match)


def find_runs(folder: str | os.PathLike[str]) -> list[Path]:
    """The runs in a log folder, oldest first. A run's own folder gives just that run."""
    folder = Path(folder).expanduser()
    if not folder.exists():
        raise FileNotFoundError(f"{folder} does not exist; give the folder passed as logdir")
    if not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file; give the folder passed as logdir")
    if stream_paths(folder):
        return [folder]
    if found := [run for _, _, run in _numbered_runs(folder) if stream_paths(run)]:
        return found
    nearby = sorted({str(path.parents[1]) for path in folder.glob("*/run-*/*.probe")})
    hint = f"try {', '.join(nearby[:5])}" if nearby else "give the folder passed as logdir"
    raise FileNotFoundError(f"{folder} holds no probe run; {hint}")
