"""Mistakes in a step that are often taken for precision trouble."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from probe._explain.engine.replayer import Result
from probe._explain.evidence.examination import Examination
from probe._explain.program.graph import (
    HALVES,
    Node,
    Value,
    adds_a_variable,
    constant_in,
    downstream,
    in_order,
    source,
    upstream,
)
from probe._explain.program.step import Step
from probe._explain.program.traits import Does
from probe._explain.rules.diagnosis import Diagnosis, Seen, advice
from probe._explain.wording.phrase import say
from probe._findings.kinds import Severity
from probe._findings.parts import Cause, Harm

_NORMALISING = Does.ADDS | Does.SUBTRACTS | Does.DIVIDES | Does.SUMS | Does.CLAMPS
_NORMALISING |= Does.CASTS | Does.COPIES | Does.RESHAPES


def mistakes(exam: Examination) -> list[Diagnosis]:
    return mistakes_in(exam.step, exam.as_written)


def mistakes_in(step: Step, replayed: Result) -> list[Diagnosis]:
    """`replayed` holds the model's outputs."""
    return [
        *_single_units(step),
        *_broadcasts(step),
        *_logits_as_probabilities(step, replayed),
        *_missing_gradients(step),
        *_softmax_outputs(step),
        *_losses_left_out(step),
    ]


def _mistake(severity: Severity, kind: str, at: Node | Cause, /, **facts: object) -> Diagnosis:
    """Its kind is the key of its phrases."""
    return Diagnosis(severity, kind, at, [say(kind, **facts)], advice(f"{kind} fix"))


def _made(value: Value) -> Value:
    return source(value, Does.RESHAPES)


def _is_a_layers(step: Step, value: Value) -> bool:
    """Whether it comes straight from weights."""
    node = _made(value).node
    return adds_a_variable(node) or (
        node.does(Does.CONTRACTS | Does.CONVOLVES) and any(map(step.variable_in, node.inputs))
    )


def _single_units(step: Step) -> Iterator[Diagnosis]:
    outputs = set(map(_made, step.model_outputs))
    for node in step.nodes:
        if not node.does(Does.SHARES_OUT | Does.TAKES_LOGITS) or node.origin.backward:
            continue
        scores, result = node.inputs[0], node.outputs[0]
        is_final = result in outputs or _made(scores) in outputs
        # Attention over a single token is no mistake.
        is_used = is_final or (_is_a_layers(step, scores) and result in step.behind_loss)
        if is_used and scores.shape and scores.shape[-1] == 1 and scores in step.learned:
            found = _mistake("error" if is_final else "warning", "single-unit", node)
            fix = found.fix if is_final else advice("other_axis")
            yield found._replace(fix=fix, seen=Seen(Harm.SMALL_GRADIENTS))
            return


def _broadcasts(step: Step) -> Iterator[Diagnosis]:
    for node in in_order(step.in_loss):
        if (
            not node.does(Does.COMBINES)
            or len(node.inputs) != 2
            or not all(v.size for v in node.inputs)
        ):
            continue
        row, column = sorted(node.inputs, key=lambda value: len(value.shape or ()))
        if column.shape != (*(row.shape or ()), 1) or row.size == 1 or _made(row) is _made(column):
            continue
        # A table of all pairs is built on purpose by adding an axis to a like quantity.
        is_alike = (row in step.learned) == (column in step.learned)
        are_sums = all(_made(value).node.does(Does.SUMS) for value in node.inputs)
        if not (is_alike and (source(column).node.does(Does.RESHAPES) or are_sums)):
            shapes = [value.shape for value in (row, column, node.outputs[0])]
            yield _mistake("error", "broadcast", node, op=node, shapes=shapes)
            return


def _logits_as_probabilities(step: Step, native: Result) -> Iterator[Diagnosis]:
    def keeps_meaning(value: Value) -> bool:
        return value in step.model_outputs or (
            value in step.in_loss and value.node.does(_NORMALISING)
        )

    for output in step.model_outputs:
        tensor = native.get(output)
        values = np.zeros(1) if tensor is None else step.framework.kernels.array(tensor)
        low, high = np.nanmin(values, initial=0), np.nanmax(values, initial=0)
        if low > -0.01 and high < 1.01 and not _is_a_layers(step, output):
            continue
        reached = downstream([output], keeps_meaning) & step.in_loss
        clamped = downstream((v for v in reached if _caps_at_one(v.node)), keeps_meaning)
        if log := next((n for n in in_order(clamped & step.in_loss) if n.does(Does.LOGS)), None):
            yield _mistake("error", "logits-as-probabilities", log, low=low, high=high)


