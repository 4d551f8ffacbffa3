"""One Keras model gives the same records and findings on every backend."""

import contextlib
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import pytest

import probe
from tests.guarantees import keras_fits as fits
from tests.processes import environment, python

BACKENDS = ["tensorflow", "jax", "torch"]


@pytest.fixture(scope="module")
def on():
    """Keras chooses its backend on import, so each other one has a process of its own."""
    with contextlib.ExitStack() as stack:
        pools = {}

        def call(backend, *scenario):
            if backend == "tensorflow":
                return fits.strictly(*scenario)
            if backend not in pools:
                pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
                pools[backend] = stack.enter_context(pool)
                with mock.patch.dict(os.environ, environment(KERAS_BACKEND=backend)):
                    pool.submit(int).result()
            return pools[backend].submit(fits.strictly, *scenario).result()

        yield call


def test_the_names_and_sizes_are_the_same(on):
    first, second, third = (on(backend, fits.everything_recorded) for backend in BACKENDS)
    roles = {"grad", "act", "act_grad", "weight", "update", "optimizer"}
    assert {name.split("/")[0] for name in first} == roles
    assert first.keys() == second.keys()
    assert second == third
    # TensorFlow's gradient of a table holds only the rows that were looked up.
    assert {name for name in first if first[name] != second[name]} <= {"grad/words/embeddings"}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    "options", [{}, {"steps_per_execution": 3}, {"run_eagerly": True}], ids=str
)
def test_gradients_are_exact_and_weights_unchanged(on, backend, options):
    on(backend, fits.gradients_are_exact_and_weights_unchanged, options)


@pytest.mark.parametrize("fault", fits.FAULTS)
def test_the_kinds_of_finding_are_the_same(on, fault):
    first, second, third = (on(backend, fits.findings, fault) for backend in BACKENDS)
    assert first == second == third
    assert bool(first) == (fault not in ("healthy", "probe's scaler"))


def test_the_scaler_chooses_the_same_scales_on_pytorch(on):
    first, second = (on(backend, fits.scales_chosen) for backend in ("jax", "torch"))
    assert first == second
    assert len(set(first)) > 10


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_fit_can_be_stopped(on, backend):
    assert on(backend, fits.steps_before_stopping) < 50


SCRIPT = """
import sys
sys.modules["tensorflow"] = None
import jax, keras, numpy as np

keras.distribution.set_distribution(keras.distribution.DataParallel())
keras.mixed_precision.set_global_policy("mixed_float16")
model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2, name="only")], name="net")
model.compile("adam", "mse")
x, y = np.ones((16, 4), "float32"), np.zeros((16, 2), "float32")
model.fit(x, y, batch_size=8, verbose=0)

optimizer = keras.optimizers.SGD(0.0)
optimizer.build(model.trainable_variables)

@jax.jit
def step(weights, state):
    def loss(weights):
        return model.stateless_call(weights, [], x)[0].astype("float32").mean() * 0 + 7
    return optimizer.stateless_apply(state, jax.value_and_grad(loss)(weights)[1], weights)

state = [v.value for v in model.trainable_variables], [v.value for v in optimizer.variables]
for _ in range(3):
    state = step(*state)
raise SystemExit(3)
"""


def test_probe_run_records_a_fit_over_devices_and_a_loop_on_jax(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    command = ["-m", "probe", "run", "--logdir", "runs", "--activations", "train.py"]
    done = python(*command, cwd=tmp_path, check=False, KERAS_BACKEND="jax")
    assert done.returncode == 3, done.stderr
    assert "Warning: probe" not in done.stderr
    fitted, looped = probe.runs(tmp_path / "runs")
    sizes = {
        "act/only": 16,
        "act_grad/only": 16,
        "grad/net/only/kernel": 8,
        "grad/net/only/bias": 2,
    }
    assert {name: fitted[name].size.tolist() for name in fitted.names} == {
        name: [size] * 2 for name, size in sizes.items()
    }
    assert (fitted.replicas, looped.loss.tolist()) == ([0, 1, 2, 3], [7] * 3)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_block_format_is_recorded(on, backend):
    on(backend, fits.errors_of_weights)


@pytest.mark.parametrize("backend", BACKENDS)
def test_float8s_silent_clipping_is_found(on, backend):
    times, [(kind, step, where, message)] = on(backend, fits.float8_findings, 100)
    assert (kind, step, where) == ("float8-clipping", 9, "layer net/hidden")
    assert f"the input of net/hidden reached {times:.3g} times" in message
    if backend == "jax":
        assert on(backend, fits.float8_findings, 1)[1] == []
