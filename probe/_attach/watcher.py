"""Probe: recording from a step that the user writes."""

from __future__ import annotations

import atexit
import functools
import itertools
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence, ValuesView
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

from probe._attach import checks, frameworks
from probe._attach.session import Session
from probe._core.frameworks import JAX, TENSORFLOW, TORCH, refuse_unless_tensorflow
from probe._core.patching import unconverted
from probe._keras import keras_parts
from probe._recording.instrument import Instrument
from probe._recording.options import Activations, Folder, check_options
from probe._run import Run

if TYPE_CHECKING:
    from probe._attach.catching.catcher import Catcher

P = ParamSpec("P")
T = TypeVar("T")
_CALLS_TO_RECORD = 100  # more than any gradients are accumulated over
_NO_UPDATE = (
    "weights=True recorded nothing: no Keras optimizer, and no other that probe can see, has "
    "updated these variables"
)
_NO_LAYERS = "activations= found no Keras layer or PyTorch module to tap; call tap instead"


def _torch_chooser(watcher: weakref.ref[Probe]) -> Callable[[], bool]:
    """It is marked as by assume_constant_result, so torch.compile calls it and does not read it."""

    def choose() -> bool:
        return (alive := watcher()) is not None and bool(alive._instrument_of(TORCH))

    vars(choose)["_dynamo_marked_constant"] = True
    return choose


