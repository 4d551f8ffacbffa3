"""A run's report as text."""

from __future__ import annotations

from typing import TYPE_CHECKING

from probe._output.run_table import headline

if TYPE_CHECKING:
    from probe._run import Run


def summary(run: Run) -> str:
    """The headline and the findings."""
    return f"{headline(run)}\n\n{run.findings()}"
