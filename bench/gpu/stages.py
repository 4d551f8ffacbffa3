"""Running the command's stages, each in a process of its own, with a log and a time limit."""

from __future__ import annotations

import os
import signal
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Stage:
    name: str
    outcome: str
    """passed, failed, timed out or skipped."""
    seconds: float = 0.0
    detail: str = ""


@dataclass(frozen=True)
class Runner:
    root: Path
    logs: Path
    environment: dict[str, str]

    def run(self, name: str, commands: list[list[object]], limit_s: float) -> Stage:
        """Runs the commands in turn, up to the first that fails."""
        started, outcome = time.monotonic(), "passed"
        path = self.log_of(name)
        with path.open("w") as log:
            for command in commands:
                try:
                    process = subprocess.Popen(
                        [str(part) for part in command],
                        cwd=self.root,
                        env=self.environment,
                        stdout=log,
                        stderr=subprocess.STDOUT,
                        start_new_session=True,
                    )
                except FileNotFoundError:
                    return Stage(name, "failed", detail=f"{command[0]} is not installed")
                outcome = _wait(process, started + limit_s - time.monotonic())
                if outcome != "passed":
                    break
        detail = "" if outcome == "passed" else f"{self.last_line(name)[:200]} (see {path})"
        print(f"{name}: {outcome}", flush=True)
        return Stage(name, outcome, time.monotonic() - started, detail)

    def log_of(self, name: str) -> Path:
        return self.logs / f"{name.replace(' ', '-')}.log"

    def last_line(self, name: str) -> str:
        return self.log_of(name).read_text(errors="replace").strip().rpartition("\n")[2]


def _wait(process: subprocess.Popen, limit_s: float) -> str:
    try:
        return "failed" if process.wait(max(limit_s, 0)) else "passed"
    except subprocess.TimeoutExpired:
        return "timed out"
    finally:
        # With its children, which would otherwise share the GPU with the next stage.
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
