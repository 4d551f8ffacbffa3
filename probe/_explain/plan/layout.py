"""The dtype and the casts of every layer: reading them from a model, and giving them to one."""

from __future__ import annotations

from typing import NamedTuple

from probe._explain.plan.casts import Casts
from probe._explain.plan.tree import Tree
from probe._tf.private import policies
from probe._tf.private.policies import HALF_NAMES, Undo


class Setting(NamedTuple):
    """A `dtype` of None leaves the layer alone. `inputs` and `outputs` are as in `Casts`."""

    dtype: str | None
    inputs: str | None = None
    outputs: str | None = None


Layout = tuple[Setting, ...]
"""A setting for each layer of a `Tree`."""


def policy_of(dtype: str) -> str:
    return f"mixed_{dtype}" if dtype in HALF_NAMES else dtype


def under_policy(tree: Tree, half: str) -> Layout:
    """The model as the policy alone would make it.

    In a model that is already mixed, the float32 layers are its author's choice, and they stay.
    """
    dtypes = [layer.compute_dtype for layer in tree.layers]
    is_mixed = any(dtype in HALF_NAMES for dtype in dtypes)
    movable = HALF_NAMES if is_mixed else ("float32", dtypes[0])

    def moved(dtype: str | None) -> str | None:
        return half if dtype in movable else dtype if dtype == "float32" else None

    def setting(number: int) -> Setting:
        layer = tree.layers[number]
        is_quantized = getattr(layer.dtype_policy, "quantization_mode", None)
        casts = policies.wrapper_of(layer) or Casts(None, None)
        inputs, outputs = (moved(d) if is_mixed else d for d in (casts.inputs, casts.outputs))
        if tree.is_graph(number):
            inputs = None if policies.narrows_inputs(layer) else "float32"
        return Setting(None if is_quantized else moved(dtypes[number]), inputs, outputs)

    return tuple(map(setting, tree))


def install(tree: Tree, layout: Layout) -> Undo:
    """Change the model. Closing the result changes it back."""
    with Undo() as undo:
        for number, (layer, setting) in enumerate(zip(tree.layers, layout, strict=True)):
            if setting.dtype is None:
                continue
            policies.set_policy(layer, policy_of(setting.dtype), undo)
            policies.unwrap_call(layer, undo)
            policies.forget_traces(layer, undo)
            inputs = setting.inputs
            if inputs and tree.is_graph(number):
                policies.widen_inputs(layer, undo)
                inputs = None
            if inputs or setting.outputs:
                policies.wrap_call(layer, Casts(inputs, setting.outputs), undo)
        return undo.pop_all()
