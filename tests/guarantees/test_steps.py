"""What holds of a user's own step, in every framework."""

import collections
import re
import signal
import subprocess
import sys
import time

import ml_dtypes
import numpy as np
import pytest

import probe
from tests import reference
from tests.guarantees.frameworks import FRAMEWORKS
from tests.processes import environment

pytestmark = pytest.mark.filterwarnings("error:probe")

in_every_mode = pytest.mark.parametrize(
    ("f", "mode"), [(n, mode) for n, f in FRAMEWORKS.items() for mode in f.modes], indirect=["f"]
)
RNG = np.random.default_rng(0)
WEIGHTS = {"up": RNG.normal(size=(4, 8)), "down": RNG.normal(size=(8, 1)) / 4}
X = np.float16(RNG.normal(size=(16, 4)))
SCALE = 256.0


@pytest.fixture(params=FRAMEWORKS)
def f(request):
    return FRAMEWORKS[request.param]()


def first_weights(f):
    return {name: f.array(np.float32(weight)) for name, weight in WEIGHTS.items()}


def step_of(f, watcher, *, taps=True):
    """Gives the next weights, the loss and the scaled gradients."""

    def step(weights, x):
        def scaled_loss(weights):
            hidden = f.tanh(x @ f.cast(weights["up"], "float16"))
            hidden = watcher.tap(hidden, "hidden") if watcher and taps else hidden
            out = f.cast(hidden @ f.cast(weights["down"], "float16"), "float32")
            return f.mean(out * out) * SCALE

        loss, grads = f.value_and_grad(scaled_loss, weights)
        if watcher:
            watcher.record(grads, loss=loss / SCALE, loss_scale=SCALE)
        return {name: weights[name] - grads[name] / SCALE / 16 for name in weights}, loss, grads

    return step


@in_every_mode
@pytest.mark.parametrize("target", reference.TARGETS[::2])
def test_counts_are_exact(f, mode, target):
    rng, halves = np.random.default_rng(1), (np.float16, ml_dtypes.bfloat16)
    arrays = [*map(reference.all_patterns, halves), reference.rounding_edges(np.float32, target)]
    for kind, size in zip(reference.KINDS, (0, 1, 31, 1000, 4097, 70_001, 300_007), strict=True):
        arrays += [reference.sample(rng, kind, size, dtype) for dtype in (*halves, np.float32)]
    with probe.Probe(target=target) as watcher:
        f.compiled(lambda arrays: watcher.record(arrays), mode)(list(map(f.array, arrays)))
    run = watcher.history()
    for index, x in enumerate(arrays):
        reference.assert_matches(run[f"grad/{index}"], x, target, step=0)


@in_every_mode
def test_every_step_is_recorded_and_training_is_unchanged(f, mode):
    results = []
    for watcher in (None, probe.Probe()):
        step, weights, log = f.compiled(step_of(f, watcher), mode), first_weights(f), []
        for _ in range(10):
            weights, *seen = step(weights, f.array(X))
            log.append(seen)
        results.append({name: np.asarray(weight).tobytes() for name, weight in weights.items()})
    assert results[0] == results[1]

    run = watcher.history()
    assert set(run.names) == {"grad/up", "grad/down", "act/hidden", "act_grad/hidden"}
    assert run["act/hidden"].size.tolist() == run["act_grad/hidden"].size.tolist() == [128] * 10
    assert run.loss.tolist() == [float(loss) / SCALE for loss, _ in log]
    for index, (_, grads) in enumerate(log):
        for name, grad in grads.items():
            reference.assert_matches(run[f"grad/{name}"], np.asarray(grad), step=index)
    norm = np.linalg.norm(np.concatenate([np.ravel(grad) for grad in grads.values()])) / SCALE
    logs = {"step": 9, "grad_norm": norm, "loss_scale": SCALE, "skipped_steps": 0}
    assert watcher.logs() == pytest.approx(logs, rel=1e-4)


@in_every_mode
def test_every_nth_step(f, mode):
    with probe.Probe(every=3, first_step=2) as watcher:
        step = f.compiled(lambda x: watcher.record([watcher.tap(x, "x"), x]), mode)
        for i in range(2, 10):
            step(f.array(np.float32([i, 0])))
    run = watcher.history()
    assert (run.steps.tolist(), run.dropped) == ([3, 6, 9], 0)
    assert run["grad/1"].max_abs.tolist() == [3, 6, 9]


