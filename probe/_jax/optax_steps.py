"""Recording at an optax optimizer."""

from __future__ import annotations

from typing import Any

import jax
import optax

from probe._core.roles import Role
from probe._jax import trees
from probe._jax.instrument import JaxInstrument, check_loss
from probe._recording.names import named


def wrapped(instrument: JaxInstrument, optimizer: Any, owner: object) -> Any:
    """Its state is the `optimizer`'s own, so checkpoints fit both. It keeps `owner` alive."""

    def update(
        gradients: Any,
        state: Any,
        params: Any = None,
        *,
        loss: Any = None,
        loss_scale: Any = None,
        **extras: Any,
    ) -> tuple[Any, Any]:
        _ = owner
        loss, scale = check_loss(extras.get("value") if loss is None else loss, loss_scale)
        if not isinstance(optimizer, optax.GradientTransformationExtraArgs | optax.MultiSteps):
            extras = {}  # as optax.with_extra_args_support has it
        updates, state = optimizer.update(gradients, state, params, **extras)
        tensors = None
        with instrument.warn.on_failure("read an optimizer's step"):
            left = _left_behind(params, updates, state) if instrument.options.weights else {}
            found = named(Role.GRADIENT, trees.gradients_in(gradients))
            tensors = {name: x for name, x in found.items() if trees.is_float_array(x)}
            for name in found.keys() - tensors.keys():
                instrument.warn("dtype", f"{name} is {found[name].dtype}, so it is not recorded")
        if tensors is not None:
            instrument.end_step(
                instrument.recorder.tap_run, tensors, left, loss, scale, _skips(state)
            )
        return updates, state

    return optax.GradientTransformationExtraArgs(optimizer.init, update)


def _left_behind(params: Any, updates: Any, state: Any) -> dict[str, Any]:
    """An update is the change that it makes, since a narrow weight may round it away."""
    before, changes, slots = (
        {path: x for path, x in trees.leaves(tree) if trees.is_float_array(x)}
        for tree in (params, updates, state)
    )
    after = {path: (x + changes.get(path, 0)).astype(x.dtype) for path, x in before.items()}
    changes |= {at: trees.change(before[at], after[at]) for at in changes.keys() & before.keys()}
    roles = {Role.UPDATE: changes, Role.WEIGHT: after, Role.OPTIMIZER: slots}
    return {role.named(path): x for role, tensors in roles.items() for path, x in tensors.items()}


def _skips(state: Any) -> bool:
    def is_guard(node: Any) -> bool:
        return isinstance(node, optax.ApplyIfFiniteState)

    return any(map(is_guard, jax.tree.leaves(state, is_leaf=is_guard)))
