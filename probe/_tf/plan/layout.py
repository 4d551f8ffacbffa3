"""The dtype and the casts of every layer: reading them from a model, and giving them to one."""

from __future__ import annotations

from typing import Any, NamedTuple

from probe._tf.plan.casts import Casts
from probe._tf.plan.tree import Tree
from probe._tf.private import layer_kinds, policies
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


def setting_of(layer: Any) -> Setting:
    """As the layer is now."""
    dtype, casts = layer.compute_dtype, policies.wrapper_of(layer) or Casts(None, None)
    is_known = dtype in ("float32", *HALF_NAMES) and layer.dtype_policy.name == policy_of(dtype)
    inputs = casts.inputs
    if layer_kinds.is_graph(layer):
        inputs = None if policies.narrows_inputs(layer) else "float32"
    return Setting(dtype if is_known else None, inputs, casts.outputs)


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
        _, *casts = setting_of(layer)
        inputs, outputs = map(moved, casts) if is_mixed else casts
        return Setting(None if is_quantized else moved(dtypes[number]), inputs, outputs)

    return tuple(map(setting, tree))


def in_float32(tree: Tree) -> Layout:
    def setting(number: int) -> Setting:
        dtype = setting_of(tree.layers[number]).dtype
        return Setting(dtype and "float32", "float32" if tree.is_graph(number) else None)

    return tuple(map(setting, tree))


def install(tree: Tree, layout: Layout) -> Undo:
    """Change the model. Closing the result changes it back."""
    with Undo() as undo:
        for layer, setting in zip(tree.layers, layout, strict=True):
            if setting.dtype:
                give(layer, setting, undo)
        return undo.pop_all()


def give(layer: Any, setting: Setting, undo: Undo) -> None:
    if setting.dtype:
        policies.set_policy(layer, policy_of(setting.dtype), undo)
    policies.unwrap_call(layer, undo)
    policies.forget_traces(layer, undo)
    inputs = setting.inputs
    if inputs and layer_kinds.is_graph(layer):
        policies.widen_inputs(layer, undo)
        inputs = None
    if inputs or setting.outputs:
        policies.wrap_call(layer, Casts(inputs, setting.outputs), undo)