@pytest.mark.parametrize("asks_each_step", [False, True])
def test_the_skips_of_a_scaler_of_ones_own_are_counted(f, asks_each_step):
    watcher = probe.Probe()
    for value, scale in zip([1, np.inf, np.inf, 1, np.nan, 1], [8, 8, 4, 2, 2, 2], strict=True):
        watcher.record([f.array(np.float32(value))], loss_scale=scale)
        if asks_each_step:
            watcher.history(), watcher.logs()
    assert (~watcher.history().applied).sum() == watcher.logs()["skipped_steps"] == 2


@in_every_mode
def test_a_loop_can_be_stopped(f, mode):
    watcher = probe.Probe(stop_on_error=True)
    step, weights = f.compiled(step_of(f, watcher), mode), first_weights(f)
    with pytest.raises(probe.NumericsError) as caught:
        for index in range(100):
            weights = step(weights, f.array(X if index < 5 else X * np.nan))[0]
    assert caught.value.findings[0].step == 5
    assert 5 < len(watcher.history().steps) <= 16


def test_one_call_of_more_steps_than_the_ring_holds_loses_none(f):
    watcher = probe.Probe()
    record = lambda i: watcher.record([f.cast(i, "float32")] * 3)  # noqa: E731
    f.compiled(lambda: f.loop(20_000, record), "jit")()
    run = watcher.history()
    assert (run["grad/2"].max_abs.tolist(), run.dropped) == (list(range(20_000)), 0)


@pytest.mark.parametrize("f", ["tensorflow", "jax"], indirect=True)  # PyTorch: on_torch/launches.py
def test_record_adds_one_call_to_a_step_and_no_transfer(f):
    def costly(watcher):
        text = f.hlo(step_of(f, watcher, taps=False), first_weights(f), f.array(X))
        kinds = r"(custom-call|outfeed|infeed|send|recv|copy-start)\("
        return collections.Counter(re.findall(kinds, text))

    watcher = probe.Probe()
    assert costly(watcher) - costly(None) == {"custom-call": 1}


def test_steps_and_logs_never_wait_for_the_device(f, monkeypatch):
    watcher = probe.Probe()
    step, arguments = f.compiled(step_of(f, watcher), "jit"), (first_weights(f), f.array(X))
    step(*arguments)
    for ring in watcher._instrument.recorder.rings.values():
        monkeypatch.setattr(ring, "wait", lambda: pytest.fail("it waited for the device"))
    for _ in range(20):
        step(*arguments)
    watcher.logs()
    monkeypatch.undo()
    assert len(watcher.history().steps) == 21


CRASHING = """
import sys, time, numpy as np, probe
from tests.guarantees.frameworks import FRAMEWORKS
f, ending = FRAMEWORKS[sys.argv[1]](), sys.argv[2]
watcher = probe.Probe(logdir=sys.argv[3])
step = f.compiled(lambda x: watcher.record([f.tanh(x @ x)]), "jit")
for _ in range(500):
    step(f.array(np.ones((64, 64), np.float32)))
if ending == "exception":
    raise ValueError
print("done", flush=True)
time.sleep(600)
"""


@pytest.mark.parametrize("ending", ["exception", "kill"])
@pytest.mark.parametrize("name", FRAMEWORKS)
def test_nothing_is_lost_in_a_crash(name, ending, tmp_path):
    command = [sys.executable, "-c", CRASHING, name, ending, tmp_path]
    child = subprocess.Popen(command, env=environment(), stdout=subprocess.PIPE)
    try:
        if ending == "exception":
            assert child.wait(300) == 1
        else:
            assert child.stdout.readline() == b"done\n"
            deadline = time.monotonic() + 60
            while len(probe.load(tmp_path).steps) < 500:  # nobody asks the child to write
                assert time.monotonic() < deadline
                time.sleep(0.1)
    finally:
        child.send_signal(signal.SIGKILL)
        child.communicate()
    assert probe.load(tmp_path)["grad/0"].size.tolist() == [64 * 64] * 500
