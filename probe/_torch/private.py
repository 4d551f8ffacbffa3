"""All that probe uses of PyTorch beyond its public interface."""

from __future__ import annotations

from typing import Any

import torch

from probe._core.private import Feature, imported

RECORDING = Feature(
    "record PyTorch",
    {
        "torch": "_foreach_mul _foreach_norm _foreach_sub_",
        "torch._C": "_current_graph_task_id _is_fwd_grad_enabled",
        "torch.Tensor": "_base",
        "torch.amp.GradScaler()": "_enabled _init_scale _scale",
        "torch.autocast()": "_enabled",
        "torch.compiler": "_is_exporting_flag",
        "torch.nn.Module()": "_modules _parameters",
    },
)
COMPILING = Feature(
    "record inside torch.compile",
    {
        "torch._dynamo.config": "accumulated_recompile_limit recompile_limit",
        "torch._dynamo.eval_frame": "OptimizedModule skip_code",
        "torch._higher_order_ops.effects": "_EffectType _register_effectful_op",
    },
)
CLIPPING = Feature(
    "see PyTorch's gradients before they are clipped",
    {"torch.nn.utils.clip_grad": "_group_tensors_by_device_and_dtype"},
)
GRAPHS = Feature(
    "tell which dtype a PyTorch model computes in, outside autocast",
    {"torch.autograd.graph.Node": "_input_metadata"},
)

config = imported("torch._dynamo.config")
effects = imported("torch._higher_order_ops.effects")
frames = imported("torch._dynamo.eval_frame")


def only_inlined(function: Any) -> Any:
    """torch.compile follows calls into it, but never compiles it as a program of its own."""
    if not COMPILING.missing():
        frames.skip_code(function.__code__)
    return function


@COMPILING.otherwise(None)
def keep_in_order(op: Any) -> None:
    """A compiler then keeps each call of it, in its place, and never recomputes one."""
    effects._register_effectful_op(op, effects._EffectType.ORDERED)


@COMPILING.otherwise(None)
def allow_a_program_for_each_block() -> None:
    """Blocks that are compiled one by one share a program, until their taps' names differ."""
    config.recompile_limit = max(config.recompile_limit, config.accumulated_recompile_limit)


def scale_of(scaler: Any) -> Any:
    """None if it is turned off. Its methods would wait for the device, or break a graph."""
    if not scaler._enabled:
        return None
    return scaler._init_scale if scaler._scale is None else scaler._scale


def is_of_graph_input(x: torch.Tensor) -> bool:
    """A compiler's stand-in for an input has no node, or one that is never to be run."""
    node = (x if x._base is None else x._base).grad_fn
    return node is None or node.name().endswith("Error")


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def is_in_custom_forward() -> bool:
    """As under a reentrant checkpoint. Unlike no_grad, that turns forward derivatives off too."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


@GRAPHS.otherwise(set())
def dtypes_behind(loss: torch.Tensor) -> set[torch.dtype]:
    """Of all the differentiable results that it was computed from."""
    seen, waiting = set[Any]([None]), [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return {result.dtype for node in seen if node for result in node._input_metadata}
