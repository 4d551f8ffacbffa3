"""Name the op at which a gradient dies, where it does so in float32 too."""

from __future__ import annotations

from probe._explain.engine import measures
from probe._explain.engine.measures import LOSS, Quantity
from probe._explain.evidence.dead_ends import DeadEnd, find_dead_end
from probe._explain.evidence.examination import Examination
from probe._explain.limits import CONVERGED_LOSS, LARGE, STARVED
from probe._explain.mend.remedies import Fix, Rewrite, best_of
from probe._explain.program.changes import Change, Form
from probe._explain.program.graph import upstream
from probe._explain.rules.diagnosis import Diagnosis, Seen
from probe._explain.rules.inaccuracy import inaccurate_in_float32
from probe._explain.rules.root_causes import RootCause, normalising, of_matrix, stable_forms
from probe._explain.wording.phrase import say
from probe._findings.parts import Cause, Harm


def lost_gradients(exam: Examination) -> list[Diagnosis]:
    """A gate that is shut explains more than float64 does, and that more than a bare zero."""
    exact = exam.measured if exam.is_accurate else exam.exact
    step, sizes = exam.step, measures.gradient_norms(exact)
    loss, largest = measures.norm(exact.get(LOSS, [])), max(sizes.values(), default=0)
    is_all_zero = bool(sizes) and not largest and (exam.history is None or bool(loss))
    floor = STARVED * max(largest, loss * exam.scale)
    starved = {name: 1.0 for name, size in sizes.items() if size <= floor}
    if not starved or (loss < CONVERGED_LOSS and not is_all_zero):
        return inaccurate_in_float32(exam)
    gradients = [g for g in step.gradients if Quantity("gradient", g.variable.group) in starved]
    # The gradient that is made first is nearest the loss, and the last is furthest from it.
    gradients.sort(key=lambda gradient: gradient.parts[0].node.order)
    ends = [find_dead_end(exam.replayer, g) for g in dict.fromkeys([gradients[0], gradients[-1]])]
    end = next((end for end in ends if end and end.why != "unknown"), None)
    if not end and ((found := inaccurate_in_float32(exam)) or not is_all_zero):
        return found
    end = end or ends[0]
    first = next(iter(starved))
    more = say("and_in_more", count=len(starved) - 1) if len(starved) > 1 else None
    opening = say("starved" if sizes[first] else "stopped", what=first, more=more)
    seen = Seen(Harm.SMALL_GRADIENTS, say("all_zero") if is_all_zero else opening)
    why = [say(f"dies_{end.why}", op=end.nodes[0], end=end, count=len(end.nodes)) if end else None]
    root = of_matrix(end.event) if end and end.event else RootCause()
    why += root.why
    why.append(say("not_precision") if step.halves else None)
    fix = end and best_of(exam, [*root.remedies, *_remedies(exam, end)], starved)
    fix = fix or Fix(root.suggestion or say(f"revive_{end.why if end else 'unknown'}"))
    kind = "vanishing-gradients" if sizes[first] else "zero-gradients"
    at = end.nodes[0] if end else Cause(stage="the loss")
    variables = (end.variable.name,) if end and end.variable else ()
    return [Diagnosis("warning", kind, at, why, fix, seen, variables=variables)]


def _remedies(exam: Examination, end: DeadEnd) -> list[Rewrite]:
    step, node = exam.step, end.nodes[0]
    if end.why == "off":
        return [Rewrite(say("leaky"), [Change(Form.LEAKY, node.outputs[0])])]
    if end.why in ("clipped", "stepped"):
        return [Rewrite(say("straight", op=node), [Change(Form.STRAIGHT, node.outputs[0])])]
    if end.why != "saturated":
        return []
    inputs = [value for value in step.batch if value.is_floating and value in upstream(node.inputs)]
    array = exam.given.kernels.array
    large = [value for value in inputs if measures.peak_of(array(step.inputs[value])) > LARGE / 10]
    own = Rewrite(say("normalise_operand", op=node), [Change(Form.NORMALISED, node.operand, node)])
    return [
        *(each for value in large for each in normalising(step, value)),
        *stable_forms(node),
        own,
    ]
