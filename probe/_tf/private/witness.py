"""Keeping what real steps do, so that no replay has to run the user's Python again.

Every graph that is traced gets its notes as it is made. A step that runs gets a `CallLog`.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf

from probe._core.patching import Patches
from probe._core.private import imported
from probe._keras.keras_parts import loaded_packages
from probe._tf.private import graphs, tracing
from probe._tf.private.accesses import has_other_state, is_variable
from probe._tf.private.call_log import (
    CallLog,
    Constant,
    EagerOp,
    Exchange,
    Frames,
    FunctionCall,
    Span,
    batch_leaves,
    bytes_of,
)
from probe._tf.private.functions import PYTHON_CALLS, is_random, python_tokens
from probe._tf.private.tracing import Notes, Origin

pywrap_tfe = imported("tensorflow.python.pywrap_tfe")
context = imported("tensorflow.python.eager.context")
execute = imported("tensorflow.python.eager.execute")
atomic_function = imported("tensorflow.python.eager.polymorphic_function.atomic_function")
constant_op = imported("tensorflow.python.framework.constant_op")
op_def_registry = imported("tensorflow.python.framework.op_def_registry")
script_ops = imported("tensorflow.python.ops.script_ops")

OnFailure = Callable[[], contextlib.AbstractContextManager[None]]
_MOST_STACKS = 100_000


@dataclass
class GraphNotes:
    """Of one tf.function's graph, with its branches and loops."""

    caller: Origin
    """Where it was called when it was traced. It may be called from elsewhere too."""
    notes: Notes = field(default_factory=Notes)
    span: Span | None = None
    """Its last `strategy.run`, which in a Keras train function is one step."""


def notes_on(graph: Any) -> GraphNotes | None:
    while getattr(graph, "is_control_flow_graph", False):
        graph = graph.outer_graph
    return getattr(graph, "_probe_notes", None)


@dataclass(eq=False)
class _Open:
    """A log that is being written."""

    log: CallLog
    on_failure: OnFailure
    frame: int
    made: set[int] = field(default_factory=set)
    tokens: set[str] = field(default_factory=set)
    unset_handles: set[int] = field(default_factory=set)
    by_attrs: dict[int, EagerOp] = field(default_factory=dict)

    def refer(self, tensors: Sequence[Any]) -> list[Any]:
        made = self.made
        return [t._id if t._id in made else t for t in tensors]

    def begin_span(self, batch: Any) -> Callable[[Any], None]:
        ids, start = _ids(batch_leaves(batch)), len(self.log.events)
        self.made.update(i for i in ids if i is not None)

        def end(result: Any) -> None:
            returned = [i for i in _ids(tf.nest.flatten(result)) if i is not None]
            self.log.spans.append(Span(ids, self.log.events[start:], returned))

        return end


class _Thread(threading.local):
    open: _Open | None = None
    is_busy = False
    """In an op, or in a replay: what happens there is no part of a step."""
    is_in_run = False


