"""Which tensor of a step was the first to be spoilt."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from probe._analysis import names
from probe._analysis.survey import Survey, Tensor
from probe._core.roles import Role, path_of
from probe._findings.parts import Cause


@dataclass(frozen=True)
class FirstSpoilt:
    tensor: Tensor
    cause: Cause
    is_forward: bool = False


def nonfinite_origin(survey: Survey, index: int) -> FirstSpoilt | None:
    return _forward_origin(survey, index) or backward_origin(
        survey, index, lambda tensor: tensor.is_nonfinite(index)
    )


def _forward_origin(survey: Survey, index: int) -> FirstSpoilt | None:
    layers = [tensor for tensor in survey.of_role(Role.ACTIVATION) if tensor.present[index]]
    # An inf that the next layer makes finite again may be a mask's, so start from a NaN or from
    # the model's output, and go back for as long as the layers are spoilt.
    at = next((at for at, layer in enumerate(layers) if layer.nans[index]), len(layers) - 1)
    if at < 0 or not layers[at].is_nonfinite(index):
        return None
    while at and layers[at - 1].is_nonfinite(index):
        at -= 1
    cause = names.place(layers[at].name)._replace(stage="forward pass")
    return FirstSpoilt(layers[at], cause, is_forward=True)


def backward_origin(
    survey: Survey, index: int, is_spoilt: Callable[[Tensor], bool]
) -> FirstSpoilt | None:
    """The spoilt gradient nearest the loss. A tap's gradient is made by the layer after it."""
    source = "the loss"
    for tap in survey.of_role(Role.ACTIVATION_GRADIENT):
        if not tap.present[index]:
            continue
        layer = f"layer {path_of(tap.name)}"
        if is_spoilt(tap):
            return FirstSpoilt(
                tap, Cause(stage=f"backward pass, from {source} into {layer}", tensor=tap.name)
            )
        source = layer
    spoilt = [tensor for tensor in survey.of_role(Role.GRADIENT) if is_spoilt(tensor)]
    if not spoilt:
        return None
    return FirstSpoilt(spoilt[-1], names.variables([tensor.name for tensor in reversed(spoilt)]))
