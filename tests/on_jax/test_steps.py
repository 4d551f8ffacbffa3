import gc
import re
import sys
from concurrent.futures import ThreadPoolExecutor

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx

import probe
from probe._core import warn
from probe._jax import private
from tests import reference

pytestmark = pytest.mark.filterwarnings("error:probe")

RNG = np.random.default_rng(0)
PARAMS = {"a": {"kernel": np.float32(RNG.normal(size=(4, 4)))}, "b": [np.float32([1, 2, 3, 4])]}
X = np.float32(RNG.normal(size=(8, 4)))


def sizes(run):
    return {name: run[name].size.tolist() for name in run.names}


def loss_of(watcher, around=lambda block: block):
    block = around(lambda kernel, x: watcher.tap(jnp.tanh(x @ kernel), "h"))
    return lambda params, x: jnp.mean(block(params["a"]["kernel"], x) * params["b"][0])


def step_of(watcher, around=lambda block: block):
    def step(params, x):
        loss, grads = jax.value_and_grad(loss_of(watcher, around))(params, x)
        watcher.record(grads, loss=loss)
        return jax.tree.map(jnp.subtract, params, grads)

    return step


def in_scan(block):
    return lambda kernel, x: jax.lax.scan(lambda _, row: (None, block(kernel, row)), None, x)[1]


def in_cond(block):
    return lambda kernel, x: jax.lax.cond(x.sum() < 1e9, block, lambda k, x: x, kernel, x)


AROUND = {
    "plain": lambda block: block,
    "jit": jax.jit,
    "remat": jax.checkpoint,
    "remat in remat": lambda block: jax.checkpoint(jax.jit(jax.checkpoint(block))),
    "vmap": lambda block: jax.vmap(block, (None, 0)),
    "scan": in_scan,
    "remat in scan": lambda block: in_scan(jax.checkpoint(block)),
    "scan in remat": lambda block: jax.checkpoint(in_scan(block)),
    "cond": in_cond,
}


@pytest.mark.parametrize("compile", [lambda step: step, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("around", AROUND.values(), ids=AROUND)
def test_a_tap_counts_each_value_once_and_evaluation_leaves_no_trace(around, compile):
    with probe.Probe() as watcher:
        step, evaluate = compile(step_of(watcher, around)), compile(loss_of(watcher, around))
        params = step(PARAMS, X)
        evaluate(params, X)
        step(params, X)
    run = watcher.history()
    counts = {"act/h": 32, "act_grad/h": 32, "grad/a/kernel": 16, "grad/b/0": 4}
    assert sizes(run) == {name: [count] * 2 for name, count in counts.items()}
    reference.assert_matches(run["act_grad/h"], np.tile(PARAMS["b"][0] / 32, 8), step=0)
    assert run["act/h"].norm[0] == pytest.approx(np.linalg.norm(np.tanh(X @ PARAMS["a"]["kernel"])))


LOOPS = {
    "unrolled": lambda step, x: step(step(step(x))),
    "inner jit": lambda step, x: (step := jax.jit(step))(step(step(x))),
    "scan": lambda step, x: jax.lax.scan(lambda x, _: (step(x), None), x, length=3)[0],
    "while": lambda step, x: jax.lax.while_loop(lambda x: x[0] < 3.5, step, x),
}


@pytest.mark.parametrize("loop", LOOPS.values(), ids=LOOPS)
def test_steps_within_one_program_keep_their_order_and_their_taps(loop):
    watcher = probe.Probe()

    def step(x):
        # Nothing depends on the tap, and it is far slower than the rest.
        watcher.tap(jnp.full(1 << 20, x[0]), "aside")
        watcher.record({"x": x}, loss=x[0])
        return x + 1

    jax.jit(lambda x: loop(step, x), donate_argnums=0)(jnp.ones(2))
    run = watcher.history()
    assert run.loss.tolist() == run["act/aside"].max_abs.tolist() == [1, 2, 3]
    assert run["act/aside"].size.tolist() == [1 << 20] * 3


def test_a_tap_leaves_every_derivative_as_it_was():
    watcher = probe.Probe()

    def derivatives(tap):
        def f(x):
            return jnp.sum(tap(jnp.sin(x), "h") ** 3)

        def countdown(x):
            return jax.lax.while_loop(lambda x: x > 0, lambda x: tap(x, "loop") - 1, x)

        x = X[0]
        return jax.jacfwd(f)(x), jax.hessian(f)(x), jax.vmap(countdown)(x * 3), jax.jvp(f, [x], [x])

    both = [jax.jit(lambda tap=tap: derivatives(tap))() for tap in (watcher.tap, lambda x, _: x)]
    jax.tree.map(np.testing.assert_allclose, *both)


def test_a_watched_step_is_dispatched_without_python():
    watcher = probe.Probe()
    step = jax.jit(step_of(watcher))
    params = step(step(PARAMS, X), X)
    calls = []
    x = jnp.asarray(X)
    step(params, x)
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code.co_name))
    try:
        step(params, x)
    finally:
        sys.setprofile(None)
    assert calls == []
    assert len(watcher.history().steps) == 4


