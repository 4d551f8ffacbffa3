"""A Flax transformer in float16 under jit: make a Probe, tap what you like, and call record.

It learns to count in steps of one, two or three. Afterwards: probe report runs/flax_transformer
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import probe

WORDS, LENGTH, WIDTH, HEADS, LOSS_SCALE = 32, 12, 32, 4, 1024.0
watcher = probe.Probe(logdir="runs/flax_transformer")


class Block(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        half = {"dtype": jnp.float16, "rngs": rngs}
        self.norm1, self.norm2 = nnx.LayerNorm(WIDTH, **half), nnx.LayerNorm(WIDTH, **half)
        self.qkv = nnx.LinearGeneral(WIDTH, (3, HEADS, WIDTH // HEADS), use_bias=False, **half)
        self.out = nnx.LinearGeneral((HEADS, WIDTH // HEADS), WIDTH, axis=(-2, -1), **half)
        self.up = nnx.Linear(WIDTH, 4 * WIDTH, **half)
        self.down = nnx.Linear(4 * WIDTH, WIDTH, **half)

    def __call__(self, x: jax.Array) -> jax.Array:
        qkv = jnp.unstack(self.qkv(self.norm1(x)).astype(jnp.float32), axis=2)
        x += self.out(jax.nn.dot_product_attention(*qkv, is_causal=True))
        return x + self.down(nnx.gelu(self.up(self.norm2(x))))


class Transformer(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.words = nnx.Embed(WORDS, WIDTH, dtype=jnp.float16, rngs=rngs)
        self.places = nnx.Embed(LENGTH, WIDTH, dtype=jnp.float16, rngs=rngs)
        self.block0, self.block1 = Block(rngs), Block(rngs)
        self.head = nnx.Linear(WIDTH, WORDS, rngs=rngs)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = self.words(tokens) + self.places(jnp.arange(LENGTH))
        x = watcher.tap(self.block0(x), "block0")  # optional
        x = watcher.tap(self.block1(x), "block1")
        return self.head(x)


model = Transformer(nnx.Rngs(0))
optimizer = nnx.Optimizer(model, optax.adamw(3e-3), wrt=nnx.Param)


@nnx.jit
def step(model: Transformer, optimizer: nnx.Optimizer, tokens: jax.Array) -> None:
    def scaled_loss(model: Transformer) -> tuple[jax.Array, jax.Array]:
        logits = model(tokens[:, :-1])
        loss = optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()
        return loss * LOSS_SCALE, loss

    grads, loss = nnx.grad(scaled_loss, has_aux=True)(model)
    watcher.record(grads, loss=loss, loss_scale=LOSS_SCALE)
    optimizer.update(model, jax.tree.map(lambda grad: grad / LOSS_SCALE, grads))


rng = np.random.default_rng(0)
for _ in range(50):
    starts, strides = rng.integers(WORDS, size=(16, 1)), rng.integers(1, 4, size=(16, 1))
    step(model, optimizer, (starts + strides * np.arange(LENGTH + 1)) % WORDS)
watcher.close()
print(watcher.history(), watcher.history().findings(), sep="\n\n")
