"""The report as one self-contained HTML page."""

from __future__ import annotations

import base64
import hashlib
import html
import math
import string
import zlib
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from probe._analysis.advice import describe_fit, verdict
from probe._analysis.reading import usable_scale
from probe._core.formats import TARGETS
from probe._core.record import EXPONENTS
from probe._core.roles import is_scaled
from probe._core.stats import History
from probe._core.tables import PREDICTION_NOTE
from probe._core.text import printable
from probe._core.zones import Zones
from probe._findings.finding import Finding
from probe._report import figures, layers_picture, pictures
from probe._report.layer_map import LayerMap
from probe._report.report import Report
from probe._report.report_json import tensor_fields, to_json
from probe._report.run_table import headline
from probe._report.thinning import Columns, Thinned
from probe._storage.run_data import RunData

# The columns of all tensors together. Each costs at most about 110 bytes of the page.
_CELLS, _FEWEST_COLUMNS = 48_000, 4
_SHADES, _FAINTEST_DECADE = 15, -4
_HEALTHY = '<p class="finding healthy">No numerical problem found.</p>'


class Page:
    """Reads along with `make_report`."""

    def __init__(self, run: RunData, path: Path) -> None:
        self._path = path
        if self._path.is_dir():
            raise IsADirectoryError(f"{path} is a folder; give a file, such as report.html")
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._run, self._selection = run, pictures.select(run, None, True)
        self._pooled_names = set(self._selection.tensors)
        self._layers = LayerMap(Columns(run, pictures.COLUMNS))
        self._pooled = self._layers.columns.empty()
        each = max(_CELLS // max(len(run.names), 1), _FEWEST_COLUMNS)
        self._columns = Columns(run, min(each, pictures.COLUMNS))
        self._histories: dict[str, dict[str, Any]] = {}

    def add(self, name: str, history: History) -> None:
        thinned = self._layers.columns.thin(name, history)
        self._layers.add(name, thinned)
        if name in self._pooled_names:
            self._pooled += thinned
        if len(self._columns) < len(self._layers.columns):
            thinned = self._columns.thin(name, history)
        self._histories[name] = _packed(thinned)

    def finish(self, report: Report) -> None:
        script, style = _asset("page.js"), _asset("page.css")
        page = string.Template(_asset("page.html")).substitute(
            script=script,
            script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
            style=style,
            headline=_text(headline(self._run)),
            findings="\n".join(map(_finding, report.findings)) or _HEALTHY,
            pictures=self._pictures(report),
            advice=_advice(report),
            note=_text(PREDICTION_NOTE.format(target=self._run.target).replace("\n", " ")),
            # Escaped, no name can close the script element that holds the data.
            data=to_json(self._data(report), compact=True).replace("<", "\\u003c"),
        )
        self._path.write_text(page, encoding="utf-8")

    def _pictures(self, report: Report) -> str:
        run, layers, data, selection = self._run, self._layers, self._pooled, self._selection
        drawn = {
            "Exponent against step": pictures.timeline(
                layers.columns, data, selection, figures.axes(None, 3.9, 7.4)
            ),
            "Exponent histogram": pictures.histogram(
                run, data, selection, figures.axes(None, 3.9, 7.4)
            ),
            "Layer against step": pictures.layers(
                layers,
                report.findings,
                selection,
                figures.axes(None, layers_picture.height(layers)),
            ),
        }
        return "\n".join(_image(description, figure) for description, figure in drawn.items())

    def _data(self, report: Report) -> dict[str, Any]:
        run, columns = self._run, self._columns
        spectra = {spectrum.name: spectrum for spectrum in report.spectra.tensors}
        target = TARGETS[run.target]
        scale = usable_scale(run)
        return {
            "target": {"name": target.name, "max": target.max, **vars(Zones.of(target))},
            "edges": columns.edges.tolist(),
            "scaleBits": np.log2(columns.reduce(np.minimum, scale)).round(2).tolist(),
            "skipped": np.flatnonzero(columns.reduce(np.logical_or, ~run.applied)).tolist(),
            "lastBits": round(math.log2(scale[-1])) if len(scale) else 0,
            "bestBits": report.advice.best and round(math.log2(report.advice.best)),
            "tensors": [
                {
                    **tensor_fields(row),
                    "name": printable(row.name),
                    "isScaled": is_scaled(row.name),
                    "peak": spectra[row.name].peak,
                    "unscaled": _cropped(spectra[row.name].histogram),
                    "history": self._histories[row.name],
                }
                for row in report.tensors
            ],
        }


def _cropped(histogram: np.ndarray) -> dict[str, Any]:
    used = _used(histogram)
    return {"low": int(EXPONENTS[used.start]), "counts": histogram[used].tolist()}


def _used(histogram: np.ndarray) -> slice:
    used = np.flatnonzero(histogram)
    return slice(used[0], used[-1] + 1) if len(used) else slice(0, 0)


def _packed(thinned: Thinned) -> dict[str, Any]:
    """A row of bytes for each column: flags, the zeros' shade, then each exponent's shade."""
    used = _used(thinned.histogram.sum(axis=0))
    counts = np.column_stack([thinned.zeros, thinned.histogram[:, used]])
    decades = np.log10(np.maximum(counts, 1) / np.maximum(thinned.size, 1)[:, None])
    shades = np.clip(np.ceil(_SHADES * (1 - decades / _FAINTEST_DECADE)), 1, _SHADES) * (counts > 0)
    flags = (thinned.nonfinite > 0) + 2 * (thinned.overflow > 0)
    cells = np.column_stack([flags, shades]).astype(np.uint8)
    return {
        "low": int(EXPONENTS[used.start]),
        "bins": counts.shape[1] - 1,
        "cells": base64.b64encode(zlib.compress(cells.tobytes())).decode(),
    }


def _asset(name: str) -> str:
    return (resources.files(__package__) / name).read_text(encoding="utf-8")


def _text(text: str) -> str:
    return html.escape(printable(text))


def _image(description: str, figure: Figure) -> str:
    data = base64.b64encode(figures.png(figure, dpi=150)).decode()
    return f'<img alt="{description}" src="data:image/png;base64,{data}">'


def _finding(finding: Finding) -> str:
    details = {"Where": finding.where, "Fix": finding.fix}
    return (
        f'<div class="finding {_text(finding.severity)}">'
        f'<p><b class="severity">{_text(finding.severity)}</b> '
        f"<code>{_text(finding.kind)}</code></p>"
        f"<p>{_text(finding.message)}</p>"
        + "".join(f"<p><b>{key}:</b> {_text(value)}</p>" for key, value in details.items() if value)
        + "</div>"
    )


def _advice(report: Report) -> str:
    advice = report.advice
    fits = ", ".join(f"{name}: {describe_fit(fit)}" for name, fit in advice.formats.items())
    asides = [
        *advice.caveats,
        *[f"Predicted fit of the range, under one scale. {fits}."] * bool(fits),
    ]
    return f"<p>{_text(verdict(advice))}</p>" + "".join(
        f'<p class="aside">{_text(aside)}</p>' for aside in asides
    )
