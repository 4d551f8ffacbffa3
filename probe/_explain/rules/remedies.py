"""Choose what to change about ops that lose precision, try it, and say so."""

from __future__ import annotations

import dataclasses
import math
from typing import NamedTuple

from probe._explain.examination import Examination
from probe._explain.rules import trials
from probe._explain.search.suspects import Damage
from probe._explain.trace.location import locate
from probe._explain.trace.program import Node
from probe._findings.finding import Finding
from probe._findings.parts import Remedy

TRIED = "(tried on this step, and it works)"
UNTRIED = "(not tried)"
_PLAN = "let a plan choose float32 layers and casts: probe.plan(model, *batch{}).apply(model)"


class Fix(NamedTuple):
    text: str
    remedy: Remedy | None = None
    verified: bool = False


def tried_fix(change: str, tried: trials.Tried, more: str = "") -> Fix:
    """The one place where a fix is called verified."""
    if not tried.shortfall:
        return Fix(f"{change} {TRIED}{more}.", tried.remedy, True)
    text = f"{change}, and then explain the step again {UNTRIED}{more}."
    return Fix(f"{text} That alone was tried, and is not enough: {tried.shortfall}.", tried.remedy)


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
        return _variables_in_float32(exam, node, damage, harmed)
    if harmed is None or any(name.kind == "update" for name in harmed):
        return Fix(f"{advice or 'compute this in float32'}.")
    if damage.constant and (fix := other_constant(exam, node, damage.constant, harmed)).remedy:
        return fix
    is_flushed = damage.kind == "underflow" and node.origin.backward and node.half.name == "float16"
    can_scale = is_flushed and not exam.is_scale_measured
    if can_scale and harmed and (tried := trials.try_larger_scale(exam, harmed)):
        return tried_fix(_scale_to(exam, tried.remedy), tried, f", or use mixed_bfloat16 {UNTRIED}")
    is_count = damage.kind == "count-overflow"
    wider = "mixed_bfloat16" if node.half.name == "float16" and damage.is_of_range else "float32"
    fix = in_float32(exam, culprits, harmed, "the mean" if is_count else "this op", wider)
    if not advice or (is_count and fix.remedy and fix.remedy.ops):
        return fix
    return fix._replace(text=f"{fix.text} To remove the cause, {advice} {UNTRIED}.")


def in_float32(
    exam: Examination, culprits: list[Node], harmed: trials.Harmed, op: str, wider: str
) -> Fix:
    """Layers' dtypes if those are enough; failing that a plan; failing that the `wider` policy."""
    if tried := trials.try_float32(exam, culprits, harmed):
        return tried_fix(_to_float32(tried.remedy, op), tried)
    not_enough = "Running only the layers at fault in float32 was tried, and is not enough."
    if exam.has_plan and not trials.is_large(exam.step):
        exam.replayer.progress.stage("trying a plan")
        if exam.has_plan():
            fix = tried_fix(_PLAN.format(""), trials.Tried(Remedy(), ""))
            return fix._replace(text=f"{fix.text} {not_enough}")
    elif any(locate(exam.step, node).layer for node in culprits):
        loss = "" if exam.has_plan else ", loss=your_loss"
        return Fix(f"{_PLAN.format(loss)} {UNTRIED}. {not_enough}")
    return Fix(f"use {wider} for the whole model {UNTRIED}. {not_enough}")


def other_constant(exam: Examination, node: Node, constant: float, harmed: trials.Harmed) -> Fix:
    tried = trials.try_constant(exam, node, constant, harmed)
    change = f"use a constant that {node.outputs[0].dtype.name} can hold, such as {constant:g}"
    return tried_fix(change, tried) if tried else Fix("")


def _variables_in_float32(
    exam: Examination, node: Node, damage: Damage, harmed: trials.Harmed | None
) -> Fix:
    narrow = [variable for variable in exam.step.variables if variable.start.dtype == node.half]
    if damage.variable and not damage.variable.owner and not damage.variable.trainable:
        narrow = [damage.variable]
        text = f"keep {narrow[0].name} and any variable like it in float32"
        text += ", and cast it where it is used"
    else:
        hint = f": use the mixed_{node.half.name} policy" * any(v.owner == "layer" for v in narrow)
        text = f"keep the variables in float32{hint}"
    remedy = Remedy(variables=tuple(variable.name for variable in narrow))
    if harmed is None or not narrow:
        return Fix(f"{text}.", remedy)
    if tried := trials.try_float32_variables(exam, remedy):
        return tried_fix(text, tried)
    not_enough = "Keeping only the variables in float32 was tried, and is not enough."
    return Fix(f"use float32 for the whole model {UNTRIED}. {not_enough}")


def marked(finding: Finding) -> Finding:
    """Every fix for a fault says whether it was tried."""
    is_unmarked = finding.fix and not finding.verified and UNTRIED not in finding.fix
    if not is_unmarked or finding.severity == "note":
        return finding
    return dataclasses.replace(finding, fix=f"{finding.fix.removesuffix('.')} {UNTRIED}.")


def _scale_to(exam: Examination, remedy: Remedy) -> str:
    scale = f"2.0**{round(math.log2(remedy.loss_scale or 1))}"
    if exam.is_scaled:
        return f"use probe.LossScaleOptimizer, or raise the loss scale to {scale}"
    return (
        f"scale the loss: wrap the optimizer in LossScaleOptimizer(..., initial_scale={scale}), "
        "and call its scale_loss in a custom step"
    )


def _to_float32(remedy: Remedy, op: str) -> str:
    layers = f"layer{'s' * (len(remedy.layers) > 1)} {', '.join(remedy.layers)}"
    changes = [f'give {layers} dtype="float32"'] * bool(remedy.layers)
    changes += [f"cast to float32 before {op}, and stay there to the loss"] * bool(remedy.ops)
    return ", and ".join(changes)
