"""The parts of a finding, as values: what was seen, where it arises, and what would mend it."""

from __future__ import annotations

import enum
from typing import NamedTuple

from probe._core.text import listing


class Harm(str, enum.Enum):
    """What goes wrong, whatever its cause. A history and a replay can each see these."""

    NON_FINITE = "non-finite"
    SMALL_GRADIENTS = "small-gradients"
    WRONG_GRADIENTS = "wrong-gradients"
    NO_GRADIENT = "no-gradient"
    LOST_UPDATES = "lost-updates"
    GROWTH = "growth"


class Symptom(NamedTuple):
    """`text` opens the finding's message. Its cause must be at work in a step from `earliest` to
    `latest`; None leaves that end open.
    """

    harm: Harm
    text: str = ""
    earliest: int | None = None
    latest: int | None = None

    def spans(self, step: int) -> bool:
        is_early = self.earliest is not None and step < self.earliest
        return not is_early and (self.latest is None or step <= self.latest)


class Cause(NamedTuple):
    """Where a fault arises. Every part may be empty. Printed, it is a finding's `where`."""

    input: str = ""
    variables: tuple[str, ...] = ()
    layer: str = ""
    after_layer: str = ""
    optimizer: str = ""
    loss: str = ""
    op: str = ""
    stage: str = ""
    """A part of training, such as "forward pass"."""
    line: str = ""
    replicas: tuple[int, ...] = ()
    then: str = ""
    """Where the damage goes on to."""
    tensor: str = ""
    """The recorded tensor in which it shows best. It is not printed."""

    def __str__(self) -> str:
        labelled = {
            "input ": self.input,
            "variables " if len(self.variables) > 1 else "variable ": listing(self.variables),
            "layer ": self.layer,
            "after layer ": self.after_layer,
            "optimizer ": self.optimizer,
            "loss ": self.loss,
            "op ": self.op,
            "": ", ".join(filter(None, [self.stage, self.line])),
            "replica ": ", ".join(map(str, self.replicas)),
        }
        place = ", ".join(label + part for label, part in labelled.items() if part)
        return "; ".join(filter(None, [place, self.then]))


class Remedy(NamedTuple):
    """A change that a replay has tried. `layers`, `ops` and `variables` go to a wider format.

    `ops` are names in the step's graph. `constant` takes the place of the first of them instead.
    With a `form`, such as "clamped", they are rewritten in it, with those `numbers`.
    """

    layers: tuple[str, ...] = ()
    ops: tuple[str, ...] = ()
    variables: tuple[str, ...] = ()
    constant: float | None = None
    loss_scale: float | None = None
    form: str = ""
    numbers: tuple[float, ...] = ()
