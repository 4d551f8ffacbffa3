"""Finding models, and the paths of what is in them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from probe._core.weak import live_instances
from probe._torch import private

Models = Mapping[str, Any]
"""By what each one's paths begin with."""
_WRAPPERS = nn.parallel.DistributedDataParallel, nn.DataParallel, private.frames.OptimizedModule
_WRAPPED = "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"


def parts_of(models: Models) -> list[tuple[str, Any]]:
    """Every module, with what its paths begin with. A wrapper adds nothing to those."""
    found, waiting = [], list(models.items())[::-1]
    while waiting:
        prefix, module = waiting.pop()
        found.append((prefix, module))
        for name, child in list(module._modules.items())[::-1]:
            if child is not None:
                is_wrapped = name in _WRAPPED or (
                    name == "module" and isinstance(module, _WRAPPERS)
                )
                waiting.append((prefix if is_wrapped else f"{prefix}{name}.", child))
    return found


def parameters_of(models: Models) -> dict[int, tuple[str, Tensor]]:
    """By id, each with its path. A tied weight has the first of its paths."""
    found = {}
    for prefix, module in parts_of(models):
        if hasattr(type(module), "trainable_variables"):  # Keras's
            pairs = [(variable.path, variable.value) for variable in module.variables]
        else:
            pairs = [(prefix + name, value) for name, value in module._parameters.items()]
        for path, parameter in pairs:
            if parameter is not None and id(parameter) not in found:
                found[id(parameter)] = path, parameter
    return found


def by_path(models: Models, parameters: Iterable[Tensor]) -> dict[str, Tensor]:
    """One that no model holds goes by its place in the list."""
    known = parameters_of(models)
    return {known[id(p)][0] if id(p) in known else str(at): p for at, p in enumerate(parameters)}


def statistics_of(models: Models) -> dict[str, Tensor]:
    """Other buffers are constants, such as a mask with its infs."""
    buffers = ((at, *b) for at, part in parts_of(models) for b in part.named_buffers(recurse=False))
    return {at + name: buffer for at, name, buffer in buffers if name.startswith("running_")}


def trained_by(optimizer: Any) -> list[Tensor]:
    return [p for group in getattr(optimizer, "param_groups", ()) for p in group["params"]]


def owners_of(parameters: Iterable[Tensor]) -> Models:
    """The outermost modules that hold them. If there are several, their classes begin the paths."""
    modules = [m for m in live_instances(nn.Module) if "_modules" in vars(m)]
    modules = [m for m in modules if not isinstance(m, _WRAPPERS)]
    inner = {id(part) for module in modules for _, part in parts_of({"": module})[1:]}
    held = [(parameters_of({"": m}).keys(), m) for m in modules if id(m) not in inner]
    left, owners = set(map(id, parameters)), dict[str, Any]()
    for ids, module in sorted(held, key=lambda each: -len(left & each[0])):
        if left & ids:
            left, name = left - ids, type(module).__name__
            owners[f"{name}#{len(owners) + 1}." if f"{name}." in owners else f"{name}."] = module
    return owners if len(owners) != 1 else {"": owners.popitem()[1]}
