"""GPT-2's training step in JAX: float16 layers, float32 weights, a loss scale and Adam."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bench.gpu.sizes import Size

Array = jax.Array
Weights = dict[str, Array]
Tap = Callable[[Array, str], Array]

LOSS_SCALE = 1024.0
MOMENTUM, _VARIANCE_DECAY, _RATE, _EPSILON = 0.875, 0.95, 1e-4, 1e-8


class State(NamedTuple):
    weights: Weights
    momentum: Weights
    variance: Weights


def weight_shapes(size: Size) -> dict[str, tuple[int, ...]]:
    width = size.width
    shapes: dict[str, tuple[int, ...]] = {"tokens": (size.vocabulary, width)}
    shapes["positions"] = (size.length, width)
    dense = {"qkv": (1, 3), "out": (1, 1), "up": (1, 4), "down": (4, 1)}
    for block in range(size.blocks):
        for name, (inputs, outputs) in dense.items():
            shapes[f"{block}/{name}/kernel"] = (inputs * width, outputs * width)
            shapes[f"{block}/{name}/bias"] = (outputs * width,)
    for name in ["last", *(f"{block}/norm{i}" for block in range(size.blocks) for i in (1, 2))]:
        shapes[f"{name}/gain"] = shapes[f"{name}/bias"] = (width,)
    return shapes


def initial_state(size: Size) -> State:
    rng, weights = np.random.default_rng(0), {}
    for name, shape in weight_shapes(size).items():
        noise = 0.02 * rng.standard_normal(shape, np.float32)
        weights[name] = noise + name.endswith("gain")
    momentum, variance = (jax.tree.map(np.zeros_like, weights) for _ in range(2))
    return jax.device_put(State(weights, momentum, variance))


def random_tokens(size: Size) -> Array:
    shape = (size.batch, size.length + 1)
    return jnp.asarray(np.random.default_rng(1).integers(size.vocabulary, size=shape), jnp.int32)


def untapped(x: Array, name: str) -> Array:
    return x


def loss_of(size: Size, tap: Tap, tokens: Array, weights: Weights) -> Array:
    half = {name: weight.astype(jnp.float16) for name, weight in weights.items()}

    def dense(name: str, x: Array) -> Array:
        return x @ half[f"{name}/kernel"] + half[f"{name}/bias"]

    def norm(name: str, x: Array) -> Array:
        standard = jax.nn.standardize(x.astype(jnp.float32))
        return (standard * weights[f"{name}/gain"] + weights[f"{name}/bias"]).astype(jnp.float16)

    x = half["tokens"][tokens[:, :-1]] + half["positions"]
    for block in range(size.blocks):
        qkv = dense(f"{block}/qkv", norm(f"{block}/norm1", x))
        attended = _attention(*jnp.split(qkv.reshape(*x.shape[:2], 3 * size.heads, -1), 3, axis=2))
        x += dense(f"{block}/out", tap(attended.reshape(x.shape), f"{block}/attention"))
        hidden = jax.nn.gelu(dense(f"{block}/up", norm(f"{block}/norm2", x)))
        x = tap(x + dense(f"{block}/down", tap(hidden, f"{block}/hidden")), f"{block}/output")
    logits = (norm("last", x) @ half["tokens"].T).astype(jnp.float32)
    right = jnp.take_along_axis(logits, tokens[:, 1:, None], axis=-1)[..., 0]
    return jnp.mean(jax.nn.logsumexp(logits, axis=-1) - right)


def _attention(query: Array, key: Array, value: Array) -> Array:
    scores = jnp.einsum("bqhd,bkhd->bhqk", query * query.shape[-1] ** -0.5, key)
    is_earlier = jnp.tri(scores.shape[-1], dtype=bool)
    shares = jax.nn.softmax(jnp.where(is_earlier, scores.astype(jnp.float32), -jnp.inf))
    return jnp.einsum("bhqk,bkhd->bqhd", shares.astype(jnp.float16), value)


def make_step(
    size: Size, tap: Tap = untapped, record: Callable[..., None] | None = None
) -> Callable[[State, Array], State]:
    """`tap` and `record` are a Probe's."""

    def step(state: State, tokens: Array) -> State:
        scale = jnp.float32(LOSS_SCALE)
        loss, backward = jax.vjp(functools.partial(loss_of, size, tap, tokens), state.weights)
        (gradients,) = backward(scale)
        if record:
            record(gradients, loss=loss, loss_scale=scale)
        updated = State({}, {}, {})
        for name, scaled in gradients.items():
            gradient = scaled / scale
            momentum = MOMENTUM * state.momentum[name] + (1 - MOMENTUM) * gradient
            variance = _VARIANCE_DECAY * state.variance[name] + (1 - _VARIANCE_DECAY) * gradient**2
            change = _RATE * momentum / (jnp.sqrt(variance) + _EPSILON)
            updated.weights[name] = state.weights[name] - change
            updated.momentum[name], updated.variance[name] = momentum, variance
        return updated

    return jax.jit(step, donate_argnums=0)
