"""A run's layers: one path for each, in the order that they run."""

from __future__ import annotations

import collections
import re
from collections.abc import Iterable

from probe._analysis.names import separator
from probe._core.roles import Role, path_of, role_of
from probe._storage.run_data import RunData

_LATER_OUTPUT = re.compile(r":\d+$")


class Layers:
    """An activation is named by the end of its layer's path, and Keras may leave the model's name
    out of a variable's. Here each layer has the whole path, as `explain` gives it.
    """

    def __init__(self, run: RunData) -> None:
        by_role = sorted(run.names, key=lambda name: role_of(name) is not Role.ACTIVATION)
        tapped = {name: _tap(name) for name in by_role if role_of(name).is_tapped}
        self._taps = {tap: run.layer_paths.get(tap, tap) for tap in tapped.values()}
        self._taps_by_end = _by_unique_end(self._taps)
        folders = {name: _folder(name) for name in run.names if _is_a_variables(name)}
        for path in (path for folder in folders.values() for path in _beginnings(folder)):
            if (tap := self._tap_at(path)) and path.endswith(f"/{self._taps[tap]}"):
                self._taps[tap] = path

        self.of = {name: self._taps[tap] for name, tap in tapped.items()}
        """Each tensor's layer. Optimizer state that names no variable has none."""
        self.of |= {name: self._whole(folder) for name, folder in folders.items()}
        self.order = list(dict.fromkeys(self._taps.values()))
        self._place_untapped(dict.fromkeys(self.of[name] for name in folders))
        variables = {path_of(name): self.of[name] for name in folders}
        for name in run.names:
            if name not in self.of:
                owners = (path for path in _beginnings(path_of(name)) if path in variables)
                if owner := next(owners, None):
                    self.of[name] = variables[owner]

    def at(self, path: str) -> list[str]:
        """The layer that a finding calls `path`; if it was not recorded, those inside it."""
        if tap := self._tap_at(path):
            return [self._taps[tap]]
        for end in _ends(path):
            if found := [layer for layer in self.order if f"{layer}/".startswith(f"{end}/")]:
                return found
        return []

    def _tap_at(self, path: str) -> str | None:
        named = (end for end in _ends(path) if end in self._taps)
        return next(named, self._taps_by_end.get(path))

    def _whole(self, folder: str) -> str:
        for beginning in _beginnings(folder):
            if tap := self._tap_at(beginning):
                return self._taps[tap] + folder.removeprefix(beginning)
        return folder

    def _place_untapped(self, layers: Iterable[str]) -> None:
        """Each goes just before the layer that holds it, or else after the last variable's."""
        tapped, at = set(self.order), 0
        for layer in layers:
            holder = next((path for path in _beginnings(layer) if path in tapped), None)
            if layer not in tapped:
                self.order.insert(self.order.index(holder) if holder else at, layer)
            at = self.order.index(holder or layer) + 1


def _is_a_variables(name: str) -> bool:
    return not role_of(name).is_tapped and role_of(name) is not Role.OPTIMIZER


def _tap(name: str) -> str:
    return _LATER_OUTPUT.sub("", path_of(name))


def _folder(name: str) -> str:
    path = path_of(name) or name
    return path.rpartition(separator(path))[0] or path


def _ends(path: str) -> list[str]:
    """Longest first, as are `_beginnings`."""
    parts = path.split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]


def _beginnings(path: str) -> list[str]:
    parts = path.split(mark := separator(path))
    return [mark.join(parts[:stop]) for stop in range(len(parts), 0, -1)]


def _by_unique_end(paths: dict[str, str]) -> dict[str, str]:
    uses = collections.Counter(end for path in paths.values() for end in _ends(path))
    return {end: tap for tap, path in paths.items() for end in _ends(path) if uses[end] == 1}
