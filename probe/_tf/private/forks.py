"""Running the user's Python in a copy of the process, where it can change nothing."""

from __future__ import annotations

import contextlib
import os
import pickle
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable
from typing import Any

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_TRUNC
_ACTS_OUTSIDE = (
    *("socket.", "subprocess.", "sqlite3.", "shutil.", "syslog."),
    *("os.system", "os.exec", "os.fork", "os.posix_spawn", "os.spawn", "os.kill"),
    *("os.remove", "os.rename", "os.rmdir", "os.mkdir", "os.link", "os.symlink", "os.truncate"),
)
_IDLE_SECONDS = 15  # it waits for a thread or a lock that the copy does not have


class ForkError(Exception):
    """The copy gave no answer."""


def in_a_copy(work: Callable[[], bytes], scratch: str) -> bytes:
    """It has none of the process's open files, and may write only under `scratch`."""
    reading, writing = os.pipe()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Python's and JAX's, of threads: see _end_when_idle
        try:
            child = os.fork()
        except OSError as error:
            os.close(reading)
            os.close(writing)
            raise ForkError(f"the process could not be copied: {error}") from None
    if child == 0:
        try:
            _answer(work, writing, scratch)
        finally:
            os._exit(0)
    os.close(writing)
    try:
        with open(reading, "rb") as pipe:
            reply = pipe.read()
    except BaseException:
        os.kill(child, signal.SIGKILL)
        raise
    finally:
        with contextlib.suppress(ChildProcessError):  # the user may be reaping every child
            os.waitpid(child, 0)
    answer = pickle.loads(reply) if reply else "it ended without an answer"
    if isinstance(answer, str):
        raise ForkError(answer)
    return answer


def _answer(work: Callable[[], bytes], pipe: int, scratch: str) -> None:
    def refuse(event: str, args: tuple[Any, ...]) -> None:
        if event == "open":
            is_own = isinstance(args[0], int) or os.fsdecode(args[0]).startswith(scratch)
            acts = bool(args[2] & _WRITING) and not is_own
        else:
            acts = event.startswith(_ACTS_OUTSIDE)
        if acts:
            raise PermissionError(f"a replay may not do this: {event}")

    nothing = os.open(os.devnull, os.O_RDWR)
    for descriptor in map(int, os.listdir("/dev/fd")):
        if descriptor != pipe:
            os.dup2(nothing, descriptor)
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)) or number == signal.SIGALRM:
            signal.signal(number, signal.SIG_DFL)
    signal.alarm(_IDLE_SECONDS)
    threading.Thread(target=_end_when_idle, daemon=True).start()
    sys.dont_write_bytecode = True
    sys.addaudithook(refuse)
    try:
        reply: bytes | str = work()
    except Exception as error:
        reply = f"{type(error).__name__}: {error}"
    with open(pipe, "wb") as file:
        pickle.dump(reply, file)


def _end_when_idle() -> None:
    while True:
        before = time.process_time()
        time.sleep(1)
        if time.process_time() - before > 0.01:
            signal.alarm(_IDLE_SECONDS)
