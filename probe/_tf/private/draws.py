"""Making two traces of a model draw the same random numbers, whatever their dtypes."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from probe._core.patching import Patches
from probe._core.private import imported
from probe._tf.private.graphs import current_graph

gen_random_ops = imported("tensorflow.python.ops.gen_random_ops")
gen_stateless_random_ops_v2 = imported("tensorflow.python.ops.gen_stateless_random_ops_v2")

_STATEFUL = {
    "random_uniform": tf.random.stateless_uniform,
    "random_standard_normal": tf.random.stateless_normal,
    "truncated_normal": tf.random.stateless_truncated_normal,
}
_STATELESS_NORMALS = ("stateless_random_normal_v2", "stateless_truncated_normal_v2")
# Uniform draws are the middles of this many bins. Those are exact in bfloat16, and far enough
# apart that rounding a dropout rate changes no mask.
_BINS = 32


@contextlib.contextmanager
def repeatable_draws() -> Iterator[None]:
    """For the graph that is being traced. No generator outside it moves."""
    graph, count = tf.compat.v1.get_default_graph(), 0

    def is_ours() -> bool:
        inner = current_graph()
        while inner is not None and inner is not graph:
            inner = getattr(inner, "outer_graph", None)
        return inner is not None

    def stateful(draw: Any, original: Any, shape: Any, dtype: Any, **kwargs: Any) -> Any:
        nonlocal count
        if not is_ours():
            return original(shape, dtype, **kwargs)
        count += 1
        return draw(shape, seed=[count, 0], dtype=dtype)

    def stateless(shape_draw: Any, original: Any, *args: Any, **kwargs: Any) -> Any:
        if not is_ours():
            return original(*args, **kwargs)
        drawn = original(*args, **kwargs | {"dtype": tf.float32})
        return tf.cast(shape_draw(drawn), kwargs.get("dtype", tf.float32))

    graph.seed = 1  # for the rarer random ops
    with Patches() as patches:
        for name, draw in _STATEFUL.items():
            patches.add(gen_random_ops, name, functools.partial(stateful, draw))
        module = gen_stateless_random_ops_v2
        patches.add(module, "stateless_random_uniform_v2", functools.partial(stateless, _binned))
        for name in _STATELESS_NORMALS:
            patches.add(module, name, functools.partial(stateless, tf.identity))
        yield


def _binned(uniform: Any) -> Any:
    return (tf.floor(uniform * _BINS) + 0.5) / _BINS
