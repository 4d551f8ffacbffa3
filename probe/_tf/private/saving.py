"""Keeping probe's ops out of a SavedModel, which must load and run without probe.

TensorFlow traces each tf.function afresh to save it, and probe adds nothing to such a trace. That
leaves the concrete functions that the user traced beforehand, which are traced afresh here.
"""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable, Mapping
from typing import Any

from probe._core.patching import Patches, unconverted
from probe._core.private import imported
from probe._tf.private import graphs, names
from probe._tf.private.functions import FUNCTION, is_tf_function

save = imported("tensorflow.python.saved_model.save")
signature_serialization = imported("tensorflow.python.saved_model.signature_serialization")
concrete_function = imported("tensorflow.python.eager.polymorphic_function.concrete_function")

Method = Callable[..., Any]

_watched_graphs: weakref.WeakSet[Any] = weakref.WeakSet()
_patches = Patches()


@names.SAVING.otherwise(None)
def keep_out(graph: Any) -> None:
    """Call it while `graph` is traced. It holds while that lives, which may outlast a Probe."""
    if hasattr(graph, "_probe_function") or (function := _being_traced()) is None:
        return
    # A trace does not know its function, and the user need not keep that.
    graph._probe_function = function._clone(function.python_function)
    _watched_graphs.add(graph)
    _patches.add(save, "_build_meta_graph", _save)
    weakref.finalize(graph, _unpatch_if_last).atexit = False


def _unpatch_if_last() -> None:
    if not list(_watched_graphs):
        _patches.remove_all()


def _being_traced() -> Any:
    frame = inspect.currentframe()
    while frame is not None:
        is_method = frame.f_globals.get("__name__") == FUNCTION.__module__
        if is_method and is_tf_function(found := frame.f_locals.get("self")):
            return found
        frame = frame.f_back
    return None


def _save(build: Method, *args: Any, **kwargs: Any) -> Any:
    def sign(method: Method, signatures: Any) -> Any:
        if isinstance(signatures, Mapping):
            return method({key: _without_probe(each) for key, each in signatures.items()})
        return method(_without_probe(signatures))

    def store(method: Method, view: Any, concrete: Any) -> Any:
        return method(view, _without_probe(concrete))

    @unconverted
    def call(method: Method, concrete: Any, /, *args: Any, **kwargs: Any) -> Any:
        return method(_without_probe(concrete), *args, **kwargs)

    with Patches() as patches:
        patches.add(signature_serialization, "canonicalize_signatures", sign)
        patches.add(save._AugmentedGraphView, "_maybe_uncache_variable_captures", store)
        patches.add(concrete_function.ConcreteFunction, "__call__", call)
        return build(*args, **kwargs)


def _without_probe(concrete: Any) -> Any:
    function = getattr(getattr(concrete, "graph", None), "_probe_function", None)
    if function is None or not graphs.is_saving():  # another thread may be training
        return concrete
    args, kwargs = concrete.structured_input_signature
    return function.get_concrete_function(*args, **kwargs)
