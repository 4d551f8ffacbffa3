"""Recording a tensor in the forward pass, and the gradient that flows into it."""

from __future__ import annotations

import weakref
from collections.abc import Hashable
from typing import Any, NamedTuple

import tensorflow as tf

from probe._capture.recorder import Recorder
from probe._capture.ring import after
from probe._scan.tensors import dense_values
from probe._tf.private import graphs, keras_parts
from probe._tf.private.graphs import NAME_SCOPE


class _Name(NamedTuple):
    prefix: str
    label: Hashable
    suffix: str

    def __str__(self) -> str:
        return f"{self.prefix}/{self.label}{self.suffix}"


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
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.channel: int | None = None
        """The run that taps belong to, where that is known before their step ends."""
        self._gates: weakref.WeakKeyDictionary[tf.Graph, str] = weakref.WeakKeyDictionary()

    def tap(self, value: Any, label: Hashable, suffix: str = "") -> Any:
        """Gives `value`, or an equal tensor. Only a pass under a gradient tape is recorded."""
        if not graphs.tape_is_recording() or graphs.in_vectorized_map():
            return value
        if isinstance(value, tf.RaggedTensor | tf.SparseTensor):
            return value.with_values(self.tap(value.values, label, suffix))
        self._recorder.expect(2)
        with self._recorder.warn.on_failure("tap a tensor"):
            return self._tap(dense_values(value, str(label)), label, suffix)
        return value

    def _tap(self, tensor: tf.Tensor, label: Hashable, suffix: str) -> tf.Tensor:
        add = self._recorder.tap_writer(self.channel, tensor.device)
        written = add(_Name("act", label, suffix), tensor, self._in_training())

        def backward(gradient: Any) -> Any:
            with self._recorder.warn.on_failure("tap a gradient"):
                if gradient is not None and not graphs.in_vectorized_map():
                    name = _Name("act_grad", label, suffix)
                    return _once(add(name, dense_values(gradient, str(name)), None), gradient)
            return gradient

        @tf.custom_gradient
        def tapped(x: tf.Tensor) -> tuple[tf.Tensor, Any]:
            return tf.identity(x), backward

        result = tapped(_once(written, tensor))
        keras_parts.carry_over(tensor, result)
        return result

    def _in_training(self) -> tf.Tensor | None:
        """A traced function may be called again for evaluation, with no tape."""
        graph = graphs.function_graph()
        if graph is None:
            return None
        if graph not in self._gates:
            self._gates[graph] = graphs.asked_at_each_call(graph, _UnderTape(), NAME_SCOPE).name
        return graph.get_tensor_by_name(self._gates[graph])


def _once(written: tf.Operation | None, value: Any) -> Any:
    """`value`, once it has been scanned, so that no scan is left to keep it alive."""
    if written is None:
        return value
    with after(written):
        if isinstance(value, tf.IndexedSlices):
            return tf.IndexedSlices(tf.identity(value.values), value.indices, value.dense_shape)
        return tf.identity(value)
