"""Keeping a traced step from drawing on Python's and NumPy's global generators."""

from __future__ import annotations

import contextlib
import copy
import functools
import random
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np

from probe._core.patching import Patches


@contextlib.contextmanager
def private_generators() -> Iterator[None]:
    """This thread draws from copies. To rewind the real ones would repeat a loader's draws."""
    thread, own = threading.get_ident(), random.Random()
    own.setstate(random.getstate())
    bits = np.random.get_bit_generator()  # type: ignore[attr-defined]
    own_numpy = np.random.RandomState(copy.deepcopy(bits))

    def divert(private: Any, shared: Any, /, *args: Any, **kwargs: Any) -> Any:
        return (private if threading.get_ident() == thread else shared)(*args, **kwargs)

    with Patches() as patches:
        for module, generator in ((random, own), (np.random, own_numpy)):
            for name in module.__all__:
                if hasattr(generator, name):
                    patches.add(module, name, functools.partial(divert, getattr(generator, name)))
        yield
