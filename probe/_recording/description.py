"""What a run's log says of its model and its optimizer: a name, a first step and some settings."""

from __future__ import annotations

import numbers
import re
import statistics
from collections.abc import Iterable, Sequence
from typing import Any

from probe._keras import keras_parts
from probe._recording.recorder import Recorder
from probe._scan import scan

_MATRICES_READ, _RATES_READ = 5, 16


def start(recorder: Recorder, run: int, optimizer: Any, variables: Sequence[Any]) -> None:
    """Before the first update of a Keras optimizer, which may have come from a checkpoint."""
    pipeline = recorder.open_pipeline
    if pipeline is None or (run in pipeline.runs and pipeline.runs[run].has_stepped):
        return
    with recorder.warn.on_failure("read the optimizer's settings"):
        inner = getattr(optimizer, "inner_optimizer", optimizer)
        summed = getattr(inner, "gradient_accumulation_steps", None) or 1
        settings = _settings(inner) | weight_size(variables)
        pipeline.start(run, int(_value(getattr(inner, "iterations", 0))) * summed, settings)


def learning_rate(optimizer: Any, *, at_its_highest: bool = False) -> float | None:
    """None for a schedule of the user's own, which must not be called.

    Only one of Keras's schedules can say what it was `at_its_highest`.
    """
    inner = getattr(optimizer, "inner_optimizer", optimizer)
    if schedule := next(filter(_is_keras_schedule, vars(inner).values()), None):
        now = int(_value(inner.iterations))
        steps = {now * n // _RATES_READ for n in range(_RATES_READ)} if at_its_highest else ()
        return max(_value(schedule(step)) for step in (now, *steps))
    if type(inner).__module__.startswith("tf_keras."):
        rate = inner.learning_rate
    else:
        variables = getattr(inner, "variables", None)
        variables = variables if isinstance(variables, list) else []
        rate = next((v for v in variables if v.name == "learning_rate"), None)
    return _value(rate) if rate is not None and _is_number(rate) else None


def _is_keras_schedule(value: Any) -> bool:
    package, *folders = type(value).__module__.split(".")
    return package in keras_parts.PACKAGES and "schedules" in folders


def _settings(optimizer: Any) -> dict[str, Any]:
    found = {
        "learning_rate": learning_rate(optimizer),
        "beta_2": getattr(optimizer, "beta_2", None),
    }
    has_root = hasattr(optimizer, "centered")  # RMSprop
    if has_root or found["beta_2"] is not None:
        found["epsilon"] = getattr(optimizer, "epsilon", None)
    known = {k: _value(v) for k, v in found.items() if v is not None and _is_number(v)}
    return {"kind": type(optimizer).__name__, "epsilon_under_root": has_root, **known}


def _value(number: Any) -> float:
    return float(number.numpy() if hasattr(number, "numpy") else number)


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) or (hasattr(value, "numpy") and not tuple(value.shape))


def weight_size(variables: Sequence[Any]) -> dict[str, float]:
    """The root mean square of a typical weight matrix."""
    matrices = [v for v in variables if len(v.shape) > 1 and "float" in str(v.dtype)]
    some = matrices[:: len(matrices) // _MATRICES_READ + 1]
    sizes = [stats.norm / stats.size**0.5 for stats in scan(some) if stats.norm > 0]
    return {"weight_size": statistics.median(sizes)} if sizes else {}


def name_run(
    recorder: Recorder, run: int, optimizer: Any, models: Iterable[Any], variables: Sequence[Any]
) -> None:
    """After the smallest model that has these variables, unless the user named the optimizer."""
    if optimizer is not None and _was_named(getattr(optimizer, "inner_optimizer", optimizer)):
        return
    trained = set(map(id, variables))
    parts = (part for model in models for part in keras_parts.layers_of(model) or [model])
    owners = [part for part in parts if trained <= set(map(id, part.trainable_variables))]
    whole = [owner for owner in owners if keras_parts.is_keras_model(owner)] or owners
    owner = min(whole, key=lambda part: len(part.trainable_variables), default=None)
    if name := getattr(owner, "name", None):
        others = [info.about["label"] for n, info in enumerate(recorder.sites.runs) if n != run]
        recorder.describe(run, label=f"{name}#{run + 1}" if name in others else str(name))


def _was_named(optimizer: Any) -> bool:
    """Keras names an optimizer after its class, and numbers it."""
    name = re.sub(r"_\d+$|_", "", str(getattr(optimizer, "name", ""))).lower()
    return bool(name) and all(name != kind.__name__.lower() for kind in type(optimizer).__mro__)
