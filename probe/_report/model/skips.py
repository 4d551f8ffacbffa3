"""Which skipped steps are no more than a loss scaler at work."""

from __future__ import annotations

from probe._analysis.spectrum import Spectra
from probe._findings.finding import Findings

_TOO_MANY = ("skipped-steps", "loss-scale-falling")


class Skips:
    """Each array has a value for every step."""

    def __init__(self, spectra: Spectra, findings: Findings) -> None:
        run = spectra.run
        self.is_by_scale = ~run.applied & ~spectra.spoilt_forward
        """Skipped before any failure, with a sound forward pass."""
        if spectra.failure:
            self.is_by_scale[spectra.failure.onset :] = False
        self.is_routine = self.is_by_scale.copy()
        """Those of them that no finding complains of."""
        for finding in findings:
            if finding.kind in _TOO_MANY and finding.step is not None:
                self.is_routine &= run.steps < finding.step