class _Witness(tracing.Hooks):
    def __init__(self) -> None:
        super().__init__()
        self.thread, self.all_open = _Thread(), list[_Open]()
        self._tokens: weakref.WeakKeyDictionary[Any, list[str]] = weakref.WeakKeyDictionary()
        self._stacks: dict[Frames, Frames] = {}

    @property
    def notes(self) -> Notes:
        if (graph := graphs.function_graph()) is None:
            return self.thread.open.log.notes if self.thread.open else Notes()
        if not hasattr(graph, "_probe_notes"):
            graph._probe_notes = GraphNotes(self._current.origin)
        return graph._probe_notes.notes

    def is_noting(self) -> bool:
        if self.thread.is_busy:
            return False
        if tf.executing_eagerly():
            return self.thread.open is not None
        return not (tracing.is_for_replay() or graphs.is_saving())

    def hook_functions(self, patches: Patches) -> None:
        self._hook_tensorflow(patches)
        self._hook(patches, atomic_function.AtomicFunction, "call_flat", self._call_function)
        self._hook(patches, tf.distribute.Strategy.__base__, "run", self._run_replicas)
        patches.add(script_ops.FuncRegistry, "__call__", self._call_python)

    def hook_eager_ops(self, patches: Patches) -> None:
        self._hook(patches, pywrap_tfe, "TFE_Py_FastPathExecute", self._execute_fast)
        self._hook(patches, execute, "execute", self._execute)
        self._hook(patches, constant_op, "convert_to_eager_tensor", self._convert)

    def _forward_of(self, op: Any) -> tuple[Any, Origin]:
        forward, origin = super()._forward_of(op)
        if forward is None and self.thread.open:
            # A tape hands an eager op's attributes, as they are, to its gradient function.
            if found := self.thread.open.by_attrs.get(id(op.attrs)):
                return found, found.origin
        elif forward is not None and (noted := notes_on(forward.graph)):
            return forward, noted.notes.origins.get(forward, origin)
        return forward, origin

    def _run_replicas(
        self, original: Any, strategy: Any, /, fn: Any, args: Any = (), *more: Any, **kwargs: Any
    ) -> Any:
        thread, graph, result = self.thread, graphs.current_graph(), None
        if thread.is_in_run:
            return original(strategy, fn, args, *more, **kwargs)
        start = len(graph.get_operations()) if graph else 0
        end = thread.open.begin_span(args) if thread.open and not graph else None
        thread.is_in_run = True
        try:
            result = original(strategy, fn, args, *more, **kwargs)
        finally:
            thread.is_in_run = False
            if end:
                end(result)
        if graph and (noted := notes_on(graph)):
            returned = [t for t in tf.nest.flatten(result) if tf.is_symbolic_tensor(t)]
            noted.span = Span(batch_leaves(args), graph.get_operations()[start:], returned)
        return result

    def _call_function(self, original: Any, function: Any, *inputs: Any) -> Any:
        opened = self.thread.open
        if opened is None or not tf.executing_eagerly():
            return original(function, *inputs)
        call = FunctionCall(function, [], [], self._current.origin)
        with opened.on_failure():
            if function not in self._tokens:
                self._tokens[function] = python_tokens(function.graph)
            opened.tokens.update(self._tokens[function])
            call.inputs = opened.refer(inputs)
            if function.graph.name != "initialize_variables":  # tf.function's, at its first call
                opened.log.events.append(call)
        self.thread.is_busy = True
        try:
            outputs = original(function, *inputs)
        finally:
            self.thread.is_busy = False
        call.outputs = [tensor._id for tensor in outputs or ()]
        opened.made.update(call.outputs)
        return outputs

    def _call_python(self, original: Any, registry: Any, token: str, device: Any, args: Any) -> Any:
        """On any thread. A loader's calls come here too."""
        keepers = [opened for opened in self.all_open.copy() if token in opened.tokens]
        inputs = _copies(args) if keepers else []
        result = original(registry, token, device, args)
        for opened in keepers:
            with opened.on_failure():
                exchange = Exchange(inputs, _copies(result))
                opened.log.exchanges[token].append(exchange)
                opened.log.held |= {id(x): bytes_of(x) for x in (*inputs, *exchange.outputs)}
        return result

    def _execute_fast(self, original: Any, ctx: Any, op_type: str, name: Any, *args: Any) -> Any:
        """Only a callback sees the tensors and attributes that TensorFlow makes of `args`."""
        seen, callbacks = list[Any](), ctx.op_callbacks
        callbacks.append(lambda _, inputs, attrs, outputs, *more: seen.append((inputs, attrs)))
        self.thread.is_busy = True
        try:
            result = original(ctx, op_type, name, *args)
        finally:
            self.thread.is_busy = False
            callbacks.pop()
        if seen:
            outputs = tf.nest.flatten(result) if result is not None else []
            self._add_op(op_type, seen[-1][0], seen[-1][1], outputs, args)
        return result

    def _execute(
        self, original: Any, op_name: Any, num_outputs: int, inputs: Any, attrs: Any, *args: Any,
        **kwargs: Any,
    ) -> Any:  # fmt: skip
        self.thread.is_busy = True
        try:
            outputs = original(op_name, num_outputs, inputs, attrs, *args, **kwargs)
        finally:
            self.thread.is_busy = False
        self._add_op(tf.compat.as_str(op_name), inputs, attrs or (), outputs or (), ())
        return outputs

    def _convert(self, original: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
        tensor = original(value, *args, **kwargs)
        if tensor is not value and (opened := self.thread.open):
            self._note_constant(opened, value, tensor)
        return tensor

    def _note_constant(self, opened: _Open, value: Any, tensor: Any) -> None:
        literal = tracing.literal_of(value, tensor)
        opened.log.constants[tensor._id] = Constant(literal, self._current.origin)

    def _add_op(self, op_type: str, inputs: Any, attrs: Any, outputs: Any, args: Any) -> None:
        """An op that is left out becomes its results: a later op holds them."""
        opened = self.thread.open
        if opened is None or not tf.executing_eagerly():
            return
        with opened.on_failure():
            if op_type == "VarHandleOp":
                opened.unset_handles.add(outputs[0]._id)
            elif op_type == "AssignVariableOp" and inputs[0]._id in opened.unset_handles:
                opened.unset_handles.remove(inputs[0]._id)
            elif _can_be_copied(op_type, inputs):
                self._log_op(opened, op_type, inputs, attrs, outputs, args)

    def _log_op(
        self, opened: _Open, op_type: str, inputs: Any, attrs: Any, outputs: Any, args: Any
    ) -> None:
        log, origin, frames = opened.log, self._current.origin, self._frames(opened)
        for tensor, given in zip(inputs, _each_input(op_type, args), strict=False):
            if isinstance(given, tf.Variable):  # which TensorFlow read with no callback
                read = ("dtype", tensor.dtype), [given._handle], [tensor._id]
                log.events.append(EagerOp("ReadVariableOp", *read, origin, frames))
                opened.made.add(tensor._id)
            elif not isinstance(given, tf.Tensor):
                self._note_constant(opened, given, tensor)
        op = EagerOp(op_type, attrs, opened.refer(inputs), [t._id for t in outputs], origin, frames)
        held = [tensor for tensor in op.inputs if not isinstance(tensor, int)]
        if op_type in PYTHON_CALLS or (is_random(op_type) and has_other_state(op_type)):
            op.exchange = Exchange(list(inputs), list(outputs))
            held += [*inputs, *outputs]
        log.held |= {tensor._id: bytes_of(tensor) for tensor in held}
        log.events.append(op)
        opened.made.update(op.outputs)
        opened.by_attrs[id(attrs)] = op

    def _frames(self, opened: _Open) -> Frames:
        """Each step has the same ones, so they are shared."""
        found, frame = [], sys._getframe(1)
        while frame.f_back is not None and id(frame) != opened.frame:
            found.append((frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name))
            frame = frame.f_back
        if len(self._stacks) > _MOST_STACKS:
            self._stacks.clear()
        frames = tuple(found)
        return self._stacks.setdefault(frames, frames)


def _can_be_copied(op_type: str, inputs: Sequence[Any]) -> bool:
    if graphs.NAME_SCOPE in context.context().scope_name and op_type != "Identity":
        return False
    is_foreign = any(t.dtype == tf.resource and not is_variable(t) for t in inputs)
    return not is_foreign and _is_copyable_type(op_type)


@functools.cache
def _is_copyable_type(op_type: str) -> bool:
    definition = op_def_registry.get(op_type)
    if definition is None or op_type.startswith("_") or "Dataset" in op_type:
        return False
    if any("func" in attr.type for attr in definition.attr):
        return False
    is_kept = op_type in PYTHON_CALLS or is_random(op_type)
    takes_variables = any(arg.type == tf.resource for arg in definition.input_arg)
    return is_kept or takes_variables or op_type.startswith("Cudnn") or not has_other_state(op_type)


def _each_input(op_type: str, args: Sequence[Any]) -> Iterator[Any]:
    for is_list, given in zip(_which_are_lists(op_type), args, strict=False):
        yield from given if is_list else [given]


@functools.cache
def _which_are_lists(op_type: str) -> list[bool]:
    return [bool(a.number_attr or a.type_list_attr) for a in op_def_registry.get(op_type).input_arg]


def _ids(leaves: Sequence[Any]) -> list[int | None]:
    return [leaf._id if isinstance(leaf, tf.__internal__.EagerTensor) else None for leaf in leaves]


def _copies(values: Any) -> list[Any]:
    listed = values if isinstance(values, list | tuple) else [values]
    return [value.copy() if isinstance(value, np.ndarray) else value for value in listed]


_witness = _Witness()


class Presence:
    """The witness is at work while anything refers to this. There is one at a time."""

    current: Callable[[], Presence | None] = staticmethod(lambda: None)

    def __init__(self) -> None:
        self._patches, self._hooked = Patches(), set[str]()
        weakref.finalize(self, self._patches.remove_all).atexit = False
        _witness.hook_functions(self._patches)

    @classmethod
    def shared(cls) -> Presence:
        presence = cls.current() or cls()
        cls.current = weakref.ref(presence)
        presence.hook_the_rest(is_eager=False)
        return presence

    def hook_the_rest(self, *, is_eager: bool) -> None:
        for keras in loaded_packages():
            if keras.__name__ not in self._hooked:
                self._hooked.add(keras.__name__)
                _witness.hook_keras(self._patches, keras)
        if is_eager and "eager" not in self._hooked:
            self._hooked.add("eager")
            _witness.hook_eager_ops(self._patches)

    def call(
        self,
        run: Callable[[], Any],
        batch: Any,
        log: CallLog,
        on_failure: OnFailure,
        *,
        is_eager: bool,
    ) -> Any:
        """Gives what `run` does, and writes `log`. Eager ops are left out unless it `is_eager`."""
        thread, opened = _witness.thread, _Open(log, on_failure, id(sys._getframe()))
        outer, end, result = thread.open, None, None
        with on_failure():
            self.hook_the_rest(is_eager=is_eager)
            end = opened.begin_span(batch)
        thread.open = opened
        _witness.all_open.append(opened)
        try:
            result = run()
            return result
        finally:
            thread.open = outer
            _witness.all_open.remove(opened)
            with on_failure():
                _close(opened, outer)
                if end is not None:
                    end(result)


def _close(opened: _Open, outer: _Open | None) -> None:
    def refer(item: Any) -> Any:
        return item._id if isinstance(item, tf.__internal__.EagerTensor) else item

    log = opened.log
    notes, log.notes = log.notes, Notes()
    log.notes.take_over(notes, refer, tuple)
    if outer:  # two watchers stand around one step
        outer.log.notes.take_over(log.notes, refer, tuple)
        outer.log.events += log.events
        outer.log.spans += log.spans
        outer.log.constants |= log.constants
        outer.log.exchanges.update(log.exchanges)
        outer.made |= opened.made


@contextlib.contextmanager
def unwitnessed() -> Iterator[None]:
    was_busy, _witness.thread.is_busy = _witness.thread.is_busy, True
    try:
        yield
    finally:
        _witness.thread.is_busy = was_busy


def note_equivalent(result: Any, compute: Callable[[list[Any]], Any], inputs: list[Any]) -> None:
    if Presence.current() and _witness.is_noting():
        _witness.notes.equivalents.append(tracing.Equivalent(result, compute, inputs))
