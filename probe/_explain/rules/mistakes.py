"""Mistakes in a step that are often taken for precision trouble."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from probe._core.text import listing
from probe._explain.examination import Examination
from probe._explain.replay.replayer import Result
from probe._explain.trace.location import locate, made_by
from probe._explain.trace.program import (
    HALVES,
    LINEAR,
    RESHAPES,
    Node,
    Value,
    constant_of,
    downstream,
    source,
    upstream,
)
from probe._explain.trace.step import Step
from probe._findings.finding import Finding, diagnosis
from probe._findings.parts import Cause, Harm, Symptom
from probe._tf.replay.kernels import to_numpy

_ELEMENTWISE = {"Sub", "AddV2", "Add", "Mul", "RealDiv", "SquaredDifference", "DivNoNan"}
_NEW_AXIS = {"ExpandDims", "StridedSlice", "Reshape"}
_CLAMPS = {"Minimum", "Maximum", "ClipByValue"}
_NORMALISING = {"AddV2", "Sub", "RealDiv", "Sum", "Cast", "Identity", *_CLAMPS, *RESHAPES}
_TAKES_LOGITS = {
    "SoftmaxCrossEntropyWithLogits",
    "SparseSoftmaxCrossEntropyWithLogits",
    "LogSoftmax",
}
_STEPWISE = {"Round", "Floor", "Ceil", "Sign", "Rint", "StopGradient"}
_NAMES_SHOWN = 6


def mistakes(exam: Examination) -> list[Finding]:
    return mistakes_in(exam.step, exam.as_written)


def mistakes_in(step: Step, replayed: Result) -> list[Finding]:
    """`replayed` holds the model's outputs."""
    in_loss = step.behind_loss - upstream(step.model_outputs)
    loss_nodes = sorted({value.node for value in in_loss}, key=lambda node: node.order)
    return [
        *_single_units(step),
        *_broadcasts(step, loss_nodes),
        *_logits_as_probabilities(step, replayed, in_loss),
        *_missing_gradients(step),
        *_softmax_outputs(step, loss_nodes),
        *_losses_left_out(step),
    ]


def _single_units(step: Step) -> Iterator[Finding]:
    outputs = {source(value, RESHAPES) for value in step.model_outputs}
    for node in step.program.nodes:
        if node.type not in {"Softmax", *_TAKES_LOGITS} or node.origin.backward:
            continue
        scores, result = node.inputs[0], node.outputs[0]
        if not scores.shape.rank or scores.shape[-1] != 1 or scores not in step.learned:
            continue
        is_final = result in outputs or source(scores, RESHAPES) in outputs
        # Attention over a single token is no mistake.
        is_a_layers = made_by(step, scores).startswith("layer") and source(
            scores, RESHAPES
        ).node.type not in ("Einsum", "BatchMatMulV2")
        fix = "take the softmax over the axis that has several values, or use a sigmoid."
        if is_final:
            fix = "use a sigmoid and a binary loss, or give the layer a unit for each class."
        if is_final or (is_a_layers and result in step.behind_loss):
            yield diagnosis(
                "error" if is_final else "warning",
                "single-unit",
                locate(step, node),
                "A softmax over one unit is always 1, and passes no gradient.",
                fix,
                symptom=Symptom(Harm.SMALL_GRADIENTS),
            )
            return


def _broadcasts(step: Step, loss_nodes: list[Node]) -> Iterator[Finding]:
    for node in loss_nodes:
        if node.type not in _ELEMENTWISE or not all(
            v.shape.is_fully_defined() for v in node.inputs
        ):
            continue
        row, column = sorted(node.inputs, key=lambda value: value.shape.rank)
        shape = tuple(row.shape)
        if tuple(column.shape) != (*shape, 1) or row.shape.num_elements() == 1:
            continue
        # A table of all pairs is built on purpose by adding an axis to a like quantity.
        is_alike = (row in step.learned) == (column in step.learned)
        is_same = source(row, RESHAPES) is source(column, RESHAPES)
        if is_same or (
            is_alike and (source(column).node.type in _NEW_AXIS or _is_reduced(row, column))
        ):
            continue
        yield diagnosis(
            "error",
            "broadcast",
            locate(step, node),
            f"{node.type} broadcasts shape {shape} against {(*shape, 1)}, giving "
            f"{tuple(node.outputs[0].shape)}: every sample is paired with every other. Precision "
            "is not the cause. Keras matches the ranks for its losses, so fit does not show this.",
            "give both the same shape, with y[..., None] or tf.squeeze.",
        )
        return


def _is_reduced(*values: Value) -> bool:
    return all(source(value, RESHAPES).node.type == "Sum" for value in values)


def _logits_as_probabilities(step: Step, native: Result, in_loss: set[Value]) -> Iterator[Finding]:
    for output in step.model_outputs:
        tensor = native.get(output)
        values = np.zeros(1) if tensor is None else to_numpy(tensor)
        low, high = np.nanmin(values, initial=0), np.nanmax(values, initial=0)
        if low > -0.01 and high < 1.01 and source(output, RESHAPES).node.type not in LINEAR:
            continue

        def keeps_meaning(value: Value, output: Value = output) -> bool:
            return value is output or (value in in_loss and value.node.type in _NORMALISING)

        reached = downstream([output], keeps_meaning) & in_loss
        clamped = [value for value in reached if _clamps_to_one(value.node)]
        logs = [
            v.node for v in downstream(clamped, keeps_meaning) & in_loss if v.node.type == "Log"
        ]
        if logs:
            yield diagnosis(
                "error",
                "logits-as-probabilities",
                locate(step, min(logs, key=lambda node: node.order)),
                f"The loss expects probabilities, but is given logits, from {low:.3g} to "
                f"{high:.3g}. It clips them and takes their log, whose gradient is huge near zero. "
                "Loss scaling and float32 only hide this.",
                "pass from_logits=True to the loss.",
            )


