"""Running the command's stages, each in a process of its own, with a time limit."""

from __future__ import annotations

import os
import signal
import subprocess
import tempfile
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
    """The last line of its output, or why it was skipped."""


@dataclass(frozen=True)
class Runner:
    root: Path
    log: Path
    """Gains each stage's output once that stage has ended."""
    environment: dict[str, str]

    def run(self, name: str, commands: list[list[object]], limit_s: float) -> Stage:
        """Runs the commands in turn, up to the first that fails."""
        started, outcome = time.monotonic(), "passed"
        with tempfile.TemporaryFile("w+", errors="replace") as output:
            for command in commands:
                try:
                    process = subprocess.Popen(
                        [str(part) for part in command],
                        cwd=self.root,
                        env=self.environment,
                        stdout=output,
                        stderr=subprocess.STDOUT,
                        start_new_session=True,
                    )
                except FileNotFoundError:
                    return Stage(name, "failed", detail=f"{command[0]} is not installed")
                outcome = _wait(process, started + limit_s - time.monotonic())
                if outcome != "passed":
                    break
            output.seek(0)
            text = output.read().strip()
        self.note(f"{name}: {outcome}", text)
        print(f"{name}: {outcome}", flush=True)
        return Stage(name, outcome, time.monotonic() - started, text.rpartition("\n")[2])

    def note(self, heading: str, text: str) -> None:
        with self.log.open("ab", buffering=0) as log:  # one write, as stages run side by side
            log.write(f"==== {heading}\n{text}\n\n".encode())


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
