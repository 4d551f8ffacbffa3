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

from probe._core.patching import Patches
from probe._keras import keras_parts
from probe._recording.instrument import Instrument

Method = Callable[..., Any]


class WatchedTrainFunction:
    """All that probe puts around a model's train function. Get it from `of`."""

    def __init__(self, model: Any) -> None:
        self.instruments: list[Instrument] = []
        """Those whose ops it was made with."""
        self.wrappers: list[Method] = []
        """Each is given the function within it and its arguments, in place of each call."""
        self._model = model
        self._train_step: Method | None = None
        self.__wrapped__, model.train_function = model.train_function, self

    @classmethod
    def of(cls, model: Any) -> WatchedTrainFunction:
        return model.train_function if isinstance(model.train_function, cls) else cls(model)

    def remake(self, instruments: list[Instrument]) -> None:
        """Have Keras make the function again, with these instruments' ops in it."""
        model = self._model
        self.instruments = instruments
        self._train_step = instruments[0].watched_train_step(model, self._intercepting)
        with self._standing_in():
            model.make_train_function(force=True)
        made, model.train_function = model.train_function, self
        self.__wrapped__ = made.__wrapped__ if isinstance(made, WatchedTrainFunction) else made

    def __call__(self, *arguments: Any) -> Any:
        call: Method = self._call
        for wrapper in list(self.wrappers):
            call = functools.partial(wrapper, call)
        return call(*arguments)

    def _call(self, *arguments: Any) -> Any:
        with self._standing_in():
            return self.__wrapped__(*arguments)

    @contextlib.contextmanager
    def _standing_in(self) -> Iterator[None]:
        """Keras 3 looks `train_step` up when it makes the function, and Keras 2 when it traces."""
        if self._train_step is None:
            yield
            return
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
                        keras_parts.packages_on(instrument.framework),
                        lambda: threading.get_ident() == thread,
                    )
            yield
