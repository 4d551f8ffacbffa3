"""What a tensor's name says about it."""

from __future__ import annotations

from collections.abc import Sequence

GRADIENT, ACTIVATION, ACTIVATION_GRADIENT = "grad", "act", "act_grad"
_LISTED = 3


def role(name: str) -> str:
    return name.partition("/")[0]


def path(name: str) -> str:
    return name.partition("/")[2]


def is_scaled(name: str) -> bool:
    """Whether the loss scale multiplies this tensor."""
    return role(name) != ACTIVATION


def is_bias(name: str) -> bool:
    """A bias's true gradient may be zero, as before batch normalisation or in attention's keys."""
    return role(name) == GRADIENT and name.rpartition("/")[2].startswith(("bias", "beta"))


def place(name: str) -> str:
    """A tensor, as a finding's `where`."""
    words = {GRADIENT: "variable", ACTIVATION: "layer", ACTIVATION_GRADIENT: "the gradient into"}
    return f"{words.get(role(name), 'tensor')} {path(name)}"


def variables(names: Sequence[str]) -> str:
    rest = f" and {len(names) - _LISTED:,} more" if len(names) > _LISTED else ""
    return f"variable{'s' * (len(names) > 1)} {', '.join(map(path, names[:_LISTED]))}{rest}"


def layers(names: Sequence[str]) -> dict[str, str]:
    """Each tensor's layer. A variable joins the tap whose name ends its layer's path."""
    taps = {path(name) for name in names if role(name) != GRADIENT}

    def layer(name: str) -> str:
        if role(name) != GRADIENT:
            return path(name)
        parts = path(name).split("/")[:-1] or [path(name)]
        ends = ("/".join(parts[start:]) for start in range(len(parts)))
        return next((end for end in ends if end in taps), "/".join(parts))

    return {name: layer(name) for name in names}


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def number(value: float) -> str:
    """Whole scales in full, anything else to three figures."""
    return f"{value:,.0f}" if 100 <= abs(value) < 1e8 else f"{value:.3g}"
