"""Word the finding about ops whose precision is enough to cause a harm."""

from __future__ import annotations

from probe._explain.search.suspects import KINDS, Damage
from probe._explain.trace.location import forward_of, locate, op_name, source_line
from probe._explain.trace.program import Node
from probe._explain.trace.step import Step
from probe._findings.finding import Finding, Severity, diagnosis, sentences
from probe._findings.parts import Cause, Harm, Remedy, Symptom


def accuse(
    step: Step,
    culprits: list[Node],
    damage: dict[Node, Damage],
    symptom: Symptom | None,
    measured: str = "",
    *,
    severity: Severity = "error",
    broken: Node | None = None,
    is_scaled: bool = False,
) -> Finding:
    """`broken` is the op at which the damage became inf or NaN."""
    done = {
        node: damage.get(node, Damage("rounding", f"rounds its result to {node.half.name}"))
        for node in culprits
    }
    main, *others = sorted(culprits, key=lambda node: KINDS.index(done[node].kind))
    kind = done[main].kind
    subject = "Mean" if kind == "count-overflow" else op_name(step, main)
    why = [measured, f"{subject} {done[main].account}."]
    why += [f"Also, {op_name(step, node)} {done[node].account}." for node in others]
    cause = locate(step, main, done[main].variable)
    if broken and broken is not main:
        why.append(f"That breaks {op_name(step, broken)}.")
        line = source_line(forward_of(step, broken).op)
        then = Cause(op=op_name(step, broken), line=line if line != cause.line else "")
        cause = cause._replace(then=f"breaks {then}")
    if symptom and symptom.harm is Harm.WRONG_GRADIENTS and kind == "underflow":
        symptom = symptom._replace(harm=Harm.SMALL_GRADIENTS)
    is_discarded = bool(broken and broken.origin.backward and not main.origin.backward)
    fix, remedy = _fix(step, main, done[main], cause, is_scaled, is_discarded)
    return diagnosis(severity, kind, cause, sentences(*why), fix, symptom=symptom, remedy=remedy)


def _fix(
    step: Step, node: Node, damage: Damage, cause: Cause, is_scaled: bool, is_discarded: bool
) -> tuple[str, Remedy | None]:
    origin, kind, half = node.origin, damage.kind, node.half.name
    remedy = Remedy(layers=(cause.layer,)) if cause.layer else Remedy(ops=(node.op.name,))
    widen = 'give the layer dtype="float32"' if cause.layer else "cast its inputs to float32 first"
    if damage.variable and not damage.variable.owner and not damage.variable.trainable:
        name = damage.variable.name
        return f"keep {name} in float32, and cast it where it is used.", Remedy(variables=(name,))
    if origin.optimizer or kind == "update-lost":
        names = tuple(v.name for v in step.variables if v.start.dtype == node.half)
        hint = (
            f": use the mixed_{half} policy"
            if any(v.owner == "layer" for v in step.variables)
            else ""
        )
        return f"keep the variables in float32{hint}.", Remedy(variables=names)
    if kind == "count-overflow":
        return "cast to float32 before the mean. Loss scaling cannot help.", remedy
    if kind == "constant-lost" and damage.constant is not None:
        fix = f"use a constant that {half} can hold, such as {damage.constant:g}, or {widen}."
        return fix, Remedy(ops=(node.op.name,), constant=damage.constant)
    if kind == "integers-merged":
        return f"keep ids, positions and counts in an integer dtype, or {widen}.", remedy
    if kind == "accumulation":
        return f"accumulate in float32: {widen}.", remedy
    if kind == "underflow" and origin.backward and half == "float16":
        if is_scaled:
            return "raise the loss scale, or use mixed_bfloat16.", None
        return (
            "scale the loss (wrap the optimizer in keras.optimizers.LossScaleOptimizer and call "
            "its scale_loss), or use mixed_bfloat16."
        ), None
    if kind == "overflow" and origin.backward:
        return f"make the loss smaller, or {widen}. Clipping the gradients comes too late.", remedy
    if kind == "overflow" and is_discarded:
        return (
            f"clamp the op's input, or {widen}. Discarding the result, as tf.where does, is "
            "not enough: its gradient is then 0 * inf."
        ), remedy
    if kind == "overflow":
        return f"make the values smaller before this op, or {widen}.", remedy
    return f"compute this in float32: {widen}.", remedy
