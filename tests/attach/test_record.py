import gc
import threading
import warnings
from functools import partialmethod

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework import kernels

import probe
from probe._recording.native_ring import NativeRing
from probe._recording.pipeline import Pipeline
from probe._tf import writer
from tests import reference
from tests.processes import python
from tests.training import MODES, compiled, data, small_model, tape_step, weight_bytes

pytestmark = pytest.mark.filterwarnings("error:probe")


def scaled_adam(**options):
    return keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam(0.01), **options)


@pytest.mark.parametrize("mode", MODES)
def test_every_step_is_exact_and_training_is_unchanged(mode):
    weights = []
    for watched in (False, True):
        model, optimizer = small_model(), scaled_adam(initial_scale=2.0**19)
        optimizer.build(model.trainable_variables)
        watcher = probe.Probe(model, optimizer) if watched else None
        step = compiled(tape_step(model, optimizer, watcher), mode)
        log = [(float(optimizer.dynamic_scale), *step(*data())) for _ in range(12)]
        weights.append(weight_bytes(model))
    assert weights[0] == weights[1]

    run = watcher.history()
    assert run.names == [f"grad/{v.path}" for v in model.trainable_variables]
    assert run.steps.tolist() == list(range(12))
    assert run.loss_scale.tolist() == [scale for scale, _, _ in log]
    assert run.loss.tolist() == [float(loss) for _, loss, _ in log]
    assert 0 < run.applied.sum() == int(optimizer.iterations) < 12
    for index, (_, _, grads) in enumerate(log):
        for name, grad in zip(run.names, grads, strict=True):
            reference.assert_matches(run[name], grad.numpy(), step=index)


@pytest.mark.parametrize("mode", MODES)
def test_the_scale_is_the_one_used_even_if_recorded_after_the_update(mode):
    model, optimizer = small_model(), scaled_adam(initial_scale=2.0**30)
    watcher, update = probe.Probe(model, optimizer), tape_step(model, optimizer, None)
    step = compiled(lambda x, y: watcher.record(update(x, y)[1]), mode)
    optimizer.build(model.trainable_variables)
    for _ in range(3):
        step(*data())
    assert watcher.history().loss_scale.tolist() == [2.0**30, 2.0**29, 2.0**28]


def test_a_compiled_step_calls_no_python_and_could_stay_on_a_gpu():
    watcher = probe.Probe(every=2)
    step = tf.function(lambda x, loss: watcher.record([x], loss=loss, loss_scale=loss))
    graph = step.get_concrete_function(tf.ones(3, tf.float16), tf.ones([])).graph
    types = {op.type for op in graph.get_operations()}
    assert "ProbeRecord" in types
    assert not any("PyFunc" in name or "If" in name for name in types)
    if tf.test.is_built_with_cuda():
        for name in types - {"ProbeRecord", "Placeholder"}:
            devices = {k.device_type for k in kernels.get_registered_kernels_for_op(name).kernel}
            assert devices & {"GPU", "DEFAULT"}, name


@pytest.mark.parametrize("mode", MODES)
def test_ordinary_gradients(mode):
    values = np.array([[1, 2], [3, 0], [1e-9, 7e4]], np.float32)

    def step(x):
        rows = tf.IndexedSlices(x, [5, 5, 9], tf.constant([10**12, 2], tf.int64))
        ragged = tf.RaggedTensor.from_row_lengths(x, [1, 2])
        watcher.record({"none": None, "rows": rows, "ragged": ragged, "one": x[0, 0], "nil": x[:0]})

    with probe.Probe() as watcher:
        compiled(step, mode)(tf.constant(values))
    run = watcher.history()
    assert run.names == [f"grad/{name}" for name in ("none", "rows", "ragged", "one", "nil")]
    assert run["grad/none"].present.tolist() == [False]
    assert "no gradient" in str(run)
    assert np.isnan(run.loss[0])
    assert run.loss_scale[0] == 1
    summed = np.stack([values[0] + values[1], values[2]])
    for name, x in dict(rows=summed, ragged=values, one=values[0, 0], nil=values[:0]).items():
        reference.assert_matches(run[f"grad/{name}"], x, step=0)
        assert run[f"grad/{name}"].present[0]


