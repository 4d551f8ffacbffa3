"""What a compiled step gains: ops, which torch.compile keeps in its graphs and calls as they are.

An op holds only a key. One whose `Probe` has gone finds nothing behind that, and does nothing.
"""

from __future__ import annotations

import functools
import itertools
import weakref
from typing import Any

import torch

from probe._scan.torch_values import stored
from probe._torch import private

_targets: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
_keys = map(str, itertools.count())
_library = torch.library.Library("probe", "DEF")


def new_key(target: Any) -> str:
    _targets[key := next(_keys)] = target
    return key


def _call(method: str, key: str, *given: Any) -> None:
    if (target := _targets.get(key)) is not None:
        getattr(target, method)(*given)


def _define(method: str, arguments: str) -> Any:
    _library.define(f"{method}(str key, {arguments}) -> ()")
    call = torch.compiler.disable(lambda *given: _call(method, *given))
    _library.impl(method, call, "CompositeExplicitAutograd")
    _library.impl(method, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"probe::{method}", lambda *given: None, lib=_library)
    private.keep_in_order(op := getattr(torch.ops.probe, method).default)
    return op


_OPS = {
    "forward": _define("forward", "Tensor x, str name, bool is_training, bool has_gradient"),
    "backward": _define("backward", "Tensor x, str name"),
}
end = _define("end", "str paths, Tensor?[] gradients, Tensor loss, Tensor scale, int flags")


def _send(method: str, key: str, x: torch.Tensor, *given: Any) -> None:
    """Only a tensor that is being traced, or is of some other special kind, needs the op."""
    if type(x) is torch.Tensor:
        return _call(method, key, torch.func.debug_unwrap(x), *given)
    return _OPS[method](key, stored(x), *given)


@torch.compiler.allow_in_graph
def tap(key: str, name: str, x: torch.Tensor, is_training: bool, is_compiled: bool) -> torch.Tensor:
    """Gives `x` itself, unless that is a leaf: a hook on one would outlive the pass."""
    has_gradient = torch.is_grad_enabled() and x.requires_grad
    if torch.is_grad_enabled() or (is_training and private.is_in_custom_forward()):
        _send("forward", key, x, name, is_training, has_gradient)
    if not has_gradient:
        return x
    if is_compiled and private.is_of_graph_input(x):  # whose node is outside the graph
        x = x.clone()
    x = x if x.grad_fn else x.view_as(x)
    # An in-place op on a view takes the view's node out of the graph, and leaves its base's.
    base, heard = x._base, [False]
    is_whole = base is not None and base.grad_fn and base.numel() == x.numel()
    for way in [x, base] if is_whole else [x]:
        hook = functools.partial(_on_gradient, key, name, way.output_nr, way is not x, heard)
        way.grad_fn.register_prehook(hook)
    return x


@torch.compiler.disable
def _on_gradient(key: str, name: str, index: int, is_base: bool, heard: Any, found: Any) -> None:
    if found[index] is not None and not (is_base and heard[0]):
        _send("backward", key, found[index], name)
    heard[0] = not is_base
