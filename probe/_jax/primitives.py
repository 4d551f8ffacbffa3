"""What a JAX step gains: a primitive that writes to a ring, and one that waits for a gradient."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from probe._findings.errors import NumericsError
from probe._jax import private
from probe._recording.recorder import Recorder


class InOrder(private.core.Effect):
    """JAX keeps a primitive that has it, keeps it in order, and never recomputes it."""


IN_ORDER = InOrder()
private.allow_anywhere(InOrder, is_ordered=True)


@dataclasses.dataclass(frozen=True)
class Write:
    """Its operands are a tensor for each name, then the loss and its scale if it ends a step."""

    recorder: Recorder = dataclasses.field(repr=False)
    run: int
    names: tuple[Hashable, ...] = dataclasses.field(repr=False)
    gradients: int = 0
    """How many of the names, from the first, are of gradients."""
    end_flags: int | None = None
    """None unless it ends a step."""
    follows_end: bool = False
    is_training: bool = True
    """A tap's is False until it is differentiated. A program with no other kind records nothing."""
    may_raise: bool = False
    """Whether a launch of its program must first ask if training is to stop."""


write_p = Primitive("probe_write")
write_p.multiple_results = True
write_p.def_effectful_abstract_eval(lambda *avals, write: ([], {IN_ORDER}))


@write_p.def_impl
def _run_eagerly(*tensors: Any, write: Write) -> list[Any]:
    if write.is_training and write.recorder.open_pipeline:
        with jax.transfer_guard("allow"):  # the loss and its scale may be plain numbers
            private.dispatch.apply_primitive(write_p, *tensors, write=write)
    return []


def _write_primals(primals: Sequence[Any], tangents: Any, *, write: Write) -> tuple[Any, Any]:
    return write_p.bind(*primals, write=dataclasses.replace(write, is_training=True)), []


def _write_batch(axis: Any, tensors: Any, dims: Any, *, write: Write) -> tuple[Any, Any]:
    if write.recorder.keeps_order:  # the last axis stays the one that the function sees
        pairs = zip(tensors, dims, strict=True)
        tensors = [jax.numpy.moveaxis(x, dim, 0) if dim else x for x, dim in pairs]
    return write_p.bind(*tensors, write=write), []


ad.primitive_jvps[write_p] = _write_primals
batching.fancy_primitive_batchers[write_p] = _write_batch

# It gives its operand, and its transpose writes. A custom_vjp would forbid forward derivatives.
catch_gradient_p = Primitive("probe_catch_gradient")
catch_gradient_p.def_impl(lambda x, write: x)
catch_gradient_p.def_abstract_eval(lambda x, write: x)
mlir.register_lowering(catch_gradient_p, lambda ctx, x, write: [x])
batching.defvectorized(catch_gradient_p)


def _write_gradient(gradient: Any, x: Any, *, write: Write) -> list[Any]:
    if not isinstance(gradient, ad.Zero):
        emit(write, [gradient])
    return [gradient]


ad.deflinear2(catch_gradient_p, _write_gradient)


def emit(write: Write, operands: Sequence[jax.Array]) -> None:
    guard = write.recorder.warn.on_failure("record a step", but=NumericsError)
    with guard, jax.named_scope("numerics_probe"):
        private.RECORDING.require()
        write_p.bind(*operands, write=write)
