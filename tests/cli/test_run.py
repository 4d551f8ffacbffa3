from pathlib import Path

import pytest

import probe
from probe._run import data_of
from tests.processes import ROOT, python

DEEPXDE = Path(__file__).with_name("deepxde_script.py")
FIT = """
import os, signal, sys
import keras, numpy as np
model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1, name="only")])
model.compile("sgd", "mse")
x = np.ones((40, 2)) * float(sys.argv[1])
model.fit(x, np.ones(40), batch_size=4, epochs=int(sys.argv[2]), verbose=0)
"""


def probe_run(folder, *arguments):
    return python("-m", "probe", "run", "--logdir", folder / "logs", *arguments, check=False)


def script(folder, code):
    (folder / "script.py").write_text(code)
    return folder / "script.py"


def errors(run):
    return [finding for finding in run.findings() if finding.severity == "error"]


def test_bad_input_is_named(tmp_path):
    done = probe_run(tmp_path, "missing.py")
    assert (done.returncode, done.stderr) == (2, "probe run: cannot find the script missing.py\n")
    assert "every must be at least 1" in probe_run(tmp_path, "--every", "0", __file__).stderr


@pytest.mark.parametrize(
    ("ending", "status", "shown"),
    [("open('/nowhere')", 1, "FileNotFoundError"), ("signal.raise_signal(2)", -2, "Interrupt")],
)
def test_fit_is_recorded_up_to_a_crash_or_ctrl_c(tmp_path, ending, status, shown):
    handler = "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
    done = probe_run(tmp_path, "--activations", script(tmp_path, FIT + handler + ending), 1, 2)
    assert done.returncode == status
    assert shown in done.stderr
    assert "20 steps" in done.stderr
    assert probe.load(tmp_path / "logs")["act/only"].size.tolist() == [4] * 20


def test_a_scaled_target_ends_with_the_layers_ranked(tmp_path):
    flags = "--target", "float8_e4m3fn", "--scale", "max", "--activations"
    done = probe_run(tmp_path, *flags, script(tmp_path, FIT), 1, 2)
    assert "Layers by their error in float8_e4m3fn with scale=max" in done.stderr
    run = probe.load(tmp_path / "logs")
    assert run.target == "float8_e4m3fn" and (run["act/only"].error < 0.04).all()


def test_stop_on_error(tmp_path):
    done = probe_run(tmp_path, "--stop-on-error", script(tmp_path, FIT), "nan", 100)
    assert done.returncode == 1
    assert "stopped by --stop-on-error" in done.stderr
    assert "Traceback" not in done.stderr
    assert len(probe.load(tmp_path / "logs").steps) < 40


LATE_AND_ELSEWHERE = """
import atexit, multiprocessing, threading

def train(name, steps=3):
    import keras
    weight, optimizer = keras.Variable([1.0]), keras.optimizers.SGD(name=name)
    for _ in range(steps):
        optimizer.apply([weight * 1], [weight])

def after_the_main_thread():
    threading.main_thread().join()
    train("thread")

if __name__ == "__main__":
    atexit.register(train, "at_exit")
    for method in ("fork", "spawn"):
        child = multiprocessing.get_context(method).Process(target=train, args=[method])
        child.start(), child.join()
    train("main")
    threading.Thread(target=after_the_main_thread).start()
"""


def test_children_threads_and_exit_handlers_are_recorded(tmp_path):
    done = probe_run(tmp_path, script(tmp_path, LATE_AND_ELSEWHERE))
    runs = probe.runs(tmp_path / "logs")
    assert [run.label for run in runs] == ["fork", "spawn", "main", "thread", "at_exit"]
    assert all(len(run.steps) == 3 and not run.findings() for run in runs)
    assert (done.returncode, done.stderr.count("probe: in child process")) == (0, 2)
    assert "recorded 2 runs.\n" in done.stderr


def test_a_gan_has_a_run_for_each_optimizer(tmp_path):
    assert probe_run(tmp_path, ROOT / "examples" / "gan.py").returncode == 0
    runs = probe.runs(tmp_path / "logs")
    for run, name in zip(runs, ("critic", "generator"), strict=True):
        assert (run.label, len(run.steps), run.loss_scale[0]) == (f"{name}_adam", 50, 2**15)
        assert all(tensor.startswith(f"grad/{name}/") for tensor in run.names)
        assert 0.1 < run.loss[0] < 5  # not scaled


SWEEP = """
import keras, numpy as np, tensorflow as tf
keras.mixed_precision.set_global_policy("mixed_float16")
for name, size in (("first", 1e6), ("healthy", 1), ("last", 1e6)):
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1, name=name)])
    model.compile("sgd", "mse", auto_scale_loss=False)
    x, y = np.full((4, 2), size, "float32"), np.ones((4, 1), "float32")
    if name == "first":
        model.optimizer.build(model.trainable_variables)
        tf.function(model.train_step)((x, y))
    else:
        model.fit(x, y, verbose=0)
"""


def test_each_run_is_explained_by_its_own_step(tmp_path):
    assert probe_run(tmp_path, "--explain", script(tmp_path, SWEEP)).returncode == 0
    first, healthy, last = (data_of(run).saved_findings() for run in probe.runs(tmp_path / "logs"))
    assert "/first," in first[0].where
    assert "/last," in last[0].where
    assert not healthy


def test_deepxde_is_healthy_at_655(tmp_path):
    assert probe_run(tmp_path, "--explain", DEEPXDE, 655).returncode == 0
    run = probe.load(tmp_path / "logs")
    assert (len(run.steps), errors(run)) == (30, [])
    assert run.loss[-1] < 0.1


@pytest.mark.parametrize(("flags", "words"), [([], "zero"), (["--explain"], "65,600")])
def test_deepxde_is_told_what_breaks_at_656(tmp_path, flags, words):
    done = probe_run(tmp_path, *flags, DEEPXDE, 656)
    run = probe.load(tmp_path / "logs")
    assert (done.returncode, len(run.steps)) == (0, 1)  # DeepXDE stops at a NaN loss
    assert any(words in finding.message for finding in errors(run))
    assert words in done.stderr
