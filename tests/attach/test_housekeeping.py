"""Nothing is left behind, nothing is lost to a signal, and records go where they belong."""

import contextlib
import gc
import os
import random
import signal
import threading
import time
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
import tensorflow as tf

import probe
from probe._attach.script import ScriptWatch
from probe._recording.options import check_options
from tests.training import MODES, compiled, data, small_model, tape_step

pytestmark = pytest.mark.filterwarnings("error:probe")


def drain_threads():
    return {thread for thread in threading.enumerate() if thread.name == "probe-drain"}


def eventually(condition):
    for _ in range(3000):
        if condition():
            return True
        time.sleep(0.01)
    return False


@pytest.mark.parametrize("way", [*MODES, "fit", "explain"])
def test_a_finished_trial_is_forgotten(way, tmp_path):
    def trial():
        model = small_model(policy="float32")
        model.compile("sgd", "mse")
        if way in MODES:
            with probe.Probe(model, logdir=tmp_path, activations=True) as watcher:
                compiled(tape_step(model, model.optimizer, watcher), way)(*data())
            instrument = watcher._instrument
        else:
            callback = probe.Callback(logdir=tmp_path, activations=True, explain=way == "explain")
            model.fit(*data(), verbose=0, callbacks=[callback])
            instrument = callback._fit.session.instrument
        return weakref.ref(instrument.recorder), weakref.ref(model)

    threads, descriptors = drain_threads(), len(os.listdir("/proc/self/fd"))
    left = trial()
    assert len(os.listdir("/proc/self/fd")) <= descriptors
    assert eventually(lambda: drain_threads() <= threads)
    gc.collect()
    gc.collect()
    assert [reference() for reference in left] == [None, None]


def test_a_fit_that_another_callback_ended_closes_by_itself(tmp_path):
    def prune(epoch, logs):
        raise InterruptedError

    model, callback, threads = small_model(), probe.Callback(logdir=tmp_path), drain_threads()
    model.compile("sgd", "mse")
    callbacks = [callback, keras.callbacks.LambdaCallback(on_epoch_end=prune)]
    with pytest.raises(InterruptedError):
        model.fit(*data(), batch_size=8, verbose=0, callbacks=callbacks)
    assert eventually(lambda: drain_threads() <= threads)
    assert probe.load(tmp_path).steps.tolist() == [0, 1, 2, 3]


@contextlib.contextmanager
def alarms(handler):
    usual = signal.signal(signal.SIGALRM, handler)
    try:
        yield lambda seconds: signal.setitimer(signal.ITIMER_REAL, seconds)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, usual)


def test_ctrl_c_anywhere_in_history_loses_nothing(tmp_path):
    def interrupt(*_):
        raise KeyboardInterrupt

    rng = random.Random(0)
    with probe.Probe(logdir=tmp_path) as watcher, alarms(interrupt) as alarm_in:
        step = tf.function(lambda: watcher.record([tf.ones(3)] * 20))
        for _ in range(100):
            step()
            with contextlib.suppress(KeyboardInterrupt):
                alarm_in(rng.uniform(1e-5, 3e-3))
                watcher.history()
                alarm_in(0)
    run = probe.load(tmp_path)
    assert (run["grad/19"].size.tolist(), run.damage) == ([3] * 100, [])


@pytest.mark.parametrize("seed", range(4))
def test_a_signal_handler_may_close_at_any_moment(seed, tmp_path):
    warnings.filterwarnings("ignore", "probe: this Probe is closed")  # a mark loses to the module's
    watcher, closed, steps = probe.Probe(logdir=tmp_path), [], 0
    watcher.record([tf.ones(3)])
    with alarms(lambda *_: (watcher.close(), closed.append(steps))) as alarm_in:
        alarm_in(random.Random(seed).uniform(0.01, 0.05))
        while not closed:
            watcher.record([tf.ones(3)])
            steps += 1
            watcher.history()
    run = probe.load(tmp_path)
    assert len(run.steps) - 1 - closed[0] in (0, 1)
    assert not run.findings()


def named_model(name, width):
    layers = [keras.layers.Dense(width, name=f"{name}_{i}") for i in range(2)]
    model = keras.Sequential([keras.Input((4,)), *layers], name=name)
    model.compile("sgd", "mse")
    return model


@pytest.mark.parametrize("way", ["callbacks", "script", "eager script"])
def test_two_models_in_two_threads_keep_their_own_records(way):
    steps = 10 if "eager" in way else 150
    models, barrier = [named_model("left", 1), named_model("right", 3)], threading.Barrier(2)
    callbacks = [[probe.Callback(activations=True)] * (way == "callbacks") for _ in models]
    if "script" in way:
        script = ScriptWatch("tensorflow", check_options(activations=True), False)
        script.watch(keras)

    def train(model, own):
        model.run_eagerly = "eager" in way
        together = keras.callbacks.LambdaCallback(on_train_begin=lambda logs: barrier.wait())
        model.fit(*data(2 * steps), batch_size=2, verbose=0, callbacks=[*own, together])

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(train, models, callbacks))
    runs = script.finish() if "script" in way else [own[0].history() for own in callbacks]
    for run, name, width in zip(
        sorted(runs, key=lambda r: r.names), ("left", "right"), (1, 3), strict=True
    ):
        assert [name in each for each in run.names] == [True] * 8
        assert run[f"act/{name}_1"].size.tolist() == [2 * width] * steps


