"""What every form of a report says, gathered in one pass over a run."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from probe._data.finding import Findings
from probe._data.formats import TARGETS
from probe._data.stats import History
from probe._diagnosis.advice import ScaleAdvice, advise
from probe._diagnosis.findings import conclude
from probe._diagnosis.reading import histories
from probe._diagnosis.spectrum import Spectra
from probe._diagnosis.survey import Survey
from probe._output.risk import Totals, most_at_risk, total

if TYPE_CHECKING:
    from probe._run import Run


@dataclass(frozen=True)
class Report:
    run: Run
    findings: Findings
    advice: ScaleAdvice
    tensors: list[Totals]
    """Most at risk first."""
    spectra: Spectra


def make_report(run: Run, readers: Sequence[Callable[[str, History], None]] = ()) -> Report:
    """`readers` are shown each tensor too, since reading a long run is most of the work."""
    survey, spectra, rows = Survey(run), Spectra(run), []
    for name, history in histories(run, "reading the run"):
        for reader in (survey.add, spectra.add, *readers):
            reader(name, history)
        rows.append(total(run, name, history))
    advice = advise(spectra, TARGETS[run.target])
    return Report(run, conclude(survey), advice, most_at_risk(rows), spectra)
