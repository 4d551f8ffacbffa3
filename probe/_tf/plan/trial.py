"""Tracing the model in one layout, and running it on copies of its variables."""

from __future__ import annotations

import re
from collections.abc import Collection
from functools import cached_property
from typing import Any

import numpy as np
import tensorflow as tf

from probe._core.patching import unconverted
from probe._core.progress import Progress
from probe._explain.engine import measures
from probe._explain.engine.measures import Measures
from probe._explain.engine.replayer import Replayer, Result
from probe._explain.program.graph import Node, Value
from probe._explain.program.step import Variable
from probe._explain.program.traits import Does
from probe._explain.rules.mistakes import mistakes_in
from probe._explain.wording.writer import Writer
from probe._findings.finding import Finding
from probe._tf.plan.calls import Calls
from probe._tf.plan.layout import Layout, install
from probe._tf.plan.task import Task
from probe._tf.plan.tree import Tree
from probe._tf.private.draws import repeatable_draws
from probe._tf.private.functions import python_body
from probe._tf.replay.capture import capture
from probe._tf.replay.rebuild import NotRebuildableError, rebuild
from probe._tf.replay.traced import Traced


class RunError(Exception):
    """The traced model raised when it was run."""


class Trial:
    """If the model raised while it was traced, `error` is that, and nothing can be run."""

    def __init__(self, task: Task, tree: Tree, layout: Layout, progress: Progress) -> None:
        self.layout, self.calls = layout, Calls(tree)
        self._tree, self._progress = tree, progress

        @unconverted
        def step(*arguments: Any) -> Any:
            with self.calls.noting(), repeatable_draws():
                return python_body(task.step)(*arguments)

        with install(tree, layout):
            trace = capture(step, [tf.constant(1.0), *task.batch])
            self.error = trace.error
            if not self.error:
                self.traced = Traced(trace)
                self.step = self.traced.step

    @cached_property
    def scale(self) -> Value:
        return self.step.main.parameters[0]

    @cached_property
    def _replayer(self) -> Replayer:
        return Replayer(self.step, self._progress)

    def replayer(self, scale: float, starts: dict[Variable, Any] | None = None) -> Replayer:
        return self._replayer.but(
            starts=starts or {}, forced={self.scale: tf.constant(scale, tf.float32)}
        )

    def owner(self, node: Node) -> int:
        """The layer whose dtype decides this op's."""
        number = self.calls.owner(node.origin.layers)
        if node.does(Does.CASTS) and self._tree.is_graph(number):
            # Such a model narrows a tensor only on behalf of the layer that takes it.
            users = [value.node for value in node.outputs[0].children]
            return self.owner(users[0]) if users and not node.origin.backward else number
        return number

    def run(self, purpose: str, scale: float) -> Measures:
        """As TensorFlow runs it: one graph, with this device's own kernels."""
        self._progress.stage(purpose)
        step = self.step
        fetch = [*step.losses, *step.gradient_parts]
        try:
            tensors = rebuild(self.traced.trace, self.replayer(scale), fetch=fetch)()
        except NotRebuildableError:  # as with a py_function: the same kernels, one at a time
            return self.replay(purpose, scale, step.halves)
        except tf.errors.ResourceExhaustedError:
            raise
        except tf.errors.OpError as error:
            lines = re.sub(r"\{\{.*?\}\} *|\[\[.*", "", error.message, flags=re.DOTALL).strip()
            raise RunError(lines.rpartition("\n\n")[2].partition("\n")[0]) from error
        return self._measured(Result(dict(zip(fetch, tensors, strict=True))), scale)

    def replay(
        self,
        purpose: str,
        scale: float = 1.0,
        native: Collection[Node] = (),
        starts: dict[Variable, Any] | None = None,
    ) -> Measures:
        """Op by op, with all but the `native` ops in float32."""
        result = self.replayer(scale, starts).run(purpose, native, until="gradients")
        if missing := result.missing:
            reason = Writer(self.step).format_field(missing.reason, "")
            raise RunError(f"{missing.node.name} cannot be run: {reason}")
        return self._measured(result, scale)

    def mistakes(self) -> list[Finding]:
        """Errors that float32 shares, and that agreeing with it would therefore hide."""
        outputs = self.step.model_outputs
        result = self.replayer(1.0).run("checking the loss", watch=outputs, until="loss")
        errors = (found for found in mistakes_in(self.step, result) if found.severity == "error")
        return list(map(Writer(self.step).finding, errors))

    def _measured(self, result: Result, scale: float) -> Measures:
        found = measures.measure(self.step, result)
        for name, arrays in found.items():
            if name.kind == "gradient" and scale != 1:
                arrays[:] = [array / np.float32(scale) for array in arrays]
        return found
