"""Runs first in every Python process under `probe run`, which puts this folder on PYTHONPATH.

It imports no library until the script has imported Keras, or makes a PyTorch optimizer. The script
may first set its environment up, and a child process may be another Python, in which probe cannot
run.
"""

from __future__ import annotations

import atexit
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from importlib.machinery import ModuleSpec
    from types import ModuleType

    from probe._cli.attachment import Attachment

_FOLDER = os.path.dirname(os.path.abspath(__file__))
_PROBES_PARENT = os.path.dirname(os.path.dirname(os.path.dirname(_FOLDER)))
# Read now, since the script may change its environment.
_SETTINGS = os.environ.get("PROBE_RUN_SETTINGS", "")
_SCRIPTS_PROCESS = os.environ.get("PROBE_RUN_PROCESS")


class _ImportHook:
    def __init__(self) -> None:
        self._attachment: Attachment | None = None
        self._awaited = {"keras", "tf_keras", "torch"}

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name not in self._awaited:
            return None
        import importlib.util

        self._awaited.remove(name)  # so that the search passes this hook by
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._awaited.add(name)
        if spec and spec.origin and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_attach(module: ModuleType) -> None:
                execute(module)
                if module.__name__ in self._awaited:
                    self._awaited.remove(module.__name__)
                    (self._await_an_optimizer if name == "torch" else self._attach)(module)

            spec.loader.exec_module = execute_and_attach  # type: ignore[method-assign]
        return spec

    def _attach(self, package: ModuleType) -> None:
        self._use(lambda attachment: attachment.watch(package))

    def _await_an_optimizer(self, torch: ModuleType) -> None:
        """Launchers, loaders and other frameworks' scripts import PyTorch and train nothing."""
        import functools

        optimizer, awaited = torch.optim.Optimizer, [torch]
        make = optimizer.__init__

        @functools.wraps(make)
        def attach_and_make(*args: object, **kwargs: object) -> None:
            if not awaited:
                return make(*args, **kwargs)
            self._attach(awaited.pop())
            return optimizer.__init__(*args, **kwargs)  # which probe now stands in front of

        optimizer.__init__ = attach_and_make

    def finish(self) -> None:
        if self._attachment or _is_the_scripts_process():
            self._use(lambda attachment: attachment.finish())
            _remember_ctrl_c()

    def _use(self, action: Callable[[Attachment], None]) -> None:
        try:
            self._attachment = self._attachment or _new_attachment()
            action(self._attachment)
        except Exception as error:
            if os.environ.get("PROBE_RAISE"):
                raise
            print(f"probe: process {os.getpid()} is not recorded: {error!r}", file=sys.stderr)


def _remember_ctrl_c() -> None:
    """Python dies of SIGINT if the last source that it ran raised this. Imports run some more."""
    if getattr(sys, "last_type", None) is KeyboardInterrupt:
        try:  # noqa: SIM105
            exec("raise KeyboardInterrupt")
        except KeyboardInterrupt:
            pass


def _is_the_scripts_process() -> bool:
    return str(os.getpid()) == _SCRIPTS_PROCESS


def _new_attachment() -> Attachment:
    sys.path.insert(0, _PROBES_PARENT)
    try:
        import probe  # noqa: F401
    finally:
        sys.path.remove(_PROBES_PARENT)
    from probe._cli.attachment import Attachment

    return Attachment(_SETTINGS, is_child=not _is_the_scripts_process())


def _run_the_sitecustomize_that_this_hides() -> None:
    sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != _FOLDER]
    this = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this)


if __name__ == "sitecustomize":
    _hook = _ImportHook()
    sys.meta_path.insert(0, _hook)
    atexit.register(_hook.finish)  # the first, so it runs after the script's threads and handlers
    _run_the_sitecustomize_that_this_hides()