class Probe:
    """Records a training run, one `record` call a step.

    `model` names the gradients and `optimizer` gives the loss scale; both are optional, and are
    Keras's, TensorFlow's or PyTorch's. Without them, the first tensors choose the framework.

    logdir: where to keep the run, for `probe.load`.
    target: the format that overflow, underflow and subnormals are counted against. By default it
        is the model's 16-bit format, or else float16. With a block format, such as "nvfp4", each
        tensor's rounding error is recorded too.
    scale: "max" does the same for a format with one scale for each tensor, from its largest value.
    activations: True taps every layer; a glob or regular expression taps those it matches.
    weights: also record the weights, their updates and the optimizer's state, after each step.
    every: record one step in this many.
    first_step: the number of the first step. By default, the steps that the optimizer has taken.
    stop_on_error: raise `NumericsError` from the step once training is being harmed.
    tensorboard: a folder to write TensorBoard events to during training.
    """

    def __init__(
        self,
        model: Any = None,
        optimizer: Any = None,
        *,
        logdir: Folder | None = None,
        target: str | None = None,
        scale: str | None = None,
        activations: Activations = False,
        every: int = 1,
        first_step: int | None = None,
        stop_on_error: bool = False,
        tensorboard: Folder | None = None,
        weights: bool = False,
    ) -> None:
        options = check_options(
            logdir=logdir,
            target=target,
            scale=scale,
            activations=activations,
            every=every,
            first_step=first_step,
            stop_on_error=stop_on_error,
            tensorboard=tensorboard,
            weights=weights,
        )
        framework = frameworks.of(model, optimizer)
        if framework == JAX and not any(map(keras_parts.backend_of, (model, optimizer))):
            raise TypeError("for JAX, give Probe no model or optimizer: use its record or wrap")
        if framework != TORCH and model is not None and not hasattr(model, "trainable_variables"):
            raise TypeError(f"model must be a Keras model or a tf.Module, not {model!r}")
        if (
            framework != TORCH
            and optimizer is not None
            and not hasattr(optimizer, "apply_gradients")
        ):
            raise TypeError(f"optimizer must be a Keras optimizer, not {optimizer!r}")
        self._is_settled = framework is not None
        if framework is None and sys.modules.get(TENSORFLOW):
            framework = TENSORFLOW  # a tape must be seen to open, before any tensor is
        instrument = frameworks.instrument_for(framework)(model, options, optimizer=optimizer)
        self._given = [model, optimizer]  # alive until it closes; the instrument only knows them
        self._run = instrument.recorder.tap_run
        if model is not None:
            with instrument.warn.on_failure("name the run"):
                instrument.recorder.describe(
                    self._run, label=str(getattr(model, "name", None) or type(model).__name__)
                )
        self._session = session = Session(options, instrument)
        session.open()
        session.pipeline.begin(self._run)
        session.watch()
        self._catcher: Catcher | None = None
        self._choose_torch = _torch_chooser(weakref.ref(self))
        self._finalizer = weakref.finalize(self, session.close_soon)
        self._finalizer.atexit = False

    @property
    def _instrument(self) -> Instrument:
        return self._session.instrument

    def _instrument_for(self, *given: Any) -> Instrument:
        return self._instrument_of(frameworks.of(*given))

    def _instrument_of(self, found: str | None) -> Any:
        old = self._instrument
        if self._is_settled and found not in (None, old.framework):
            raise TypeError(f"this Probe records {old.framework}; make another for {found}")
        framework = found or old.framework or frameworks.for_plain_arrays()
        if framework != old.framework:
            self._session.change_instrument(frameworks.instrument_for(framework))
        self._is_settled = True
        return self._instrument

    def _is_compiling(self) -> bool:
        """Whether torch.compile is reading the caller's Python, which must then be very plain."""
        torch = sys.modules.get(TORCH)
        return torch is not None and torch.compiler.is_dynamo_compiling() and self._choose_torch()

    @unconverted
    def record(
        self,
        gradients: Any = None,
        *,
        loss: Any = None,
        loss_scale: Any = None,
        variables: Sequence[Any] | None = None,
    ) -> None:
        """Record one step. Works eagerly, in a tf.function, and under jit_compile or jax.jit.

        `gradients` is a list in the order of the model's trainable variables (or of `variables`),
        a dict of name to gradient, or any of JAX's trees. Give them still scaled. `loss` is the
        unscaled loss. `loss_scale` is read from a Keras optimizer unless it is given.

        In PyTorch, call it after `backward` with no gradients: it takes each parameter's `.grad`.
        """
        if self._is_compiling():  # torch.compile reads this Python, so it comes first
            return self._instrument.record(gradients, variables, loss, loss_scale)()
        if isinstance(gradients, Iterator | ValuesView):
            gradients = list(gradients)
        instrument = self._instrument_for(gradients, loss)
        if gradients is None and instrument.framework != TORCH:
            raise TypeError("give record a list or a dict of gradients, or Probe a PyTorch model")
        record = instrument.record(gradients, variables, loss, loss_scale)
        if self._is_closed():
            instrument.warn("closed", "this Probe is closed, so it records no more steps")
        else:
            record()

    @unconverted
    def tap(self, tensor: T, name: str) -> T:
        """Return `tensor`, and record it and the gradient that flows into it.

        Only a pass that is differentiated is recorded, so evaluation leaves no trace.
        """
        if self._is_compiling():
            return self._instrument.tap(tensor, name)
        if not isinstance(name, str):
            raise TypeError(f"a tap's name must be a string, not {name!r}")
        if keras_parts.is_symbolic(tensor):
            raise TypeError(f"act/{name} is a symbolic Keras tensor; tap it inside a layer's call")
        instrument = self._instrument_for(tensor)
        instrument.check_tensor(tensor, f"act/{name}")
        return tensor if self._is_closed() else instrument.tap(tensor, name)

    def wrap(self, optimizer: Any) -> Any:
        """Return an optax optimizer like this one, each of whose updates is recorded as a step.

        Its `update` also takes `loss=` (or optax's `value=`) and `loss_scale=`.
        """
        if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
            raise TypeError(f"wrap takes an optax optimizer, not {optimizer!r}; use record")
        from probe._jax.optax_steps import wrapped

        return wrapped(self._instrument_of(JAX), optimizer, self)

    def _is_closed(self) -> bool:
        return not (self._session.pipeline.is_open or self._session.pipeline.is_inherited)

    def watch(self, step: Callable[P, T]) -> Callable[P, T]:
        """Return `step`, a function or a tf.function that calls `record`, with its calls kept.

        The first call that does harm is replayed to find the cause, and saved as `Run.failure`.
        """
        if not callable(step) or hasattr(step, "train_step"):
            raise TypeError(f"step must be a function or a tf.function, not {step!r}")
        refuse_unless_tensorflow("Probe.watch", self._instrument_for(step).framework)
        from probe._tf.private.graphs import as_autograph_would

        if self._catcher is None and not self._is_closed():
            self._catcher = self._session.new_catcher()
            if self._catcher:
                self._catcher.start()
                atexit.register(self.close)  # the last steps are looked into on closing
        calls = itertools.count()

        @unconverted
        @functools.wraps(step, updated=())
        def watched(*args: P.args, **kwargs: P.kwargs) -> T:
            if self._catcher is None or self._instrument.is_tracing():
                return as_autograph_would(step)(*args, **kwargs)
            if next(calls) == _CALLS_TO_RECORD and not self._instrument.recorder.steps_launched:
                self._instrument.warn("unseen", "the watched step does not call record")
            return self._catcher.call(step, step, *args, **kwargs)

        return watched

    def _check(self, *, is_last: bool) -> None:
        instrument = self._instrument
        if not self._session.pipeline.is_open or instrument.is_tracing():
            return
        # The first step's update may be yet to come.
        may_wait = not is_last and any(each is not None for each in self._given)
        has_stepped = instrument.recorder.steps_launched.total() > may_wait
        if instrument.options.weights and has_stepped and not instrument.has_recorded_weights:
            instrument.warn("no update", _NO_UPDATE)
        has_layers = keras_parts.packages_on(instrument.framework) or instrument.has_tapped_modules
        if instrument.options.activations and has_stepped and not has_layers:
            instrument.warn("no layers", _NO_LAYERS)
        checks.note_learning_rate(self._session, self._run)
        if instrument.model is not None:
            checks.check_state(self._session, self._run, instrument.model)

    def logs(self) -> dict[str, float]:
        """`step`, `grad_norm`, `loss_scale` and `skipped_steps`, for a logger of your own.

        It does not wait for the device, so `step` may be a few behind. Empty before the first.
        """
        return self._session.pipeline.latest_figures(self._run)

    def history(self) -> Run:
        """Every step so far. Waits for the device."""
        if self._catcher:
            self._catcher.look()
        self._check(is_last=False)
        return self._session.history(self._run)

    def close(self) -> None:
        """Write the last steps and stop recording. `history` still works."""
        self._finalizer.detach()
        catcher, self._catcher = self._catcher, None
        if catcher:
            atexit.unregister(self.close)
            catcher.finish()
        self._check(is_last=True)
        self._session.close()
        self._given.clear()

    def __enter__(self) -> Probe:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None and self._session.pipeline.is_open:
            self._session.pipeline.note_death(error)
        self.close()
