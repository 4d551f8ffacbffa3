"""Recording a tensor in the forward pass, and the gradient that flows into it."""

from __future__ import annotations

import weakref
from collections.abc import Hashable
from typing import Any

import tensorflow as tf

from probe._core.roles import Role
from probe._recording.names import TapName
from probe._scan.tensors import dense_values
from probe._tf.gradients import gradient_values
from probe._tf.passes import Passes
from probe._tf.private import graphs, keras_state
from probe._tf.private.ordering import after
from probe._tf.writer import Writer


class _UnderTape:
    """Whether a call of a function that was traced under a tape is part of training.

    If no tape is recording at its first call, the tape that it was traced under is its own.
    """

    def __init__(self) -> None:
        self._has_own_tape: bool | None = None

    def __call__(self) -> bool:
        recording = graphs.tape_is_recording()
        if self._has_own_tape is None:
            self._has_own_tape = not recording
        return recording or self._has_own_tape


class Taps:
    def __init__(self, writer: Writer, passes: Passes) -> None:
        self._writer, self._passes = writer, passes
        self._gates: weakref.WeakKeyDictionary[tf.Graph, str] = weakref.WeakKeyDictionary()

    def tap(self, value: Any, label: Hashable, suffix: str = "") -> Any:
        """Gives `value`, or an equal tensor. Only a pass under a gradient tape is recorded."""
        if not graphs.tape_is_recording() or graphs.in_vectorized_map():
            return value
        if isinstance(value, tf.RaggedTensor | tf.SparseTensor):
            return value.with_values(self.tap(value.values, label, suffix))
        self._passes.has_taps = True
        self._writer.before_writing()
        with self._writer.warn.on_failure("tap a tensor"):
            return self._tap(dense_values(value, str(label)), label, suffix)
        return value

    def _tap(self, tensor: tf.Tensor, label: Hashable, suffix: str) -> tf.Tensor:
        add, device = self._writer.tap_writer(tensor.device)
        written = add(TapName(Role.ACTIVATION, label, suffix), tensor, self._in_training(device))

        def backward(gradient: Any) -> Any:
            with self._writer.warn.on_failure("tap a gradient"):
                if gradient is not None and not graphs.in_vectorized_map():
                    name = TapName(Role.ACTIVATION_GRADIENT, label, suffix)
                    return _once(add(name, gradient_values(gradient, str(name)), None), gradient)
            return gradient

        with after(written):
            result = graphs.with_gradient(tensor, backward)
        keras_state.carry_over(tensor, result)
        return result

    def _in_training(self, device: str) -> tf.Tensor | None:
        """A function that was traced under its caller's tape may be called again with none."""
        graph = graphs.function_graph()
        if graph is None or self._passes.has_own_tape(graph):
            return None
        if graph not in self._gates:
            self._gates[graph] = graphs.asked_at_each_call(graph, _UnderTape(), device).name
        return graph.get_tensor_by_name(self._gates[graph])


def _once(written: tf.Operation | None, value: Any) -> Any:
    """`value`, once it has been scanned, so that no scan is left to keep it alive."""
    if written is None:
        return value
    with after(written):
        if isinstance(value, tf.IndexedSlices):
            return tf.IndexedSlices(tf.identity(value.values), value.indices, value.dense_shape)
        return tf.identity(value)
