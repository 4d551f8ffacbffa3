"""The exception that stop_on_error raises."""

from __future__ import annotations

from probe._findings.finding import Findings


class NumericsError(RuntimeError):
    """Training was stopped, as asked, because it was being harmed. `findings` says how."""

    def __init__(self, findings: Findings, advice: str = "") -> None:
        super().__init__(findings)
        self.findings, self._advice = findings, advice

    def __str__(self) -> str:
        return f"training was stopped by stop_on_error\n{self.findings}\n{self._advice}".rstrip()
