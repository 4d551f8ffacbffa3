"""What the page's table and slider are made from."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from probe._analysis.names import separator
from probe._analysis.reading import usable_scale
from probe._analysis.spectrum import noise_in
from probe._core.record import EXPONENTS
from probe._core.roles import is_scaled, path_of, role_of
from probe._core.text import printable
from probe._report.html.histories import used_bins
from probe._report.json import tensor_fields
from probe._report.model.folding import fold, pattern
from probe._report.model.report import Report
from probe._report.model.scale_limits import scale_limits


def tables(report: Report) -> dict[str, Any]:
    """Tensors and layers are referred to by their places in these lists."""
    numbers = {row.name: number for number, row in enumerate(report.tensors)}
    layers, failure = [printable(layer) for layer in report.layers.order], report.spectra.failure
    return {
        "tensors": _tensors(report),
        "layers": layers,
        "folds": [
            {"label": pattern([layers[at] for at in group]), "layers": group}
            for group in fold(layers)
        ],
        "findings": [
            {"step": finding.step, "tensors": [numbers[name] for name in names]}
            for finding, names in zip(report.findings, report.subjects, strict=True)
        ],
        "bits": _bits(report),
        "isBeyondScaling": bool(report.advice.obstacle),
        "routineSkips": int(report.skips.is_routine.sum()),
        "failedAt": int(report.run.steps[failure.onset]) if failure else None,
    }


def _tensors(report: Report) -> list[dict[str, Any]]:
    spectra = {spectrum.name: spectrum for spectrum in report.spectra.tensors}
    limits, noise = scale_limits(report), noise_in(report.spectra.tensors)
    places = {layer: place for place, layer in enumerate(report.layers.order)}
    return [
        {
            **tensor_fields(row),
            "name": printable(row.name),
            "role": role_of(row.name).prefix,
            "leaf": "" if role_of(row.name).is_tapped else printable(_leaf(row.name)),
            "layer": places[layer] if (layer := report.layers.of.get(row.name)) in places else None,
            "harmStep": row.first_harm_step,
            "isScaled": is_scaled(row.name),
            "isNoise": row.name in noise,
            "limits": limits.get(row.name),
            "unscaled": _cropped(spectra[row.name].histogram) if is_scaled(row.name) else None,
        }
        for row in report.tensors
    ]


def _leaf(name: str) -> str:
    return path_of(name).rpartition(separator(path_of(name)))[2]


def _cropped(histogram: np.ndarray) -> dict[str, Any]:
    used = used_bins(histogram)
    return {"low": int(EXPONENTS[used.start]), "counts": histogram[used].tolist()}


def _bits(report: Report) -> dict[str, int | None]:
    """Loss scales, as powers of two. The one in use is the last before any failure."""
    advice, failure = report.advice, report.spectra.failure
    used = usable_scale(report.run)[: failure.onset + 1 if failure else None]
    scales = {
        "used": used[-1] if len(used) else 1,
        "best": advice.best,
        "lowest": advice.lowest,
        "highest": advice.highest,
    }
    return {key: round(math.log2(scale)) if scale else None for key, scale in scales.items()}
