"""JAX's own CUDA plugin: what watching gives the driver to do, and what it counts."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import probe
from tests import reference
from tests.stand_in_gpu.controls import Traffic

STEPS = 6


def make_step(watcher, *, record=False, tap=False):
    tx = optax.sgd(0.5)
    tx = watcher.wrap(tx) if record else tx

    def step(params):
        def loss(params):
            h = params[0] * params[1]
            return jnp.sum((watcher.tap(h, "h") if tap else h) * params[2])

        value, grads = jax.value_and_grad(loss)(params)
        updates, _ = tx.update(grads, tx.init(params), params, **{"loss": value} if record else {})
        return optax.apply_updates(params, updates), value, grads

    return jax.jit(step)


def last_step(gpu, weights=False, **options):
    params = jax.device_put([np.full(256, x, np.float32) for x in (0.25, 0.5, 0.125)])
    with probe.Probe(weights=weights) as watcher:
        step = make_step(watcher, **options).lower(params).compile()
        allocations = gpu.calls("cuMemAlloc_v2")
        for _ in range(STEPS):
            gpu.take()
            params, *_ = jax.block_until_ready(step(params))
            events = gpu.take()
        assert gpu.calls("cuMemAlloc_v2") == allocations
    assert len(watcher.history().steps) == (STEPS if options else 0)
    return events


@pytest.mark.parametrize(
    ("options", "scans"), [({}, 1), ({"weights": True}, 1), ({"tap": True}, 3)], ids=str
)
def test_a_step_gains_its_scans_and_nothing_else(gpu, options, scans):
    events = last_step(gpu, record=True, **options)
    added = Traffic.of(events).beyond(Traffic.of(last_step(gpu)))
    assert sum(event.detail.startswith("probe_") for event in events) == scans
    assert added == Traffic(launches=scans)


@pytest.mark.parametrize("every", [1, 2])
def test_a_cuda_graph_counts_exactly_as_its_buffers_move(gpu, every):
    rng = np.random.default_rng(0)
    steps = [
        [reference.sample(rng, "random-bits", 9000, dtype) for dtype in reference.SOURCES[:3]]
        for _ in range(4)
    ]
    with probe.Probe(every=every) as watcher:
        step = jax.jit(watcher.record, compiler_options={"xla_gpu_graph_min_graph_size": 1})
        for arrays in jax.device_put(steps):
            step(arrays)
    assert [event.in_graph for event in gpu.take() if event.detail == "probe_scan"][-2:] == [1, 1]
    for number, arrays in enumerate(steps[::every]):
        for index, x in enumerate(arrays):
            reference.assert_matches(watcher.history()[f"grad/{index}"], x, step=number)


def test_scan_reads_an_array_where_it_lies(gpu):
    x = reference.all_patterns(jnp.bfloat16)
    there, waits = jax.device_put(x, jax.devices()[1]), gpu.calls("cuCtxSynchronize")
    scanned = gpu.bytes_scanned()
    reference.assert_matches(probe.scan(there), x)
    assert (gpu.bytes_scanned() - scanned, gpu.calls("cuCtxSynchronize")) == (x.nbytes, waits)
