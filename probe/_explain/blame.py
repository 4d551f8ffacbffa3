"""Find the ops whose precision is enough to cause a harm, and word the finding."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Collection, Iterable, Mapping

from probe._explain.location import forward_of, op_name, source_line, where
from probe._explain.program import Node
from probe._explain.step import Step
from probe._explain.suspects import KINDS, Damage
from probe._findings.finding import Finding, Severity

MAX_CULPRITS = 3
_GUESSES = 2


def find_culprits(
    candidates: Iterable[Node],
    causes_harm: Callable[[Collection[Node]], bool],
    damage: Mapping[Node, Damage] | None = None,
) -> list[Node]:
    """The earliest candidate that does harm with the rest in float32, then any that it needs."""
    remaining = sorted(candidates, key=lambda node: node.order)
    # The first op to wreck its own result is usually the cause; trying it saves a bisection.
    wrecking = [n for n in remaining if damage and n in damage and damage[n].is_severe]
    for node in wrecking[:_GUESSES]:
        if causes_harm([node]):
            return find_culprits(remaining[: remaining.index(node)], causes_harm) or [node]
    if not remaining or not causes_harm(remaining):
        return []
    culprits: list[Node] = []
    while True:
        last = bisect.bisect_left(
            range(len(remaining) - 1),
            True,
            key=lambda i: causes_harm(culprits + remaining[: i + 1]),
        )
        culprits.append(remaining[last])
        del remaining[last:]
        if not remaining or len(culprits) == MAX_CULPRITS or causes_harm(culprits):
            return culprits


def accuse(
    step: Step,
    culprits: list[Node],
    damage: dict[Node, Damage],
    harm: str,
    *,
    severity: Severity = "error",
    broken: Node | None = None,
    is_scaled: bool = False,
) -> Finding:
    """`harm` is the opening sentence. `broken` is the op at which the damage became inf or NaN."""
    done = {
        node: damage.get(node, Damage("rounding", f"rounds its result to {node.half.name}"))
        for node in culprits
    }
    main, *others = sorted(culprits, key=lambda node: KINDS.index(done[node].kind))
    kind = done[main].kind
    subject = "Mean" if kind == "count-overflow" else op_name(step, main)
    sentences = [harm, f"{subject} {done[main].account}."]
    sentences += [f"Also, {op_name(step, node)} {done[node].account}." for node in others]
    place = where(step, main, done[main].variable)
    if broken and broken is not main:
        sentences.append(f"That breaks {op_name(step, broken)}.")
        line = source_line(forward_of(step, broken).op)
        place += f"; breaks op {op_name(step, broken)}"
        place += f", {line}" if line and line not in place else ""
    is_discarded = bool(broken and broken.origin.backward and not main.origin.backward)
    fix = _fix(main, kind, is_scaled, is_discarded)
    return Finding(severity, kind, place, " ".join(sentences), fix)


def _fix(node: Node, kind: str, is_scaled: bool, is_discarded: bool) -> str:
    origin = node.origin
    in_float32 = (
        'give the layer dtype="float32"' if origin.layers else "cast its inputs to float32 first"
    )
    if origin.optimizer or kind == "update-lost":
        return f"keep the variables in float32: use the mixed_{node.half.name} policy."
    if kind == "count-overflow":
        return "cast to float32 before the mean. Loss scaling cannot help."
    if kind == "constant-lost":
        return f"use a constant that {node.half.name} can hold, or {in_float32}."
    if kind == "integers-merged":
        return f"keep ids, positions and counts in an integer dtype, or {in_float32}."
    if kind == "accumulation":
        return f"accumulate in float32: {in_float32}."
    if kind == "underflow" and origin.backward:
        if is_scaled:
            return "raise the loss scale, or use mixed_bfloat16."
        return (
            "scale the loss (wrap the optimizer in keras.optimizers.LossScaleOptimizer and call "
            "its scale_loss), or use mixed_bfloat16."
        )
    if kind == "overflow" and origin.backward:
        return f"make the loss smaller, or {in_float32}. Clipping the gradients comes too late."
    if kind == "overflow" and is_discarded:
        return (
            f"clamp the op's input, or {in_float32}. Discarding the result, as tf.where does, is "
            "not enough: its gradient is then 0 * inf."
        )
    if kind == "overflow":
        return f"make the values smaller before this op, or {in_float32}."
    return f"compute this in float32: {in_float32}."