@pytest.mark.parametrize("mode", MODES)
def test_a_thousand_tensors_with_one_name(mode):
    variables = [tf.Variable(tf.ones(i % 7), name="w") for i in range(1000)]
    with probe.Probe() as watcher:
        compiled(lambda: watcher.record(variables, variables=variables), mode)()
    run = watcher.history()
    assert run.names[:2] == ["grad/w", "grad/w#2"]
    assert [run[name].size[0] for name in run.names] == [i % 7 for i in range(1000)]


@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_a_model_that_is_not_yet_built(mode):
    model, optimizer = keras.Sequential([keras.layers.Dense(1)]), scaled_adam()
    watcher = probe.Probe(model, optimizer)
    step = compiled(tape_step(model, optimizer, watcher), mode)
    for _ in range(3):
        step(*data())
    run = watcher.history()
    assert (len(run.steps), len(run.names), run.loss_scale[0]) == (3, 2, 2.0**15)


def test_tensors_may_differ_from_step_to_step():
    watcher = probe.Probe(first_step=np.int64(7))
    assert len(watcher.history().steps) == 0
    watcher.record({"a": tf.ones(2)}, loss=[1.0, 3.0], loss_scale=8)
    early = watcher.history()
    watcher.record({"a": tf.ones(3, tf.float16), "b": np.ones(4)})
    watcher.record({"a": None})
    run = watcher.history()
    assert (early.steps.tolist(), early.loss[0], early.loss_scale[0]) == ([7], 2, 8)
    assert run["grad/a"].size.tolist() == [2, 3, 0]
    assert run["grad/b"].present.tolist() == [False, True, False]
    assert run.to_pandas()[["step", "name", "size"]].values.tolist() == [
        [7, "grad/a", 2],
        [8, "grad/a", 3],
        [8, "grad/b", 4],
    ]


@pytest.mark.parametrize(("mode", "route"), [*((m, "op") for m in MODES), ("graph", "plain")])
def test_every_nth_step(mode, route, monkeypatch):
    monkeypatch.setenv("PROBE_ROUTE", route)
    with probe.Probe(every=3) as watcher:
        step = compiled(lambda x: watcher.record([x, x]), mode)
        for i in range(8):
            step(tf.fill([2], i + 1.0))
    run = watcher.history()
    assert (run.steps.tolist(), run.dropped) == ([0, 3, 6], 0)
    assert run["grad/1"].max_abs.tolist() == [1, 4, 7]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("steps_per_call", [1, 10])
def test_no_step_is_dropped_even_if_the_drain_thread_starves(mode, steps_per_call, monkeypatch):
    monkeypatch.setattr(writer, "capacity_for", lambda rows: 64)
    monkeypatch.setattr(Pipeline, "is_due", lambda pipeline: False)
    watcher = probe.Probe()
    inner = compiled(lambda i: watcher.record([tf.cast(i + 1, tf.float32)] * 2), mode)

    def call(start):
        for i in tf.range(steps_per_call):
            inner(start + i)

    step = compiled(call, mode)
    for start in range(0, 300, steps_per_call):
        step(tf.constant(start))
    run = watcher.history()
    assert run.dropped == 0
    assert run["grad/1"].max_abs.tolist() == list(range(1, 301))


@pytest.mark.parametrize("mode", ["graph", "xla"])
def test_one_call_of_many_steps_drops_none(mode, monkeypatch):
    monkeypatch.setattr(writer, "capacity_for", lambda rows: 4096)
    watcher = probe.Probe()

    def many():
        for i in tf.range(5000):
            watcher.record([tf.cast(i, tf.float32)] * 9)

    compiled(many, mode)()
    assert watcher.history()["grad/8"].max_abs.tolist() == list(range(5000))