@pytest.mark.parametrize("where", ["in the tape", "in an op", "in Python", "in a graph"])
def test_a_step_that_raised_leaves_no_taps_in_the_next(where):
    watcher, w = probe.Probe(), tf.Variable(1.0)

    def step(x):
        with tf.GradientTape() as tape:
            h = watcher.tap(w * x, "h")
            if where == "in the tape" and np.isnan(x):
                raise ValueError
        gradient = tape.gradient(h, w)
        if where == "in Python" and np.isnan(x):
            raise ValueError
        watcher.record([tf.debugging.check_numerics(gradient, "bad")])

    step = compiled(step, "graph" if where == "in a graph" else "eager")
    for x in (1.0, np.nan, 2.0):
        with contextlib.suppress(ValueError, tf.errors.InvalidArgumentError):
            step(tf.constant(x))
    history = watcher.history()["act/h"]
    assert (history.size.tolist(), history.max_abs.tolist()) == ([1, 1], [1, 2])


def test_the_taps_of_several_passes_add_up_in_one_step():
    watcher, w = probe.Probe(), tf.Variable(1.0)

    def part():
        with tf.GradientTape() as tape:
            h = watcher.tap(w * 2, "h")
        return tape.gradient(h, w)

    gradients = [part() for _ in range(3)]
    with contextlib.suppress(tf.errors.InvalidArgumentError):
        tf.debugging.check_numerics(np.nan, "caught within the step")
    watcher.record([sum(gradients)])
    assert watcher.history()["act/h"].size.tolist() == [3]


def test_a_variable_keeps_its_name_when_its_namesake_is_unfrozen():
    left, right = (tf.Variable(tf.ones(size), name="w") for size in (1, 2))
    with probe.Probe() as watcher:
        for variables in ([right], [left, right], [left]):
            watcher.record(variables, variables=variables)
    run = watcher.history()
    assert {name: run[name].size.tolist() for name in run} == {
        "grad/w": [2, 2, 0],
        "grad/w#2": [0, 1, 1],
    }


def test_gradients_that_come_and_go_need_no_new_sites():
    rng, watcher = np.random.default_rng(0), probe.Probe()
    chosen = np.vstack([np.ones(12, bool), rng.random((50, 12)) < 0.5])
    for row in chosen:
        watcher.record([tf.ones(2) if is_there else None for is_there in row])
    run = watcher.history()
    assert np.array_equal(
        [run[name].present for name in sorted(run, key=lambda n: int(n[5:]))], chosen.T
    )
    assert len(watcher._instrument._writer._eager[0].sites) == 1


@pytest.mark.parametrize("way", ["forgotten", "retried in the handler", "kept"])
def test_an_exception_is_seen_whatever_becomes_of_it(way):
    watcher, w, kept = probe.Probe(), tf.Variable(1.0), []

    def part(x):
        with tf.GradientTape() as tape:
            h = watcher.tap(w * x, "h")
        if x == 9:
            raise ValueError
        return tape, h

    def harmless(x):
        try:
            raise KeyError
        except KeyError as error:
            kept.append(error)  # and with it this frame, which returns
        with tf.GradientTape():
            watcher.tap(w * x, "h")

    try:
        part(9.0)
    except ValueError as error:
        kept += [error] * (way == "kept")
        if way == "retried in the handler":
            part(1.0)
    if way != "retried in the handler":
        part(1.0)
    harmless(2.0)
    given = part(3.0)
    del given
    part(4.0)
    watcher.record([w])
    history = watcher.history()["act/h"]
    assert (history.size.tolist(), history.max_abs.tolist()) == ([4], [4])


@pytest.mark.parametrize("way", ["probe", "script"])
def test_nothing_of_the_users_is_held(way):
    model, optimizer = small_model(policy="float32"), keras.optimizers.SGD()

    def saliency(model, optimizer):
        image = tf.ones((2, 4))
        with tf.GradientTape() as tape:
            tape.watch(image)
            scores = model(image)
            scaled = optimizer.scale_loss(scores)
        return list(map(weakref.ref, (image, tape, scores, tape.gradient(scaled, image))))

    if way == "script":
        watcher = ScriptWatch("tensorflow", check_options(activations=True), False)
        watcher.watch(keras)
    else:
        watcher = probe.Probe(model, optimizer, activations=True)
    left = saliency(model, optimizer)
    gc.collect()
    assert [reference() for reference in left] == [None] * 4
    watcher.finish() if way == "script" else watcher.close()
    left = [weakref.ref(model), weakref.ref(optimizer)]
    del model, optimizer
    gc.collect()
    assert [reference() for reference in left] == [None] * 2
