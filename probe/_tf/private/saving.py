"""Keeping probe's ops out of a SavedModel, which must load and run without probe.

TensorFlow traces each tf.function afresh to save it, and probe adds nothing to such a trace. That
leaves the signatures that the user traced beforehand.
"""

from __future__ import annotations

import gc
from collections.abc import Callable, Mapping
from typing import Any

from tensorflow.python.saved_model import signature_serialization

from probe._tf.private import graphs
from probe._tf.private.functions import FUNCTION


def interceptors() -> list[tuple[Any, str, Callable[..., Any]]]:
    return [(signature_serialization, "canonicalize_signatures", _canonicalise)]


def _canonicalise(method: Callable[[Any], Any], signatures: Any) -> Any:
    if isinstance(signatures, Mapping):
        return method({key: _without_probe(function) for key, function in signatures.items()})
    return method(_without_probe(signatures))


def _without_probe(concrete: Any) -> Any:
    captures = getattr(getattr(concrete, "graph", None), "external_captures", ())
    if not any(map(graphs.is_hidden, captures)):
        return concrete
    # A trace does not know its function.
    for function in (found for found in gc.get_objects() if type(found) is FUNCTION):
        if any(concrete is trace for trace in function._function_cache.values()):
            args, kwargs = concrete.structured_input_signature
            return function.get_concrete_function(*args, **kwargs)
    return concrete
