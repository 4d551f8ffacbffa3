"""Programs that are split over four CPU devices."""

import collections
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import probe
from tests import reference

pytestmark = pytest.mark.filterwarnings("error:probe")

X = reference.sample(np.random.default_rng(0), "heavy-tailed", 8 * 12, np.float32).reshape(8, 12)
SPECS = [P(), P("a"), P(None, "b"), P("b", "a"), P(("a", "b")), P(None, ("b", "a"))]


def mesh_of(kind=AxisType.Auto):
    devices = np.array(jax.devices())[[2, 0, 3, 1]].reshape(2, 2)
    return jax.sharding.Mesh(devices, ("a", "b"), axis_types=(kind,) * 2)


def put(x, spec, mesh=None):
    return jax.device_put(x, NamedSharding(mesh or mesh_of(), spec))


def collectives(function, *arguments):
    text = function.lower(*arguments).compile().as_text()
    kinds = "all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute"
    return collections.Counter(re.findall(rf" ({kinds})(?:-start)?\(", text))


def assert_each_value_once(run, x=X):
    assert run.names
    for name in run.names:
        reference.assert_matches(run[name], x, step=-1)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_shards_are_scanned_where_they_lie(kind):
    watcher, mesh = probe.Probe(), mesh_of(kind)
    arrays = [put(X, spec, mesh) for spec in SPECS]
    losses = put(np.arange(8, dtype=np.float32), P("a"), mesh)
    step = jax.jit(lambda arrays, losses: watcher.record(arrays, loss=losses, loss_scale=4))
    with jax.set_mesh(mesh):
        assert not collectives(step, arrays, losses)
        step(arrays, losses)
        watcher.record(arrays, loss=3.5, loss_scale=4)
        run = watcher.history()
    assert_each_value_once(run)
    assert (run.loss.tolist(), run.loss_scale.tolist()) == ([3.5, 3.5], [4, 4])
    assert [run.replica(i)["grad/3"].size[0] for i in run.replicas] == [24] * 4
    assert watcher.logs()["grad_norm"] == pytest.approx(np.linalg.norm(X) * 6**0.5 / 4, rel=1e-4)
    assert probe.scan(arrays) == [probe.scan(X)] * len(SPECS)


def test_watching_a_sharded_training_step_adds_no_collective():
    watcher = probe.Probe(weights=True)
    params = {"up": put(X.T / 1e3, P(None, "b")), "down": put(X / 1e3, P("b"))}

    def step_with(tap, tx):
        def step(params, x):
            def loss(params):
                return jnp.mean(tap(jnp.tanh(x @ params["up"]), "h") @ params["down"])

            value, grads = jax.value_and_grad(loss)(params)
            updates, _ = tx.update(grads, tx.init(params), params, value=value)
            return value, grads, optax.apply_updates(params, updates)

        return jax.jit(step)

    tx, x = optax.adam(0.1), put(X, P("a"))
    watched, plain = step_with(watcher.tap, watcher.wrap(tx)), step_with(lambda h, _: h, tx)
    assert collectives(watched, params, x) == collectives(plain, params, x)
    loss, grads, params = watched(params, x)
    run = watcher.history()
    assert (run.loss[0], run["act/h"].size[0], run["act_grad/h"].size[0]) == (loss, 64, 64)
    for name in params:
        reference.assert_matches(run[f"grad/{name}"], np.array(grads[name]), step=0)
        reference.assert_matches(run[f"weight/{name}"], np.array(params[name]), step=0)


@pytest.mark.parametrize("check_vma", [True, False])
def test_shard_map_counts_copies_once(check_vma):
    watcher = probe.Probe()

    def body(*arrays):
        gathered = jax.lax.psum(arrays[1] * 0 + 0.5, "a")
        watcher.record([*arrays, jax.jit(lambda x: x * 1)(arrays[2])], loss=gathered)

    step = jax.shard_map(
        body, mesh=mesh_of(), in_specs=tuple(SPECS), out_specs=None, check_vma=check_vma
    )
    jax.jit(step)(*[X] * len(SPECS))
    assert_each_value_once(watcher.history())
    assert watcher.history().loss.tolist() == [1]


def test_shard_map_without_jit_and_over_only_some_axes():
    watcher, mesh = probe.Probe(), mesh_of()
    arrays = [put(X, P("a", "b")), put(X, P("a")), put(X, P(None, "b")), put(X, P())]
    specs = (P("a"), P("a"), P(), P())

    def mapped(**options):
        body = lambda *arrays: watcher.record(arrays)  # noqa: E731
        return jax.shard_map(body, mesh=mesh, in_specs=specs, out_specs=None, **options)

    mapped()(*arrays)
    assert_each_value_once(watcher.history())
    partly = jax.jit(mapped(axis_names={"a"}))
    assert not collectives(partly, *arrays)
    partly(*arrays)
    assert len(watcher.history().steps) == 2
    assert_each_value_once(watcher.history())


def test_pmap_gives_the_norm_of_the_averaged_gradient():
    watcher = probe.Probe(weights=True)
    tx = watcher.wrap(optax.sgd(1.0))

    def step(w, x):
        loss, grad = jax.value_and_grad(lambda w: watcher.tap(x * w, "h").sum())(w)
        return tx.update(jax.lax.pmean(grad, "i"), tx.init(w), w, loss=loss)[0]

    x = np.float32(np.arange(12).reshape(4, 3))
    jax.pmap(step, "i")(np.ones((4, 3), np.float32), x)
    run = watcher.history()
    assert [run[f"{role}/0"].size[0] for role in ("grad", "weight", "update")] == [3] * 3
    assert (run["act/h"].size[0], run.loss[0]) == (12, x.sum() / 4)
    assert watcher.logs()["grad_norm"] == pytest.approx(np.linalg.norm(x.mean(0)))


def test_uneven_shards_count_no_padding():
    watcher, uneven = probe.Probe(), NamedSharding(mesh_of(), P(("a", "b")))
    step = jax.jit(lambda x: watcher.record(jax.lax.with_sharding_constraint(x[:7], uneven)))
    step(put(X, P()))
    assert_each_value_once(watcher.history(), X[:7])


def test_a_run_keeps_its_steps_when_it_moves_between_devices(tmp_path):
    with probe.Probe(logdir=tmp_path) as watcher:
        step = jax.jit(watcher.record)
        for x in (X, X, put(X, P("a")), put(X, P("a")), jax.device_put(X, jax.devices()[3])):
            step(x)
    run = probe.load(tmp_path)
    assert (run.steps.tolist(), run.dropped) == ([0, 1, 2, 3, 4], 0)
    assert run["grad/0"].size.tolist() == [X.size] * 5
    assert not [finding for finding in run.findings() if finding.kind == "missing-replica"]


def test_an_overflow_in_one_shard_is_a_skipped_step_and_no_fault_of_a_replica():
    watcher = probe.Probe()
    tx = watcher.wrap(optax.apply_if_finite(optax.sgd(1.0), 99))
    step = jax.jit(lambda g: tx.update(g, tx.init(g), loss=1.0, loss_scale=1024)[0])
    spoilt = np.ones((8, 12), np.float32)
    spoilt[-1, -1] = np.inf
    for index in range(60):
        step(put(spoilt if index % 10 == 3 else np.ones_like(spoilt), P("a", "b")))
    run = watcher.history()
    assert np.flatnonzero(~run.applied).tolist() == list(range(3, 60, 10))
    assert "replica" not in str(run.findings())
