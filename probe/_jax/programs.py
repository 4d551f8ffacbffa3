"""Lowering a program that writes.

An effect would pass a token in and out of every launch, in Python, at hundreds of microseconds a
step. So the token is made inside the program, and to JAX's dispatch it is one with no effect.
"""

from __future__ import annotations

import contextvars
from typing import Any

import jax
import numpy as np
from jax.extend.core import Var
from jax.interpreters import mlir

from probe._core.patching import Patches
from probe._core.warn import WarnOnce
from probe._jax import calls, private, rings
from probe._jax.primitives import IN_ORDER, Write, write_p
from probe._jax.survey import Survey
from probe._recording.instrument import Method
from probe._recording.recorder import Recorder


class _LaunchedFromPython(private.core.Effect):
    pass


class _Program:
    def __init__(self) -> None:
        self.survey: Survey | None = None
        self.training: set[Recorder] = set()
        self.calls: dict[Recorder, list[rings.Call]] = {}
        self.may_stop: set[Recorder] = set()
        self.takers_of_turns: set[Any] = set()


_program = contextvars.ContextVar[_Program]("program")
_patches = Patches()


def _lower(lower: Method, jaxpr: Any, /, *args: Any, **kwargs: Any) -> Any:
    if IN_ORDER not in jaxpr.effects:
        return lower(jaxpr, *args, **kwargs)
    before = _program.set(program := _Program())
    try:
        lowered = lower(jaxpr, *args, **kwargs)
    finally:
        _program.reset(before)
    for recorder, own in program.calls.items():
        with recorder.warn.on_failure("start recording"):
            rings.place(own, private.devices_of(lowered))
            for run in {call.write.run for call in own if call.write.run >= 0}:
                if program.survey and not recorder.sites.runs[run].about.get("compute_dtype"):
                    recorder.describe(run, compute_dtype=program.survey.compute_dtype)
    return lowered


def _lower_pruned(lower: Method, closed: Any, /, *args: Any, **kwargs: Any) -> Any:
    if IN_ORDER not in closed.effects:
        return lower(closed, *args, **kwargs)
    program, jaxpr = _program.get(), closed.jaxpr
    if not kwargs["lowering_parameters"].for_export:  # which must run without probe
        with _warn.on_failure("read a compiled step"):
            program.survey = survey = Survey(jaxpr)
            program.training = {write.recorder for write in survey.varying if write.is_training}
            program.may_stop = {
                w.recorder for w in survey.varying if w.may_raise
            } & program.training
    effects = set(jaxpr.effects) - {IN_ORDER}
    if program.may_stop and private.STOPPING.works():
        _patches.add(*private.LAUNCH, _launch)
        effects.add(_LaunchedFromPython())
    return lower(closed.replace(jaxpr=jaxpr.replace(effects=effects)), *args, **kwargs)


def _launch(launch: Method, executable: Any, /, *args: Any) -> Any:
    for kept in executable.keepalive or ():
        for recorder in kept.may_stop if isinstance(kept, _Program) else ():
            if pipeline := recorder.open_pipeline:
                pipeline.before_launch()
    return launch(executable, *args)


def _lower_body(
    lower: Method, module: Any, jaxpr: Any, scope: Any, tokens: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """Makes the token of a program, or that of a `shard_map`'s body from its turn."""
    program = _program.get(None)
    if not program or IN_ORDER in tokens.effects():
        return lower(module, jaxpr, scope, tokens, *args, **kwargs)
    if program.may_stop and program not in module.keepalives:
        module.add_keepalive(program)
    if any(IN_ORDER in eqn.effects for eqn in jaxpr.eqns):
        token = private.mlir.create_token()
        if jaxpr in program.takers_of_turns:
            token = calls.pass_turn(module, args[1])
        tokens = _with(tokens, token)
    results, tokens = lower(module, jaxpr, scope, tokens, *args, **kwargs)
    if jaxpr in program.takers_of_turns:
        results = calls.pass_turn(module, tokens.get(IN_ORDER)), *results[1:]
    return results, _with(tokens, None)


def _lower_write(ctx: Any, *operands: Any, write: Write) -> list[Any]:
    program, token = _program.get(None), ctx.tokens_in.get(IN_ORDER)
    if program and program.survey and write.recorder in program.training:
        with write.recorder.warn.on_failure("record a step"):
            count = len(write.names)
            call = rings.new_call(write, [aval.dtype.name for aval in ctx.avals_in[:count]])
            varying = program.survey.varying[write][:count]
            token = calls.call(
                ctx.module_context,
                call.number,
                [token, *operands],
                varying,
                token.type,
                write.recorder.keeps_order,
            )
            program.calls.setdefault(write.recorder, []).append(call)
    ctx.tokens_out = _with(ctx.tokens_in, token)
    return []


def _lower_shard_map(ctx: Any, *nodes: Any, jaxpr: Any, **params: Any) -> Any:
    """Where XLA would abort if a token entered it, a scalar goes instead."""
    if IN_ORDER not in jaxpr.effects or private.takes_tokens(params):
        return private.lower_shard_map(ctx, *nodes, jaxpr=jaxpr, **params)
    turn, effects = Var(jax.core.ShapedArray((), np.float32)), set(jaxpr.effects) - {IN_ORDER}
    body = jaxpr.replace(
        invars=[turn, *jaxpr.invars], outvars=[turn, *jaxpr.outvars], effects=effects
    )
    _program.get().takers_of_turns.add(body)
    params |= {side: (jax.P(), *params[side]) for side in ("in_specs", "out_specs")}
    inner = ctx.replace(avals_in=[turn.aval, *ctx.avals_in], avals_out=[turn.aval, *ctx.avals_out])
    inner.tokens_in = _with(ctx.tokens_in, None)
    first = calls.pass_turn(ctx.module_context, ctx.tokens_in.get(IN_ORDER))
    last, *results = private.lower_shard_map(inner, first, *nodes, jaxpr=body, **params)
    ctx.tokens_out = _with(inner.tokens_out, calls.pass_turn(ctx.module_context, last))
    return results


def _with(tokens: Any, ours: Any) -> Any:
    every = dict(tokens.items()) | {IN_ORDER: ours}
    return private.mlir.TokenSet({e: token for e, token in every.items() if token is not None})


_warn = WarnOnce()
private.allow_anywhere(_LaunchedFromPython, is_ordered=False)
mlir.register_lowering(write_p, _lower_write)
if private.RECORDING.works():  # for good: a function may be lowered long after its Probe has closed
    _patches.add(*private.LOWER, _lower)
    _patches.add(*private.LOWER_PRUNED, _lower_pruned)
    _patches.add(*private.LOWER_BODY, _lower_body)
    mlir.register_lowering(private.shard_map.shard_map_p, _lower_shard_map)
