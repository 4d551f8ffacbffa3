"""What a plan holds, and its form in JSON."""

from __future__ import annotations

import json
import math
from dataclasses import dataclass, field
from typing import Any

from probe._findings.finding import Findings, from_fields, to_fields
from probe._tf.plan.agreement import Errors
from probe._tf.plan.layout import Layout, Setting
from probe._tf.plan.tree import OUTSIDE, Description

POLICIES = ("mixed_float16", "mixed_bfloat16")
SAVES_CASTS = "it has no matrix work, and this saves casts"
_FORMAT, _VERSION = "probe-plan", 1


@dataclass(frozen=True)
class Contents:
    """`after` is None, and `obstacle` says why, where no plan can help."""

    policy: str
    layers: tuple[Description, ...]
    layout: Layout
    reasons: dict[int, str]
    """For each layer that the plan moves to float32, and for OUTSIDE if it casts the outputs."""
    has_loss: bool
    before: Errors | None
    after: Errors | None = None
    loss_scale: float | None = None
    half_share: float | None = None
    """Of the matrix work; None if there is none."""
    obstacle: str = ""
    findings: Findings = field(default_factory=Findings)

    @property
    def is_safe(self) -> bool:
        return self.after is not None and not self.reasons


def to_json(contents: Contents) -> str:
    fields = {
        "format": _FORMAT,
        "version": _VERSION,
        "policy": contents.policy,
        "safe": contents.is_safe,
        "verified": contents.after is not None,
        "has_loss": contents.has_loss,
        "before": _errors_out(contents.before),
        "after": _errors_out(contents.after),
        "loss_scale": contents.loss_scale,
        "half_share": contents.half_share,
        "outputs_reason": contents.reasons.get(OUTSIDE),
        "obstacle": contents.obstacle,
        "findings": list(map(to_fields, contents.findings)),
        "layers": [
            {**layer._asdict(), **setting._asdict(), "reason": contents.reasons.get(number)}
            for number, (layer, setting) in enumerate(
                zip(contents.layers, contents.layout, strict=True)
            )
        ],
    }
    return json.dumps(fields, indent=1, allow_nan=False)


def from_json(data: bytes, source: str) -> Contents:
    """`source` names the file in errors."""
    try:
        fields = json.loads(data)
    except ValueError as error:
        raise ValueError(f"{source} is not a plan: it is not JSON ({error})") from None
    if not isinstance(fields, dict) or fields.get("format") != _FORMAT:
        raise ValueError(f"{source} is not a plan: it was not written by Plan.save")
    if fields.get("version") != _VERSION:
        raise ValueError(
            f"{source} is a plan of version {fields.get('version')!r}, and this probe reads "
            f"version {_VERSION}; upgrade probe"
        )
    try:
        return _contents(fields)
    except KeyError as error:
        raise ValueError(f"{source} is a damaged plan: {error} is missing") from None
    except (TypeError, ValueError, AttributeError) as error:
        raise ValueError(f"{source} is a damaged plan: {error}") from None


def _contents(fields: dict[str, Any]) -> Contents:
    policy, layers = fields["policy"], fields["layers"]
    if policy not in POLICIES:
        raise ValueError(f"its policy is {policy!r}")
    if not layers:
        raise ValueError("it has no layers")
    layout = tuple(Setting(*(layer[name] for name in Setting._fields)) for layer in layers)
    known = (None, "float32", policy.removeprefix("mixed_"))
    if unknown := [dtype for setting in layout for dtype in setting if dtype not in known]:
        raise ValueError(f"{unknown[0]!r} is not a dtype of {policy}")
    reasons = {number: layer["reason"] for number, layer in enumerate(layers)}
    reasons[OUTSIDE] = fields["outputs_reason"]
    return Contents(
        policy=policy,
        layers=tuple(
            Description(str(layer["path"]), layer["kind"], tuple(map(tuple, layer["shapes"])))
            for layer in layers
        ),
        layout=layout,
        reasons={number: str(reason) for number, reason in reasons.items() if reason},
        has_loss=fields["has_loss"],
        before=_errors_in(fields["before"]),
        after=_errors_in(fields["after"]),
        loss_scale=_number(fields["loss_scale"]),
        half_share=_number(fields["half_share"]),
        obstacle=fields["obstacle"],
        findings=Findings(map(from_fields, fields["findings"])),
    )


def _errors_out(errors: Errors | None) -> dict[str, Any] | None:
    """JSON has no infinity."""
    return errors and {k: "inf" if v == math.inf else v for k, v in errors._asdict().items()}


def _errors_in(saved: dict[str, Any] | None) -> Errors | None:
    if saved is None:
        return None
    return Errors(float(saved["loss"]), _number(saved["gradients"]), saved["fault"])


def _number(saved: Any) -> float | None:
    return None if saved is None else float(saved)
