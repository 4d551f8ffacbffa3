"""Recording every optimizer in the process, for `probe run`."""

from __future__ import annotations

from types import ModuleType

from probe._capture.catcher import Catcher
from probe._capture.optimizers import OptimizerWatch
from probe._capture.session import Session
from probe._recording.options import Options
from probe._run import Run


class ScriptWatch:
    def __init__(self, options: Options, explains: bool) -> None:
        self._session = Session(options, None)
        self._optimizers = OptimizerWatch(self._session)
        self._catcher = Catcher(self._session, self._optimizers) if explains else None
        self._session.open()

    def watch(self, package: ModuleType) -> None:
        self._session.watch(package)
        self._optimizers.watch(package)
        if self._catcher:
            self._catcher.watch(package)

    def finish(self) -> list[Run]:
        if self._catcher:
            self._catcher.finish()
        self._session.close()
        return [self._session.history(i) for i in range(len(self._session.recorder.channels))]
