"""Probe: recording from a step that the user writes."""

from __future__ import annotations

import atexit
import functools
import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import tensorflow as tf

from probe._attach import checks
from probe._attach.catching.catcher import Catcher
from probe._attach.session import Session
from probe._recording.options import Activations, Folder, check_options
from probe._run import Run
from probe._scan.tensors import dense_values
from probe._tf.gradients import check_loss, check_loss_scale, name_gradients
from probe._tf.instrument import Instrument
from probe._tf.private import keras_parts
from probe._tf.private.graphs import as_autograph_would, unconverted

P = ParamSpec("P")
T = TypeVar("T")
_CALLS_TO_RECORD = 100  # more than any gradients are accumulated over
_NO_UPDATE = "weights=True recorded nothing: no Keras optimizer has updated these variables"


class Probe:
    """Records a training run, one `record` call a step.

    `model` names the gradients and `optimizer` gives the loss scale; both are optional.

    logdir: where to keep the run, for `probe.load`.
    target: the format that overflow, underflow and subnormals are counted against.
    activations: True taps every layer; a glob or regular expression taps those it matches.
    weights: also record the weights, their updates and the optimizer's state, after each step.
    every: record one step in this many.
    first_step: the number of the first step, for a job resumed from a checkpoint.
    stop_on_error: raise `NumericsError` from the step once training is being harmed.
    tensorboard: a folder to write TensorBoard events to during training.
    """

    def __init__(
        self,
        model: Any = None,
        optimizer: Any = None,
        *,
        logdir: Folder | None = None,
        target: str = "float16",
        activations: Activations = False,
        every: int = 1,
        first_step: int = 0,
        stop_on_error: bool = False,
        tensorboard: Folder | None = None,
        weights: bool = False,
    ) -> None:
        options = check_options(
            logdir=logdir,
            target=target,
            activations=activations,
            every=every,
            first_step=first_step,
            stop_on_error=stop_on_error,
            tensorboard=tensorboard,
            weights=weights,
        )
        if model is not None and not hasattr(model, "trainable_variables"):
            raise TypeError(f"model must be a Keras model or a tf.Module, not {model!r}")
        if optimizer is not None and not hasattr(optimizer, "apply_gradients"):
            raise TypeError(f"optimizer must be a Keras optimizer, not {optimizer!r}")
        if model is not None:
            keras_parts.require_tensorflow_backend(model)
        self._optimizer = optimizer
        self._instrument = Instrument(model, options, optimizer=optimizer)
        self._run = self._instrument.recorder.tap_run
        self._session = session = Session(options, self._instrument)
        session.open()
        session.pipeline.begin(self._run)
        session.watch(keras_parts.loaded_packages())
        self._catcher: Catcher | None = None
        self._finalizer = weakref.finalize(self, session.close_soon)
        self._finalizer.atexit = False

    @unconverted
    def record(
        self,
        gradients: Any,
        *,
        loss: Any = None,
        loss_scale: Any = None,
        variables: Sequence[Any] | None = None,
    ) -> None:
        """Record one step. Works eagerly, in a tf.function and under jit_compile.

        `gradients` is a list in the order of the model's trainable variables (or of `variables`),
        or a dict of name to gradient. Give them as the tape did, still scaled. `loss` is the
        unscaled loss. `loss_scale` is read from the optimizer unless it is given.
        """
        instrument, owner = self._instrument, "variables="
        if variables is None and instrument.model is not None:
            variables, owner = instrument.model.trainable_variables, "the model"
        if tf.distribute.in_cross_replica_context():
            raise RuntimeError("call record inside strategy.run, where each replica has gradients")
        listed = None if variables is None else list(variables)
        named = name_gradients(gradients, listed, instrument.names[self._run], owner)
        loss = None if loss is None else check_loss(loss)
        loss_scale = None if loss_scale is None else check_loss_scale(loss_scale)
        if not self._is_closed():
            instrument.record(self._run, named, self._optimizer, loss, loss_scale)
        else:
            instrument.warn("closed", "this Probe is closed, so it records no more steps")

    @unconverted
    def tap(self, tensor: T, name: str) -> T:
        """Return `tensor`, and record it and the gradient that flows into it.

        Only a pass under a gradient tape is recorded, so evaluation leaves no trace.
        """
        if not isinstance(name, str):
            raise TypeError(f"a tap's name must be a string, not {name!r}")
        if keras_parts.is_symbolic(tensor):
            raise TypeError(f"act/{name} is a symbolic Keras tensor; tap it inside a layer's call")
        dense_values(tensor, f"act/{name}")
        return tensor if self._is_closed() else self._instrument.tap(tensor, name)

    def _is_closed(self) -> bool:
        return not (self._session.pipeline.is_open or self._session.pipeline.is_inherited)

    def watch(self, step: Callable[P, T]) -> Callable[P, T]:
        """Return `step`, a function or a tf.function that calls `record`, with its calls kept.

        The first call that does harm is replayed to find the cause, and saved as `Run.failure`.
        """
        if not callable(step) or hasattr(step, "train_step"):
            raise TypeError(f"step must be a function or a tf.function, not {step!r}")
        if self._catcher is None and not self._is_closed():
            self._catcher = Catcher(self._session)
            self._catcher.start()
            atexit.register(self.close)  # the last steps are looked into on closing
        calls = itertools.count()

        @unconverted
        @functools.wraps(step, updated=())
        def watched(*args: P.args, **kwargs: P.kwargs) -> T:
            if self._catcher is None or not tf.executing_eagerly():
                return as_autograph_would(step)(*args, **kwargs)
            if next(calls) == _CALLS_TO_RECORD and not self._instrument.recorder.steps_launched:
                self._instrument.warn("unseen", "the watched step does not call record")
            return self._catcher.call(step, step, *args, **kwargs)

        return watched

    def _check(self) -> None:
        is_live = self._session.pipeline.is_open and tf.executing_eagerly()
        weights, steps = self._instrument.weights, self._instrument.recorder.steps_launched
        if is_live and weights and steps and not weights.has_recorded:
            self._instrument.warn("no update", _NO_UPDATE)
        if is_live and self._instrument.model is not None:
            checks.check_state(self._session, self._run, self._instrument.model)

    def logs(self) -> dict[str, float]:
        """`step`, `grad_norm`, `loss_scale` and `skipped_steps`, for a logger of your own.

        It does not wait for the device, so `step` may be a few behind. Empty before the first.
        """
        return self._session.pipeline.latest_figures(self._run)

    def history(self) -> Run:
        """Every step so far. Waits for the device."""
        if self._catcher:
            self._catcher.look()
        self._check()
        return self._session.history(self._run)

    def close(self) -> None:
        """Write the last steps and stop recording. `history` still works."""
        self._finalizer.detach()
        catcher, self._catcher = self._catcher, None
        if catcher:
            atexit.unregister(self.close)
            catcher.finish()
        self._check()
        self._session.close()

    def __enter__(self) -> Probe:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