def _caps_at_one(node: Node) -> bool:
    if not node.does(Does.CAPS):
        return False
    bound = source(node.inputs[-1])
    cap = constant_in(
        bound.node.inputs[0] if bound.node.does(Does.SUBTRACTS) else bound
    )  # 1 - epsilon
    return cap is not None and bool(np.all(np.abs(cap - 1) < 0.01))


def summed_losses(exam: Examination) -> Iterator[Diagnosis]:
    for objective in exam.step.objectives:
        target = objective.target
        is_averaged = any(factor.node.does(Does.DIVIDES) for factor in objective.factors)
        if (target.size or 1) > 1 and not objective.is_seeded and not is_averaged:
            is_failing = any(variable.trainable for variable in exam.stand_ins) or (
                exam.is_broken and exam.breakage.is_only_size
            )
            yield _mistake(
                "error" if is_failing else "warning",
                "summed-loss",
                objective.loss.node,
                loss=target,
            )


def _missing_gradients(step: Step) -> Iterator[Diagnosis]:
    trained = {gradient.variable for gradient in step.gradients}
    by_cut: dict[Node | None, dict[str, None]] = {}
    spare_heads = set()
    for objective in step.objectives:
        behind = upstream([objective.target])
        uses_the_model = bool(trained) and not behind.isdisjoint(step.layer_outputs)
        for variable in (g.variable for g in objective.gradients if g.variable not in trained):
            reached = downstream([variable.parameter])
            if uses_the_model and not reached & behind and reached.intersection(step.model_outputs):
                spare_heads.add(variable.name)
            cut = next(iter(in_order(filter(_cuts_gradient, reached & behind))), None)
            by_cut.setdefault(cut, {})[variable.name] = None
    for cut, names in by_cut.items():
        cause = Cause(variables=tuple(names))
        if cut is None:
            # Pretrained models often return a head that the task has no use for.
            severity: Severity = "note" if spare_heads.issuperset(names) else "warning"
            found = _mistake(severity, "no-gradient", cause, names=cause.variables)
        else:
            what = say("the_cast" if cut.does(Does.CASTS) else "the_op", op=cut)
            severity = "warning" if cut.does(Does.BLOCKS_GRADIENT) else "error"
            found = _mistake(severity, "gradient-cut", cut, names=cause.variables, what=what)
            found = found._replace(then=say("quoted", text=cause))
        yield found._replace(seen=Seen(Harm.NO_GRADIENT))


def _cuts_gradient(value: Value) -> bool:
    is_discrete = value.is_integer or value.dtype == "bool"
    from_float = any(parent.is_floating for parent in value.parents)
    return value.node.does(Does.ROUNDS | Does.BLOCKS_GRADIENT) or (is_discrete and from_float)


def _softmax_outputs(step: Step) -> Iterator[Diagnosis]:
    logits = {_made(v.node.inputs[0]) for v in step.in_loss if v.node.does(Does.TAKES_LOGITS)}
    for output in dict.fromkeys(map(_made, step.model_outputs)):
        if output.node.does(Does.SHARES_OUT) and output in logits:
            yield _mistake("warning", "softmax-twice", output.node)
        if output.node.does(Does.SHARES_OUT) and output.dtype in HALVES:
            yield _mistake("warning", "half-softmax", output.node, dtype=output.dtype)


def _losses_left_out(step: Step) -> Iterator[Diagnosis]:
    behind = upstream(objective.target for objective in step.objectives)
    for name, losses in (
        step.offered_losses if behind and behind.isdisjoint(step.taken_losses) else ()
    ):
        if not step.learned.isdisjoint(losses) and behind.isdisjoint(losses):
            yield _mistake(
                "warning", "losses-left-out", Cause(layer=name), name=name, count=len(losses)
            )