def test_a_step_that_outlives_its_probe_or_is_exported_runs_without_it():
    watcher = probe.Probe()
    step = jax.jit(step_of(watcher))
    expected = step(PARAMS, X)
    exported = jax.export.export(step)(PARAMS, X)
    assert "custom_call @probe" not in exported.mlir_module()
    watcher.close()
    for result in (step(PARAMS, X), jax.export.deserialize(exported.serialize()).call(PARAMS, X)):
        jax.tree.map(np.testing.assert_allclose, result, expected)
    assert len(watcher.history().steps) == 1


def test_closing_waits_for_steps_whose_results_were_dropped():
    watcher, x = probe.Probe(), jnp.ones((400, 400))
    step = jax.jit(lambda x: (watcher.record(y := jnp.tanh(x @ x)), y)[1])
    for _ in range(10):
        step(x)
    watcher.close()
    assert len(watcher.history().steps) == 10


def test_closing_waits_for_the_results_of_another_threads_steps():
    watcher, x = probe.Probe(), jnp.ones((400, 400))
    step = jax.jit(lambda x: (watcher.record(y := jnp.tanh(x @ x)), y)[1])
    with ThreadPoolExecutor(1) as pool:
        results = list(pool.map(step, [x] * 10))
    watcher.close()
    assert len(watcher.history().steps) == len(results)


def test_two_probes_in_one_step_keep_their_own_records():
    first, second = probe.Probe(), probe.Probe(target="bfloat16")
    jax.jit(lambda x: (first.record({"a": x}), second.record({"b": x * 1e6})))(jnp.ones(3))
    assert sizes(first.history()) == {"grad/a": [3]}
    assert second.history()["grad/b"].overflow.tolist() == [0]


def test_flax_and_equinox_trees_are_named_by_their_key_paths():
    class Net(nnx.Module):
        def __init__(self):
            self.block0 = nnx.Linear(4, 2, rngs=nnx.Rngs(0))

    watcher, net = probe.Probe(weights=True), Net()
    optimizer = nnx.Optimizer(net, watcher.wrap(optax.sgd(0.1, 0.9)), wrt=nnx.Param)

    @nnx.jit
    def step(net, optimizer):
        optimizer.update(net, nnx.grad(lambda net: net.block0(X).sum())(net))

    step(net, optimizer)
    run = watcher.history()
    roles = ("grad", "update", "weight", "optimizer/0/trace")
    assert set(run.names) == {f"{r}/block0/{name}" for r in roles for name in ("bias", "kernel")}
    reference.assert_matches(run["weight/block0/kernel"], np.array(net.block0.kernel[...]), step=0)

    watcher, mlp = (
        probe.Probe(),
        eqx.nn.MLP(4, 1, 3, 1, use_final_bias=False, key=jax.random.key(0)),
    )
    eqx.filter_jit(lambda mlp: watcher.record(eqx.filter_grad(lambda m: m(X[0])[0])(mlp)))(mlp)
    names = ["grad/layers/0/weight", "grad/layers/0/bias", "grad/layers/1/weight"]
    assert watcher.history().names == names

    watcher = probe.Probe()
    boxed = linen.Partitioned(jnp.ones(2), names=("model",))
    watcher.record({"w": boxed, "count": np.zeros((), jax.dtypes.float0)})
    assert watcher.history().names == ["grad/w"]


@pytest.mark.parametrize("compile", [lambda step: step, jax.jit], ids=["eager", "jit"])
def test_wrap_records_what_the_optimizer_did_and_keeps_its_state(compile):
    plain = optax.apply_if_finite(optax.adam(0.1), 5)
    watcher = probe.Probe(weights=True)
    tx = watcher.wrap(plain)
    params = {"wide": jnp.ones(3), "narrow": jnp.full(3, 512, jnp.bfloat16)}
    state = tx.init(params)
    assert jax.tree.structure(state) == jax.tree.structure(plain.init(params))

    @compile
    def step(params, state, size):
        grads = jax.tree.map(lambda x: jnp.full_like(x, size), params)
        updates, state = tx.update(grads, state, params, loss=size)
        return optax.apply_updates(params, updates), state

    for size in (2.0, np.inf):
        params, state = step(params, state, size)
    run = watcher.history()
    assert (run.loss.tolist(), run.applied.tolist()) == ([2, np.inf], [True, False])
    assert run["update/wide"].max_abs.tolist() == pytest.approx([0.1, 0], rel=1e-4)
    assert run["update/narrow"].zeros.tolist() == [3, 3]  # bfloat16 rounds the update away
    reference.assert_matches(run["weight/wide"], np.array(params["wide"]), step=1)
    assert run["optimizer/inner_state/0/mu/wide"].max_abs[0] == pytest.approx(0.2)


