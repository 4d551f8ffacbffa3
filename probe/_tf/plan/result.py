"""The plan that a user holds."""

from __future__ import annotations

import os
from typing import Any

from probe._core.paths import local_path
from probe._core.text import counted, printable
from probe._findings.finding import Findings
from probe._keras import keras_parts
from probe._tf.plan import carrying
from probe._tf.plan.contents import Contents, from_json, to_json
from probe._tf.plan.layout import in_float32, install
from probe._tf.plan.text import describe
from probe._tf.plan.tree import Description, Tree
from probe._tf.private import compiling
from probe._tf.private.names import PLANS


class Plan:
    """Which layers of a model to keep in float32 under a mixed policy. `probe.plan` makes one."""

    def __init__(self, contents: Contents) -> None:
        self._contents = contents

    @property
    def safe(self) -> bool:
        """True if the policy works as it is."""
        return self._contents.is_safe

    @property
    def verified(self) -> bool:
        """True if the planned model was run, and came near float32."""
        return self._contents.after is not None

    @property
    def loss_scale(self) -> float | None:
        """The scale at which it was verified; None if no loss was."""
        return self._contents.loss_scale

    @property
    def findings(self) -> Findings:
        """What is wrong that no plan can help."""
        return self._contents.findings

    def apply(self, model: Any) -> None:
        """Give the policy and the plan to this model, or another of the same structure, in place.

        Under mixed_float16, the optimizer that it is compiled with, now or later, gets a loss
        scaler. Saved copies and clones of the model have the plan too.
        """
        contents = self._contents
        keras_parts.require_keras_layer(model)
        PLANS.require()
        if not self.verified:
            raise ValueError(f"There is no plan to apply, since {contents.obstacle}.")
        tree = Tree(model)
        if difference := _difference(contents.layers, tree):
            raise ValueError(printable(f"This plan is for another model: {difference}."))
        install(tree, contents.layout).pop_all()
        carrying.carry(tree)
        if keras_parts.is_keras_model(model):
            earlier = compiling.stop_scaling_when_compiled(model)
            if any(setting.dtype == "float16" for setting in contents.layout):
                scale = self.loss_scale or compiling.KERAS_SCALE
                compiling.scale_loss_when_compiled(model, scale)
                compiling.add_loss_scaler(model, scale, replacing=earlier)

    @staticmethod
    def remove(model: Any) -> None:
        """Take any plan off a model, in place, and leave it in float32 with no loss scaler.

        The weights and the optimizer's state stay. Once saved, it loads without probe.
        """
        keras_parts.require_keras_layer(model)
        PLANS.require()
        tree = Tree(model)
        carrying.drop(tree)
        install(tree, in_float32(tree)).pop_all()
        for layer in filter(keras_parts.is_keras_model, tree.layers):
            compiling.remove_loss_scaler(layer)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the plan as JSON."""
        local_path(path, "path").write_text(to_json(self._contents) + "\n", encoding="utf-8")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Plan:
        """Read what `save` wrote."""
        return cls(from_json(local_path(path, "path").read_bytes(), os.fspath(path)))

    def __str__(self) -> str:
        return describe(self._contents)

    __repr__ = __str__


def _difference(planned: tuple[Description, ...], tree: Tree) -> str:
    """Names are not compared: Keras numbers them anew for each model in a process."""
    advice = "" if tree.layers[0].built else ". Call the model once first, to build it"
    for expected, found, layer in zip(planned, tree.descriptions, tree.layers, strict=False):
        if found.kind != expected.kind:
            return f"{found.path} is a {found.kind}, and the plan has a {expected.kind}{advice}"
        if found.shapes != expected.shapes and layer.built:
            shapes = f"{list(found.shapes)}, and the plan has {list(expected.shapes)}"
            return f"{found.path} has weights of shapes {shapes}"
    if len(planned) != len(tree.layers):
        count = counted(len(tree.layers), "layer")
        return f"this one has {count}, and the plan has {len(planned):,}{advice}"
    return ""