@pytest.mark.parametrize("route", ["op", "plain"])
def test_steps_that_cannot_be_kept_are_counted(route, monkeypatch):
    monkeypatch.setenv("PROBE_ROUTE", route)
    monkeypatch.setattr(NativeRing, "open", partialmethod(NativeRing.open, is_drained=False))
    monkeypatch.setattr(writer, "capacity_for", lambda rows: 64)
    watcher = probe.Probe()

    @tf.function(jit_compile=True)
    def many():
        for i in tf.range(100):
            watcher.record([tf.cast(i, tf.float32)] * 2)

    with pytest.warns(match="steps were dropped"):
        many()
        run = watcher.history()
    assert run.dropped > 0
    assert run.dropped + len(run.steps) == 100
    assert run["grad/0"].max_abs.tolist() == run.steps.tolist()


def test_bad_input_is_named_and_loses_nothing():
    model = small_model()
    watcher, grads = probe.Probe(model), [tf.ones(v.shape) for v in model.trainable_variables]
    watcher.record(grads)
    for arguments, error, message in [
        (dict(gradients=grads[:3]), ValueError, "3 gradients.*net/head/bias.*4 trainable"),
        (dict(gradients=grads[::-1]), ValueError, r"net/hidden/kernel has shape \(1,\)"),
        (dict(gradients={"ids": tf.range(3)}), TypeError, "grad/ids is int32"),
        (dict(gradients={"z": tf.constant(1j)}), TypeError, "grad/z is complex128"),
        (dict(gradients=grads, loss_scale=0), ValueError, "loss_scale must be positive"),
        (dict(gradients=grads, loss="low"), TypeError, "loss is string"),
        (dict(gradients=None), TypeError, "a list or a dict"),
    ]:
        with pytest.raises(error, match=message):
            watcher.record(**arguments)
    for options in (dict(target="half"), dict(every=0), dict(logdir="gs://bucket")):
        with pytest.raises(ValueError, match=next(iter(options))):
            probe.Probe(**options)
    watcher.record(grads)
    assert watcher.history().steps.tolist() == [0, 1]
    with pytest.raises(KeyError, match="did you mean 'grad/net/head/bias'"):
        watcher.history()["head/bias"]


def test_a_fault_of_our_own_warns_once_and_training_goes_on(monkeypatch):
    monkeypatch.delenv("PROBE_RAISE")
    monkeypatch.setattr(writer.Writer, "end_step", lambda *arguments: 1 / 0)
    model, optimizer = small_model(), keras.optimizers.SGD()
    step = tape_step(model, optimizer, probe.Probe(model))
    with pytest.warns(match="could not record a step.*ZeroDivisionError") as caught:
        for _ in range(3):
            step(*data())
    assert (len(caught), int(optimizer.iterations)) == (1, 3)


def test_closing_or_forgetting_a_probe_leaves_nothing_behind():
    """In a new process, where no other test's Probe or thread can come or go meanwhile."""
    python("-c", "from tests.attach.test_record import close_and_forget; close_and_forget()")


def close_and_forget():
    warnings.filterwarnings("error", "probe")
    methods = [
        (keras.layers.Layer, "__call__"),
        (keras.optimizers.LossScaleOptimizer, "scale_loss"),
    ]
    before, threads = [getattr(*method) for method in methods], set(threading.enumerate())
    closed, forgotten = probe.Probe(activations=True), probe.Probe(activations=True)
    assert [getattr(*method) for method in methods] != before
    step = tf.function(lambda: closed.record([tf.ones(1)]))
    step()
    closed.close()
    step()
    del forgotten
    gc.collect()
    for thread in set(threading.enumerate()) - threads:
        thread._started.wait(60)  # one that is being started is listed too
        thread.join(60)
        assert not thread.is_alive()
    assert [getattr(*method) for method in methods] == before
    with pytest.warns(match="closed"):
        closed.record([tf.ones(1)])
    assert closed.history().steps.tolist() == [0]


def test_names_stay_text_in_the_table():
    with probe.Probe() as watcher:
        watcher.record({"\x1b[31m層\n": tf.constant([1e-9, 1.0])})
    assert "grad/\\x1b[31m層\\n" in str(watcher.history())
    assert "50.0%" in str(watcher.history())
