"""What every form of a report says, gathered in one pass over a run."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from probe._analysis.advice import ScaleAdvice, advise
from probe._analysis.findings import conclude
from probe._analysis.norms import GradientNorm
from probe._analysis.reading import tracks
from probe._analysis.rounding import LayerError
from probe._analysis.spectrum import Spectra, noise_in
from probe._analysis.survey import Survey
from probe._core.formats import TARGETS
from probe._findings.finding import Findings
from probe._report.model.layers import Layers
from probe._report.model.risk import Totaller, Totals, most_at_risk
from probe._report.model.skips import Skips
from probe._report.model.subjects import subjects
from probe._storage.run_data import RunData
from probe._storage.track import Track


@dataclass(frozen=True)
class Report:
    run: RunData
    findings: Findings
    subjects: list[list[str]]
    """For each finding, the tensors that it is about."""
    advice: ScaleAdvice
    tensors: list[Totals]
    """The findings' first, and then the most at risk."""
    layers: Layers
    spectra: Spectra
    gradient_norm: np.ndarray
    skips: Skips
    layer_errors: list[LayerError]
    """The largest first. Empty unless the run's target is a scaled format."""


def make_report(run: RunData, readers: Sequence[Callable[[str, Track], None]] = ()) -> Report:
    """`readers` are shown each tensor too, since reading a long run is most of the work."""
    survey, spectra, norm = Survey(run), Spectra(run), GradientNorm(run)
    totaller = Totaller(survey)
    for name, track in tracks(run, "reading the run"):
        for reader in (survey.add, totaller.add, spectra.add, norm.add, *readers):
            reader(name, track)
    advice = advise(spectra, TARGETS[run.target])
    findings, layers = conclude(survey, spectra, advice), Layers(run)
    skips = Skips(spectra, findings)
    rows = most_at_risk(list(totaller.rows(skips)), noise_in(spectra.tensors))
    about = [subjects(finding, rows, layers) for finding in findings]
    leading = [names[0] for names in about if names] + [name for names in about for name in names]
    by_name = {row.name: row for row in rows}
    rows = [by_name[name] for name in dict.fromkeys([*leading, *by_name])]
    return Report(
        run,
        findings,
        about,
        advice,
        rows,
        layers,
        spectra,
        norm.values,
        skips,
        survey.rounding.layers(),
    )
