"""Choose what to change about ops that lose precision, try it, and say so."""

from __future__ import annotations

import math
from typing import NamedTuple

from probe._core.text import listing
from probe._explain.examination import Examination
from probe._explain.rules import trials
from probe._explain.search.suspects import Damage
from probe._explain.trace.program import Node
from probe._findings.finding import sentences
from probe._findings.parts import Remedy

TRIED = "(tried on this step, and it works)"
UNTRIED = "(not tried)"
_LAYERS_SHOWN = 8


class Fix(NamedTuple):
    text: str
    remedy: Remedy | None = None
    verified: bool = False


def fix_for(
    exam: Examination,
    culprits: list[Node],
    damage: Damage,
    harmed: trials.Harmed | None,
    advice: str,
) -> Fix:
    """`culprits` begin with the one that did `damage`. `advice` goes to the root of that, but
    cannot be tried. `harmed` is None where there is no harm yet to try a remedy on.
    """
    node = culprits[0]
    if node.origin.optimizer or damage.kind == "update-lost":
        return _variables_in_float32(exam, node, damage)
    if harmed is None:
        return Fix(f"{advice or 'compute this in float32'} {UNTRIED}.")
    if damage.constant and (fix := other_constant(exam, node, damage.constant, harmed)).verified:
        return fix
    is_flushed = damage.kind == "underflow" and node.origin.backward and node.half.name == "float16"
    can_scale = is_flushed and not exam.is_scale_measured
    if can_scale and harmed and (remedy := trials.try_larger_scale(exam, harmed)):
        return Fix(f"{_scale_to(exam, remedy)} {TRIED}, or use mixed_bfloat16.", remedy, True)
    if remedy := trials.try_float32(exam, culprits, harmed):
        change = _to_float32(remedy, "the mean" if damage.kind == "count-overflow" else "this op")
        is_said = not advice or (damage.kind == "count-overflow" and remedy.ops)
        return Fix(f"{'' if is_said else f'{advice}. Or '}{change} {TRIED}.", remedy, True)
    wider = "mixed_bfloat16" if node.half.name == "float16" and damage.is_of_range else "float32"
    other = f"{advice}, or " * bool(advice) + f"use {wider} for the whole model {UNTRIED}."
    return Fix(
        sentences(
            other, "Running only the layers at fault in float32 was tried, and is not enough."
        )
    )


def other_constant(exam: Examination, node: Node, constant: float, harmed: trials.Harmed) -> Fix:
    remedy = trials.try_constant(exam, node, constant, harmed)
    text = (
        f"use a constant that {node.outputs[0].dtype.name} can hold, such as {constant:g} {TRIED}."
    )
    return Fix(text, remedy, True) if remedy else Fix("")


def _variables_in_float32(exam: Examination, node: Node, damage: Damage) -> Fix:
    if damage.variable and not damage.variable.owner and not damage.variable.trainable:
        name = damage.variable.name
        text = f"keep {name} and any variable like it in float32, and cast it where it is used"
        return Fix(f"{text} {UNTRIED}.", Remedy(variables=(name,)))
    narrow = [variable for variable in exam.step.variables if variable.start.dtype == node.half]
    hint = f": use the mixed_{node.half.name} policy" * any(v.owner == "layer" for v in narrow)
    remedy = Remedy(variables=tuple(variable.name for variable in narrow))
    return Fix(f"keep the variables in float32{hint} {UNTRIED}.", remedy)


def _scale_to(exam: Examination, remedy: Remedy) -> str:
    scale = f"2.0**{round(math.log2(remedy.loss_scale or 1))}"
    if exam.is_scaled:
        return f"use probe.LossScaleOptimizer, or raise the loss scale to {scale}"
    return (
        f"scale the loss: wrap the optimizer in LossScaleOptimizer(..., initial_scale={scale}), "
        "and call its scale_loss in a custom step"
    )


def _to_float32(remedy: Remedy, op: str) -> str:
    layers = f"layer{'s' * (len(remedy.layers) > 1)} {listing(remedy.layers, _LAYERS_SHOWN)}"
    changes = [f'give {layers} dtype="float32"'] * bool(remedy.layers)
    changes += [f"cast to float32 before {op}, and stay there to the loss"] * bool(remedy.ops)
    return ", and ".join(changes)
