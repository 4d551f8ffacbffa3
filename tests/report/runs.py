"""Runs with the shape of real ones, written without TensorFlow."""

import numpy as np

from tests.synthetic import half, noise, record_of, write_run

BLOCKS = 3
BROKEN_AT, SKIPPED_AT = 120, 5


def drawn(magnitude, steps, seed, spoilt=(), value=np.inf):
    """Noise of this size at every step, but for `value` at the steps `spoilt`."""
    records = [record_of(half(noise(256, magnitude, seed + n))) for n in range(7)]
    choice = np.arange(steps) % len(records)
    choice[list(spoilt)] = len(records)
    return np.array([*records, record_of([value, 1.0])]), choice


def write_transformer(logdir, steps=60):
    """Healthy. It has one routine skip, and key biases whose gradient is only rounding noise."""
    layers = [f"block_{n}/{part}" for n in range(BLOCKS) for part in ("query", "key", "out")]
    layers = ["embed", *layers, "head"]
    tensors = {f"act/{layer}": drawn(1, steps, n) for n, layer in enumerate(layers)}
    for n, layer in enumerate(sorted(layers)):  # as they were built, not as they run
        spoilt = [SKIPPED_AT] * (layer == "head")
        tensors[f"grad/net/{layer}/kernel"] = drawn(2.0 ** (n - 6), steps, n, spoilt)
        bias = 1e-6 if layer.endswith("key") else 2.0 ** (5 - n / 4)
        tensors[f"grad/net/{layer}/bias"] = drawn(bias, steps, n)
    scale = np.where(np.arange(steps) > SKIPPED_AT, 2.0**12, 2.0**13)
    loss = np.float32(2 / (1 + np.arange(steps) / 7))
    return write_run(logdir, tensors, steps=steps, loss=loss, scale=scale, skips=True)


def write_broken(logdir, steps=200, broken_at=BROKEN_AT, **options):
    """A routine skip in `head`; then, from `broken_at`, NaN from the layer `hidden` on."""
    after = range(broken_at, steps)
    tensors = {
        "act/first": drawn(1, steps, 0),
        "act/hidden": drawn(2, steps, 1, after, np.nan),
        "act/head": drawn(3, steps, 2, after, np.nan),
        "grad/first/kernel": drawn(4, steps, 3, after, np.nan),
        "grad/hidden/kernel": drawn(5, steps, 4, after, np.nan),
        "grad/head/kernel": drawn(6, steps, 5, [SKIPPED_AT, *after]),
    }
    loss = np.where(np.arange(steps) < broken_at, np.float32(1 + noise(steps, 0.1)), np.nan)
    return write_run(logdir, tensors, steps=steps, loss=loss, scale=1024, skips=True, **options)


def write_forward_overflow(logdir, spoilt, *, routine=(), has_loss=True, is_harmless=False):
    """`act/head` holds an inf at the steps `spoilt`. The loss scale halves at each skip."""
    steps, harmed = 100, [] if is_harmless else list(spoilt)
    skipped = [*routine, *harmed]
    tensors = {
        "grad/first/kernel": drawn(4, steps, 0, skipped, np.nan),
        "grad/head/kernel": drawn(4, steps, 1, skipped, np.nan),
        "act/first": drawn(1, steps, 2),
        "act/head": drawn(3, steps, 3, spoilt),
    }
    scale = 1024 / 2.0 ** np.searchsorted(skipped, np.arange(steps))
    loss = np.where(np.isin(np.arange(steps), harmed), np.inf, 1) if has_loss else None
    return write_run(logdir, tensors, steps=steps, loss=loss, scale=scale, skips=True)


def write_with_weights(logdir, steps=6):
    """At step i the gradients have an unscaled norm of 5(i + 1), and the update is (i + 1)%."""
    tensors = {
        "grad/m/a/kernel": lambda step: [8 * 3.0 * (step + 1)],
        "grad/m/b/kernel": lambda step: [8 * 4.0 * (step + 1)],
        "weight/m/a/kernel": lambda step: [60.0, 80.0],
        "update/m/a/kernel": lambda step: [step + 1.0],
        "optimizer/adam/m_a_kernel_velocity": lambda step: [1e-12],
    }
    return write_run(logdir, tensors, steps=steps, scale=8, compute="float32")
