"""What a tensor's name says about it."""

from __future__ import annotations

import re
from collections.abc import Sequence

from probe._core.roles import Role, path_of, role_of
from probe._findings.parts import Cause

_BIAS = re.compile(r"[/.](bias|beta|in_proj_bias)[^/.]*$")


def separator(path: str) -> str:
    """Keras and JAX join the parts of a path with slashes, and PyTorch with dots."""
    return "/" if "/" in path else "."


def is_bias(name: str) -> bool:
    """A bias's true gradient may be zero, as before batch normalisation or in attention's keys."""
    return role_of(name) is Role.GRADIENT and _BIAS.search(name) is not None


def place(name: str) -> Cause:
    role, path = role_of(name), path_of(name)
    if role is Role.ACTIVATION:
        return Cause(layer=path, tensor=name)
    if role is Role.GRADIENT:
        return variables([name])
    return Cause(stage=f"{role.noun} {path}", tensor=name)


def variables(names: Sequence[str]) -> Cause:
    return Cause(variables=tuple(map(path_of, names)))


def layers(names: Sequence[str]) -> dict[str, str]:
    """Each tensor's layer. A variable joins the tap whose name ends its layer's path."""
    taps = {path_of(name) for name in names if role_of(name).is_tapped}

    def layer(name: str) -> str:
        if role_of(name).is_tapped:
            return path_of(name)
        mark = separator(path := path_of(name))
        parts = path.split(mark)[:-1] or [path]
        ends = (mark.join(parts[start:]) for start in range(len(parts)))
        return next((end for end in ends if end in taps), mark.join(parts))

    return {name: layer(name) for name in names}
