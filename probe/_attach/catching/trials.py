"""Trying another optimizer setting, from the state before the harm, on the kept batches."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from probe._analysis.first_cause import SETTINGS
from probe._analysis.thresholds import IMPROVED, LEAP_ONSET, OPENING_STEPS, SHORT_MEMORY
from probe._core.text import counted, number
from probe._findings.finding import Finding
from probe._findings.parts import Harm
from probe._storage.run_data import RunData
from probe._tf.replay import explaining
from probe._tf.replay.capture import Trace

STEPS = 16


def needs_its_start(finding: Finding) -> bool:
    """Updates that are too small leave the model sound, so any later state will do."""
    return not (finding.symptom and finding.symptom.harm is Harm.LOST_UPDATES)


def try_setting(
    finding: Finding,
    trace: Trace,
    optimizer: Any,
    batches: Sequence[Mapping[str, Any]],
    steps: Sequence[int],
    history: RunData,
) -> Finding | None:
    """A note of the finding's kind, whose fix says what came of it. None if it could not be run."""
    setting = SETTINGS[finding.kind]
    real = history.loss[np.isin(history.steps, steps) & history.has_loss]
    if len(real) < 2:
        return None
    best: tuple[float, np.ndarray] | None = None
    for value in _candidates(setting, history):
        given = explaining.losses_with(trace, batches, optimizer, {setting: value})
        if not given:
            return None
        # Both begin with the same step, but a replay may give the loss before a mean or a weight.
        losses = np.array(given) * (real[0] / given[0] if real[0] * given[0] > 0 else 1)
        if best is None or _end(losses) < _end(best[1]):
            best = value, losses
        if _peak(losses) <= LEAP_ONSET * abs(losses[0]) and _is_lower(_end(losses), losses[0]):
            best = value, losses
            break
    assert best
    value, losses = best
    measure, verb = (_peak, "peaks at") if setting == "beta_2" else (_end, "ends near")
    works = _is_lower(measure(losses), measure(real))
    if setting == "learning_rate":
        works = _is_lower(_peak(losses), _peak(real)) and _end(losses) <= _end(real)
    outcome = (
        f"for {counted(len(losses), 'step')} from step {steps[0]:,}: the loss {verb} "
        f"{number(measure(losses))}, against {number(measure(real))}"
    )
    change = _change(setting, value, history)
    fix = f"{change} (tried {outcome})."
    if not works:
        fix = f"{finding.fix} It did not help to {change} (tried {outcome})."
    return dataclasses.replace(finding, severity="note", fix=fix, verified=works)


def _candidates(setting: str, history: RunData) -> list[float]:
    """The mildest first. Those of the learning rate are factors, since it may be a schedule."""
    if setting == "epsilon":
        powers = 2 if history.optimizer.get("epsilon_under_root") else 1
        return [max(history.optimizer["epsilon"] * f**powers, 1e-30) for f in (1e-6, 1e-12)]
    return [0.1, 0.01, 0.001] if setting == "learning_rate" else [SHORT_MEMORY]


def _change(setting: str, value: float, history: RunData) -> str:
    if setting != "learning_rate":
        return f"give the optimizer {setting}={value:.3g}"
    rate = history.optimizer.get("learning_rate")
    if rate and history.optimizer.get("last_learning_rate", rate) == rate:
        return f"lower the learning rate to {rate * value:.2g}"
    return f"lower the learning rate by a factor of {1 / value:,.0f}"


def _peak(losses: np.ndarray) -> float:
    return float(np.where(np.isnan(losses), np.inf, losses).max())


def _end(losses: np.ndarray) -> float:
    last = losses[-max(len(losses) // 3, OPENING_STEPS) :]
    return float(last.mean()) if np.isfinite(last).all() else np.inf


def _is_lower(loss: float, other: float) -> bool:
    return bool(loss < other and (np.isinf(other) or loss < other - abs(other) * IMPROVED))