def _clamps_to_one(node: Node) -> bool:
    if node.type not in ("Minimum", "ClipByValue"):
        return False
    bound = source(node.inputs[-1]).node
    if bound.type == "Sub":  # 1 - epsilon
        bound = source(bound.inputs[0]).node
    return bound.type == "Const" and bool(np.all(np.abs(constant_of(bound) - 1) < 0.01))


def summed_losses(exam: Examination) -> Iterator[Finding]:
    step = exam.step
    for objective in step.objectives:
        count = objective.target.shape.num_elements() or 1
        is_averaged = any(factor.divides for factor in objective.factors)
        if count > 1 and not objective.is_seeded and not is_averaged:
            is_failing = any(v.trainable for v in exam.stand_ins) or (
                exam.is_broken and exam.breakage.is_only_size
            )
            yield diagnosis(
                "error" if is_failing else "warning",
                "summed-loss",
                locate(step, objective.loss.node),
                f"The loss has shape {tuple(objective.target.shape)}, so the tape sums it over "
                f"{count:,} samples: gradients are {count:,} times those of the mean, and overflow "
                "that much sooner.",
                "take the mean in float32: tf.reduce_mean(tf.cast(loss, tf.float32)).",
            )


def _missing_gradients(step: Step) -> Iterator[Finding]:
    trained = {gradient.variable for gradient in step.gradients}
    by_cut: dict[Node | None, dict[str, None]] = {}
    spare_heads = set()
    for objective in step.objectives:
        behind = upstream([objective.target])
        uses_the_model = bool(trained) and not behind.isdisjoint(step.layer_outputs)
        for gradient in objective.gradients:
            if gradient.values is None and gradient.variable not in trained:
                reached = downstream([gradient.variable.parameter])
                between = reached & behind
                if uses_the_model and not between and reached.intersection(step.model_outputs):
                    spare_heads.add(gradient.variable.name)
                cuts = [value.node for value in between if _cuts_gradient(value)]
                cut = min(cuts, key=lambda node: node.order, default=None)
                by_cut.setdefault(cut, {})[gradient.variable.name] = None
    for cut, names in by_cut.items():
        listed, symptom = listing(list(names), _NAMES_SHOWN), Symptom(Harm.NO_GRADIENT)
        message = f"There is no gradient for {listed}. Precision is not the cause:"
        if cut is None:
            message += " the loss does not use them, or was computed outside the tape."
            fix = "compute all of the loss inside the tape, or stop training these variables."
            yield diagnosis(
                # Pretrained models often return a head that the task has no use for.
                "note" if spare_heads.issuperset(names) else "warning",
                "no-gradient",
                Cause(variables=tuple(names)),
                message,
                fix,
                symptom=symptom,
            )
            continue
        what = f"the cast to {cut.outputs[0].dtype.name}" if cut.type == "Cast" else cut.type
        yield diagnosis(
            "warning" if cut.type == "StopGradient" else "error",
            "gradient-cut",
            locate(step, cut)._replace(then=str(Cause(variables=tuple(names)))),
            f"{message} {what} lets none through.",
            "stay in floating point, or pass the gradient around the op with "
            "x + tf.stop_gradient(f(x) - x).",
            symptom=symptom,
        )


def _cuts_gradient(value: Value) -> bool:
    is_discrete = value.dtype.is_integer or value.dtype.is_bool
    from_float = any(parent.dtype.is_floating for parent in value.parents)
    return value.node.type in _STEPWISE or (is_discrete and from_float)


def _softmax_outputs(step: Step, loss_nodes: list[Node]) -> Iterator[Finding]:
    logits = {source(n.inputs[0], RESHAPES) for n in loss_nodes if n.type in _TAKES_LOGITS}
    for output in dict.fromkeys(source(value, RESHAPES) for value in step.model_outputs):
        if output.node.type != "Softmax":
            continue
        if output in logits:
            yield diagnosis(
                "warning",
                "softmax-twice",
                locate(step, output.node),
                "The model ends in a softmax, and the loss applies another, which flattens the "
                "gradients. Precision is not the cause.",
                "drop the model's softmax, or pass from_logits=False.",
            )
        if output.dtype in HALVES:
            yield diagnosis(
                "warning",
                "half-softmax",
                locate(step, output.node),
                f"The model's final softmax runs in {output.dtype.name}, where probabilities near "
                "0 and 1 are rounded off before the loss sees them.",
                'give the last layer dtype="float32", or output logits and pass from_logits=True.',
            )


def _losses_left_out(step: Step) -> Iterator[Finding]:
    if not step.objectives:
        return
    behind = upstream(objective.target for objective in step.objectives)
    if behind.intersection(step.program.values(step.trace.notes.extra_losses)):
        return
    for name, tensors in step.trace.offered_losses:
        losses = step.program.values(tensors)
        if any(value in step.learned for value in losses) and not behind.intersection(losses):
            yield diagnosis(
                "warning",
                "losses-left-out",
                Cause(layer=name),
                f"{name}.losses has {len(tensors)} from regularizers or add_loss, and the step's "
                "loss leaves them out. fit adds them.",
                "add sum(model.losses) to the loss, inside the tape.",
            )
