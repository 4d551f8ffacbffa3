"""Word where values that overflow come from."""

from __future__ import annotations

from typing import NamedTuple

from probe._core.text import listing, number
from probe._explain.search.sizes import Spring
from probe._explain.trace.location import locate, made_by
from probe._explain.trace.step import Step


class Story(NamedTuple):
    """`advice` goes to the root of the trouble. `input` names the part of the batch at fault."""

    account: str = ""
    advice: str = "make the values smaller before this op"
    input: str = ""


def tell(step: Step, spring: Spring | None) -> Story:
    if spring is None:
        return Story()
    node, size = spring.value.node, number(spring.size)
    if spring.kind == "input":
        return _of_input(step, spring)
    if spring.kind == "weights":
        name = step.by_parameter[spring.value].name
        advice = "keep the weights smaller, with weight decay or a lower learning rate"
        return Story(f"The weights of {name} reach {size}.", advice)
    if spring.kind == "exponential":
        account = (
            f"{node.type} is given an unbounded value: it comes from "
            f"{made_by(step, node.inputs[0])}, and reaches {number(spring.start)}."
        )
        is_shared_out = any(child.node.type == "RealDiv" for child in spring.value.children)
        advice = (
            "subtract the maximum first" if is_shared_out else f"clamp the argument of {node.type}"
        )
        return Story(account, advice)
    layer = locate(step, node).layer
    loop = f"the loop in layer {layer}" if layer else "a loop"
    growth = f"grows round after round of {loop}, from {number(spring.start)} to {size}."
    if node.origin.backward:
        return Story(
            f"The gradient {growth}", "shorten the sequence, or shrink the recurrent weights"
        )
    return Story(f"The state {growth}", "bound the state, with tanh or a normalisation")


def _of_input(step: Step, spring: Spring) -> Story:
    name = step.batch[spring.value]
    account = f"The batch's input {name} reaches {number(spring.size)}"
    if not spring.outliers:
        return Story(f"{account}.", f"normalise {name} before the step", name)
    samples = listing([f"{sample:,}" for sample in spring.outliers])
    account += f" in an outlier, sample {samples}; a typical sample reaches {number(spring.start)}."
    return Story(account, f"clip {name} or drop such samples", name)
