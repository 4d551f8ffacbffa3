"""What an optimizer holds, and what its update does to the weights."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from probe._core.roles import Role
from probe._recording import description
from probe._torch.models import Models, trained_by
from probe._torch.tensors import is_float
from probe._torch.writer import Tensors


def settings_of(optimizer: Any) -> dict[str, Any]:
    group = optimizer.param_groups[0]
    found = {"learning_rate": group.get("lr")}
    if len(group.get("betas") or ()) > 1:
        found |= {"beta_2": group["betas"][1], "epsilon": group.get("eps")}
    numbers = {key: float(x) for key, x in found.items() if isinstance(x, float | torch.Tensor)}
    return {"kind": type(optimizer).__name__, **numbers}


def start(recorder: Any, run: int, optimizer: Any, owners: Models) -> None:
    """It may have come from a checkpoint. A run is named after its model, if it has just one."""
    with recorder.warn.on_failure("read the optimizer's settings"):
        labels = [info.about["label"] for info in recorder.sites.runs]
        if "" in owners:
            name = type(owners[""]).__name__
            recorder.describe(run, label=f"{name}#{run + 1}" if name in labels else name)
        states = [state for state in optimizer.state.values() if isinstance(state, dict)]
        steps = max((int(state.get("step", 0)) for state in states), default=0)
        matrices = [p.to_local() if hasattr(p, "to_local") else p for p in trained_by(optimizer)]
        settings = settings_of(optimizer) | description.weight_size(matrices)
        recorder.pipeline.start(run, steps, settings)


def slots_of(optimizer: Any, trained: Tensors) -> Tensors:
    states = ((path, optimizer.state.get(parameter, {})) for path, parameter in trained.items())
    slots = ((f"{path}.{key}", key, x) for path, state in states for key, x in state.items())
    return {path: x for path, key, x in slots if key != "step" and is_float(x)}


def keep_weights(
    instrument: Any,
    run: int,
    updated: Tensors,
    left_behind: Callable[[], tuple[Tensors, Tensors]],
) -> Callable[[], None] | None:
    """Gives what to call after the update. `left_behind` gives the other weights, and the slots."""
    if not (updated and instrument.is_recording()):
        return None
    instrument.start(run, optimizer := instrument.optimizer_of(run), updated.values())
    read = functools.partial(instrument.writer.counted, run)
    kept = torch._foreach_mul([read(weight) for weight in updated.values()], 1)

    def after_update() -> None:
        others, slots = left_behind()
        weights = {path: read(weight) for path, weight in {**updated, **others}.items()}
        torch._foreach_sub_(kept, [weights[path] for path in updated])  # a record has no sign
        named = {Role.UPDATE.named(path): x for path, x in zip(updated, kept, strict=True)}
        named |= {Role.WEIGHT.named(path): weight for path, weight in weights.items()}
        named |= {Role.OPTIMIZER.named(path): read(slot) for path, slot in slots.items()}
        follows_end = instrument.follows_optimizers or instrument.steps.is_recorded
        instrument.writer.write(run, instrument.taps_of(optimizer).passes.queue, named, follows_end)
        instrument.has_recorded_weights, instrument.steps.is_recorded = True, False

    return after_update
