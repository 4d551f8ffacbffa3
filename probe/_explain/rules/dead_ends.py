"""Name the op at which the gradient dies, where it does so in float32 too."""

from __future__ import annotations

from collections.abc import Iterator

from probe._explain.examination import Examination
from probe._explain.replay import measures
from probe._explain.search.sizes import Sizes
from probe._explain.trace.location import forward_of, locate
from probe._explain.trace.program import Node, downstream, is_seed
from probe._findings.finding import Finding, diagnosis, sentences
from probe._findings.parts import Cause, Harm, Symptom

_DEAD = ("Every unit of this ReLU is off.", "lower the learning rate, or use a leaky ReLU.")
_SATURATED = ("It is saturated.", "normalise its input, or give the loss logits.")
_CLIPPED = ("Every value is clipped.", "clip less, or only after the gradient is taken.")
_STORIES = {
    **dict.fromkeys(["Relu", "Relu6"], _DEAD),
    **dict.fromkeys(["Sigmoid", "Tanh", "Softmax"], _SATURATED),
    **dict.fromkeys(["Minimum", "Maximum", "ClipByValue"], _CLIPPED),
}
_OTHERWISE = ("", "look for a mask that covers every value, or a loss already at 0.")


def zero_gradients(exam: Examination) -> Iterator[Finding]:
    step = exam.step
    measured = measures.measure(step, exam.reference if step.halves else exam.native)
    gradients = [arrays for name, arrays in measured.items() if name.kind == "gradient"]
    is_done = exam.history is not None and not measures.norm(measured.get(measures.LOSS, []))
    if not gradients or is_done or any(map(measures.norm, gradients)):
        return
    node = _dead_end(exam)
    forward = forward_of(step, node) if node else None
    account, fix = _STORIES.get(forward.type if forward else "", _OTHERWISE)
    why = sentences(
        f"None gets back past {forward.type}." if forward else "",
        account,
        "Precision is not the cause: it is so in float32 too." * bool(step.halves),
    )
    cause = locate(step, forward) if forward else Cause(stage="the loss")
    symptom = Symptom(Harm.SMALL_GRADIENTS, "Every gradient is exactly zero.")
    yield diagnosis("warning", "zero-gradients", cause, why, fix, symptom=symptom)


def _dead_end(exam: Examination) -> Node | None:
    """The last op to be given a gradient, and to pass none on."""
    step, sizes = exam.step, Sizes()
    exam.replayer.run("following the gradient", observer=sizes, until="gradients")
    alive = downstream(
        (value for value in step.behind_gradients if is_seed(value.node)),
        lambda value: value.dtype.is_floating and sizes.peaks.get(value, 1) > 0,
    )
    ends = (v.node for v in alive & step.behind_gradients if sizes.peaks.get(v) == 0)
    return max(ends, key=lambda node: node.order, default=None)
