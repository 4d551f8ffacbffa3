"""What every form of a report says, gathered in one pass over a run."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from probe._analysis.advice import ScaleAdvice, advise
from probe._analysis.findings import conclude
from probe._analysis.reading import histories
from probe._analysis.spectrum import Spectra
from probe._analysis.survey import Survey
from probe._core.formats import TARGETS
from probe._core.stats import History
from probe._findings.finding import Findings
from probe._report.risk import Totals, most_at_risk, total
from probe._storage.run_data import RunData


@dataclass(frozen=True)
class Report:
    run: RunData
    findings: Findings
    advice: ScaleAdvice
    tensors: list[Totals]
    """Most at risk first."""
    spectra: Spectra


def make_report(run: RunData, readers: Sequence[Callable[[str, History], None]] = ()) -> Report:
    """`readers` are shown each tensor too, since reading a long run is most of the work."""
    survey, spectra, rows = Survey(run), Spectra(run), []
    for name, history in histories(run, "reading the run"):
        for reader in (survey.add, spectra.add, *readers):
            reader(name, history)
        rows.append(total(run, name, history))
    advice = advise(spectra, TARGETS[run.target])
    return Report(run, conclude(survey), advice, most_at_risk(rows), spectra)
