"""A numerics probe for low-precision training, in TensorFlow, JAX and Keras.

Importing it loads no framework; the names that need one load on first use.
"""

import importlib
from typing import TYPE_CHECKING, Any

from probe._analysis.advice import ScaleAdvice
from probe._analysis.compare import Comparison
from probe._core.record import EXPONENTS
from probe._core.stats import History, Stats
from probe._failure import Failure
from probe._findings.errors import NumericsError
from probe._findings.finding import Finding, Findings
from probe._run import Run, compare, load, runs
from probe._scaler.loading import register_with_keras as _register_with_keras
from probe._scan import scan

if TYPE_CHECKING:
    from probe._attach.callback import Callback
    from probe._attach.watcher import Probe
    from probe._overhead.measure import overhead
    from probe._scaler.keras_3 import LossScaleOptimizer
    from probe._tf.plan.planner import plan
    from probe._tf.plan.result import Plan
    from probe._tf.replay.explaining import explain
    from probe._tf.replay.timing import explain_speed

__version__ = "0.2.0"
__all__ = [
    "EXPONENTS",
    "Callback",
    "Comparison",
    "Failure",
    "Finding",
    "Findings",
    "History",
    "LossScaleOptimizer",
    "NumericsError",
    "Plan",
    "Probe",
    "Run",
    "ScaleAdvice",
    "Stats",
    "compare",
    "explain",
    "explain_speed",
    "load",
    "overhead",
    "plan",
    "runs",
    "scan",
]

_LAZY = {
    "Callback": "_attach.callback",
    "Plan": "_tf.plan.result",
    "LossScaleOptimizer": "_scaler.keras_3",
    "Probe": "_attach.watcher",
    "explain": "_tf.replay.explaining",
    "explain_speed": "_tf.replay.timing",
    "overhead": "_overhead.measure",
    "plan": "_tf.plan.planner",
}

_register_with_keras()


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'probe' has no attribute {name!r}")
    try:
        module = importlib.import_module(f"probe.{_LAZY[name]}")
    except ModuleNotFoundError as error:
        if error.name not in ("tensorflow", "keras"):
            raise
        need = "Keras: pip install keras"
        if name not in ("Callback", "LossScaleOptimizer"):
            need = "TensorFlow, and works with no other framework yet: pip install tensorflow"
        elif error.name == "tensorflow":
            need = "a backend for Keras: pip install tensorflow, or set KERAS_BACKEND=jax"
        raise ModuleNotFoundError(f"probe.{name} needs {need}", name=error.name) from None
    return getattr(module, name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