def test_a_wrapped_optimizer_keeps_its_probe_and_passes_extra_arguments_on(tmp_path):
    tx = probe.Probe(logdir=tmp_path).wrap(optax.polyak_sgd())
    gc.collect()
    params = jnp.ones(4)
    updates, _ = tx.update(params, tx.init(params), params, value=jnp.float32(2))
    assert updates.tolist() == [-0.5] * 4
    (watcher,) = (
        x
        for x in gc.get_objects()
        if type(x) is probe.Probe and x._session.options.logdir == tmp_path
    )
    assert watcher.history().loss.tolist() == [2]


def test_the_compute_dtype_is_read_from_the_program():
    watcher = probe.Probe()
    jax.jit(
        lambda w: watcher.record(jax.grad(lambda w: (jnp.float16(X) @ jnp.float16(w)).sum())(w))
    )(X[0])
    assert probe._run.data_of(watcher.history()).compute_dtype == "float16"


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda w: w.record({"ids": jnp.arange(3)}), "grad/ids is int32"),
        (lambda w: w.record({"a": jnp.ones(1), "b": "text"}), "grad/b is a str"),
        (lambda w: w.record(jnp.ones(1), loss_scale=jnp.ones(2)), "must be a scalar"),
        (lambda w: w.tap(jnp.arange(3), "ids"), "act/ids is int32"),
        (lambda w: w.wrap(object()), "takes an optax optimizer"),
        (lambda w: w.watch(jax.jit(abs)), "only with TensorFlow for now"),
        (lambda w: probe.Probe(nnx.Linear(1, 1, rngs=nnx.Rngs(0))), "give Probe no model"),
        (lambda w: jax.jit(probe.scan)(X), "is being traced"),
    ],
)
def test_bad_input_names_its_cause(misuse, message):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=re.escape(message)):
        misuse(probe.Probe())


def test_strict_settings_do_not_stop_recording():
    watcher, x = probe.Probe(), jnp.ones(3, jnp.bfloat16)
    step = lambda x: watcher.record(x, loss=1, loss_scale=4)  # noqa: E731
    with jax.transfer_guard("disallow"), jax.numpy_dtype_promotion("strict"), jax.debug_nans(True):
        step(x)
        jax.jit(step)(x)
        assert watcher.history().loss_scale.tolist() == [4, 4]


@pytest.mark.parametrize("option", ["activations", "weights"])
def test_an_option_that_finds_nothing_to_record_says_so(option):
    watcher = probe.Probe(**{option: True})
    watcher.record(jnp.ones(1))
    with pytest.warns(match=f"probe: {option}="):
        watcher.history()


@pytest.mark.parametrize(("size", "kind"), [(1e-6, "loss-scale-missing"), (np.nan, "non-finite")])
def test_a_fix_names_nothing_of_keras_or_tensorflow(size, kind):
    watcher = probe.Probe()
    loss = lambda w: (jnp.float16(X) @ jnp.float16(w)).astype("float32").mean() * size  # noqa: E731
    step = jax.jit(lambda w: watcher.record(jax.grad(loss)(w), loss=loss(w)))
    for _ in range(20):
        step(X[0])
    run = watcher.history()
    assert [finding.kind for finding in run.findings()] == [kind]
    text = f"{run.findings()} {run.advise_scale()}"
    assert not re.search(r"LossScaleOptimizer|probe\.(explain|plan)|activations=|mixed_|tape", text)


def test_a_missing_private_name_costs_the_records_and_not_the_step(monkeypatch):
    monkeypatch.setattr(warn, "_in_process", warn.WarnOnce())
    monkeypatch.setattr(private.RECORDING, "missing", lambda: private.RECORDING.names[:1])
    watcher = probe.Probe()
    with pytest.warns(match="cannot record JAX") as caught:
        jax.jit(step_of(watcher))(PARAMS, X)
    assert (len(caught), len(watcher.history().steps)) == (1, 0)


def test_scan_takes_arrays_and_trees():
    x = reference.all_patterns(jnp.bfloat16)
    reference.assert_matches(probe.scan(jnp.asarray(x)), x)
    found = probe.scan({"block": {"kernel": jnp.ones(3), "bias": None}})
    assert found == {"block": {"kernel": probe.scan(np.ones(3, np.float32)), "bias": None}}
