"""What a recorded tensor is. Its name is its role's prefix, a slash, and a path."""

from __future__ import annotations

import enum


class Role(enum.Enum):
    """`is_scaled`: the loss scale multiplies it. `is_tapped`: its path is a layer's or a tap's,
    not a variable's. `noun` goes before the path in a finding.
    """

    GRADIENT = "grad", True, False, "variable"
    ACTIVATION = "act", False, True, "layer"
    ACTIVATION_GRADIENT = "act_grad", True, True, "the gradient into"
    WEIGHT = "weight", False, False, "variable"
    UPDATE = "update", False, False, "the update of"
    OPTIMIZER = "optimizer", False, False, "optimizer state"
    SUM = "sum", False, False, "tensor"  # not among a run's names
    FULLNESS = "fullness", False, False, "tensor"  # nor is this: see _recording/float8.py
    UNKNOWN = "", False, False, "tensor"  # written by a later version

    def __init__(self, prefix: str, is_scaled: bool, is_tapped: bool, noun: str) -> None:
        self.prefix, self.is_scaled, self.is_tapped, self.noun = prefix, is_scaled, is_tapped, noun

    def named(self, path: str) -> str:
        return f"{self.prefix}/{path}"


PARTS, TOTAL = Role.SUM.named("parts"), Role.SUM.named("total")
"""All that a replica gave to the all-reduce of its gradients, and all that it got back."""
STATE = (Role.WEIGHT, Role.UPDATE, Role.OPTIMIZER)

_BY_PREFIX = {role.prefix: role for role in Role}


def role_of(name: str) -> Role:
    return _BY_PREFIX.get(name.partition("/")[0], Role.UNKNOWN)


def path_of(name: str) -> str:
    return name.partition("/")[2]


def is_scaled(name: str) -> bool:
    return role_of(name).is_scaled
