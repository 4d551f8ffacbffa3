"""How far Keras's float8 layers are from clipping, which their own state shows at each step.

Each of a layer's three tensors has a scale and a history of its largest value. Both pass through
the optimizer, whose "gradient" for the history is the new history, with this step's value first.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from probe._core.formats import TARGETS
from probe._core.roles import Role
from probe._recording.names import VariableNames, is_state

_FORMATS = {"inputs": "float8_e4m3fn", "kernel": "float8_e4m3fn", "outputs_grad": "float8_e5m2"}


def fullness(
    names: VariableNames, variables: Sequence[Any], gradients: Any, values: Any = None
) -> dict[str, Any]:
    """For each such tensor, its largest value over the largest that the scale in use can hold.

    `values` are the variables' before the update, where the variables do not hold those.
    """
    state = [at for at, variable in enumerate(variables) if is_state(variable)]
    if not state or not isinstance(gradients, Sequence):
        return {}
    found = {}
    paths = names.of([variables[at] for at in state])
    # A layer makes each scale just before its history.
    for scale, history, path in zip(state, state[1:], paths, strict=False):
        tensor = variables[scale].name.removesuffix("_scale")
        is_pair = variables[history].name == f"{tensor}_amax_history"
        if is_pair and tensor in _FORMATS and gradients[history] is not None:
            in_use = variables[scale].value if values is None else values[scale]
            largest = in_use * TARGETS[_FORMATS[tensor]].max
            name = Role.FULLNESS.named(f"{path.rpartition('/')[0]}/{tensor}")
            found[name] = gradients[history][0] / largest
    return found
