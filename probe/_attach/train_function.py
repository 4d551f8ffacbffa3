"""A Keras model's train function, traced with probe's ops in it.

It stays on the model after the fit, with those ops idle. Tracing anew for each fit would be slow,
and would change training: random ops would start again, and Python state would be read again.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

from probe._core.warn import warn
from probe._tf.instrument import Instrument
from probe._tf.patching import Patches
from probe._tf.private import functions, graphs, keras_parts

Method = Callable[..., Any]


class WatchedTrainFunction:
    def __init__(self, model: Any, instruments: list[Instrument]) -> None:
        self.instruments = instruments
        self.wrappers: list[Callable[[Method, Any], Any]] = []
        """Each is given the function within it and the batches, in place of each call."""
        self._model = model
        self._restarts_random_ops = _has_been_traced(model.train_function)
        step = model.train_step
        step = graphs.untraced_copy(step) if functions.is_tf_function(step) else step

        @graphs.unconverted
        def train_step(*args: Any, **kwargs: Any) -> Any:
            with self._intercepting():
                return graphs.as_autograph_would(step)(*args, **kwargs)

        self._train_step = train_step
        with self._standing_in():
            model.make_train_function(force=True)
        self.__wrapped__, model.train_function = model.train_function, self

    def __call__(self, batches: Any) -> Any:
        call: Method = self._call
        for wrapper in list(self.wrappers):
            call = functools.partial(wrapper, call)
        return call(batches)

    def _call(self, batches: Any) -> Any:
        with self._standing_in():
            return self.__wrapped__(batches)

    @contextlib.contextmanager
    def _standing_in(self) -> Iterator[None]:
        """Keras 3 looks `train_step` up when it makes the function, and Keras 2 when it traces."""
        attributes = vars(self._model)
        own = attributes.get("train_step")
        try:
            attributes["train_step"] = self._train_step
            yield
        finally:
            if own is None:
                attributes.pop("train_step", None)
            else:
                attributes["train_step"] = own

    @contextlib.contextmanager
    def _intercepting(self) -> Iterator[None]:
        """Only on this thread, so that another's model is not taken for ours."""
        thread = threading.get_ident()
        with contextlib.ExitStack() as stack:
            for instrument in self.instruments:
                with instrument.warn.on_failure("attach to the model"):
                    instrument.intercept(
                        stack.enter_context(Patches()),
                        keras_parts.loaded_packages(),
                        lambda: threading.get_ident() == thread,
                    )
            yield
        if self._restarts_random_ops and graphs.has_seeded_random_ops():
            self._restarts_random_ops = False
            warn(
                "this model's step had to be traced again, which starts its seeded random ops "
                "afresh; to avoid that, watch from its first fit, with the same options"
            )


def _has_been_traced(function: Any) -> bool:
    while isinstance(function, WatchedTrainFunction):
        function = function.__wrapped__
    return functions.is_tf_function(function) and function.experimental_get_tracing_count() > 0
