"""Telling the user of a fault in probe itself, without ever stopping their training."""

from __future__ import annotations

import contextlib
import inspect
import logging
import os
import warnings
from collections.abc import Iterator

logger = logging.getLogger("probe")
_NOT_THE_USERS = {"probe", "tensorflow", "keras", "tf_keras", "jax", "torch", "contextlib"}


class Unsupported(RuntimeError):
    """This version of a framework lacks something that probe needs."""


def warn(message: str) -> None:
    try:
        warnings.warn(f"probe: {message}", RuntimeWarning, stacklevel=_users_level())
    except RuntimeWarning:  # -W error
        logger.warning("probe: %s", message)


def _users_level() -> int:
    """The stack level, as `warn` counts it, of the nearest code that is the user's own."""
    frame, level = inspect.currentframe(), 0
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in _NOT_THE_USERS:
        frame, level = frame.f_back, level + 1
    return level


class WarnOnce:
    """Gives one warning for each topic."""

    def __init__(self) -> None:
        self._topics: set[str] = set()

    def __call__(self, topic: str, message: str) -> None:
        if topic not in self._topics:
            self._topics.add(topic)
            warn(message)

    @contextlib.contextmanager
    def on_failure(self, action: str, but: type[Exception] | tuple[()] = ()) -> Iterator[None]:
        try:
            yield
        except but:
            raise
        except Exception as error:
            if isinstance(error, Unsupported):
                return warn_of(error)
            raise_if_testing(error)
            logger.debug("could not %s", action, exc_info=True)
            self(action, f"could not {action}; training goes on. {type(error).__name__}: {error}")


_in_process = WarnOnce()


def warn_of(lack: Unsupported) -> None:
    _in_process(str(lack), str(lack))


def raise_if_testing(error: Exception) -> None:
    """For an error that is about to be swallowed. A disk's is no fault of probe's."""
    if os.environ.get("PROBE_RAISE") and not isinstance(error, OSError):
        raise error
