"""Reports for scripts."""

from __future__ import annotations

import dataclasses
import json
import math
from typing import Any

from probe._report.model.report import Report
from probe._report.model.risk import Totals

_FINDING_FIELDS = ("severity", "kind", "where", "message", "fix", "step", "verified")
_TENSOR_FIELDS = (
    "name",
    "dtype",
    "values",
    "max_abs",
    "norm",
    "error",
    "update_ratio",
    "nonfinite_steps",
    "first_nonfinite_step",
)


def report_fields(report: Report) -> dict[str, Any]:
    run, advice = report.run, dataclasses.asdict(report.advice)
    ends = [0, -1] if len(run.steps) else []
    return {
        "findings": [{key: getattr(f, key) for key in _FINDING_FIELDS} for f in report.findings],
        "checked": report.findings.checked,
        "label": run.label,
        "target": run.scaled.name if run.scaled else run.target,
        "steps": len(run.steps),
        "step_range": run.steps[ends].tolist(),
        "loss": run.loss[ends].tolist(),
        "loss_scale": run.loss_scale[ends].tolist(),
        "skipped": int((~run.applied).sum()),
        "dropped": run.dropped,
        "replicas": run.replicas,
        "missing_replicas": run.missing_replicas,
        "finished": not run.is_unfinished,
        "damage": run.damage,
        "advice": {**advice, "scales": list(advice["scales"].values())},
        "layers": [
            {"name": row.layer, **row.errors, "cost": row.cost, "keep_wider": row.keep_wider}
            for row in report.layer_errors
        ],
        "tensors": [tensor_fields(row) for row in report.tensors],
    }


def tensor_fields(row: Totals) -> dict[str, Any]:
    return {**{key: getattr(row, key) for key in _TENSOR_FIELDS}, **row.counts}


def to_json(value: Any, *, compact: bool = False) -> str:
    """Strict JSON, in ASCII. It has no NaN or inf, so they become null."""
    layout: dict[str, Any] = {"separators": (",", ":")} if compact else {"indent": 2}
    return json.dumps(_finite(value), allow_nan=False, **layout)


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
