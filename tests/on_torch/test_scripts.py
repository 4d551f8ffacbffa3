"""`probe run` on PyTorch scripts, alone and under torchrun, and the launch on a GPU."""

import numpy as np
import pytest

import probe
from tests import reference
from tests.cuda.tools import require_stand_in
from tests.processes import python
from tests.stand_in_gpu import build


def recorded(folder, flags, *script, **environment):
    command = ["-m", "probe", "run", "--logdir", folder / "runs", *flags.split(), *script, folder]
    done = python(*command, **environment)
    assert "Warning" not in done.stderr, done.stderr
    return probe.runs(folder / "runs")


def assert_last_step(run, file):
    truth = np.load(file)
    for name in (name for name in truth if "/" in name):
        reference.assert_matches(run[name], truth[name], run.target, step=-1)
    squares = sum(np.square(truth[name], dtype=float).sum() for name in truth if "grad/" in name)
    norm = run.to_pandas()["grad_norm"].iloc[-1]
    assert norm * run.loss_scale[-1] == pytest.approx(squares**0.5, rel=1e-4)
    assert run.loss[-1] == pytest.approx(truth["loss"], rel=1e-5)
    return truth


def test_gradients_are_seen_before_anything_changes_them(tmp_path):
    *runs, maker, judge = recorded(tmp_path, "--activations", "-m", "tests.on_torch.script")
    for run, name in zip(runs, ["clipped", "fused", "closure", "compiled"], strict=True):
        scales = assert_last_step(run, tmp_path / f"{name}.npz")["scales"]
        assert run.loss_scale.tolist() == scales.tolist()
        assert run.applied[:-1].tolist() == (scales[1:] == scales[:-1]).tolist()
        assert run.applied.all() == (scales[0] == 1)
        assert run["act/blocks.0.up"].size.tolist() == [640] * 8
        assert [n for n in run.names if "act/" in n] == [n for n in runs[0].names if "act/" in n]
    assert (maker["act/0"].size.tolist(), judge["act/0"].size.tolist()) == ([15] * 8, [5] * 8)


def test_two_ranks_count_each_value_once(tmp_path):
    launch = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    script = [*launch.split(), "-m", "tests.on_torch.ranks"]
    runs = recorded(tmp_path, "--activations --weights", *script, GLOO_SOCKET_IFNAME="lo")
    for run, name in zip(runs, ["copies", "sharded"], strict=True):
        assert (run.replicas, run.steps.tolist()) == ([0, 1], [0, 1, 2])
        assert_last_step(run, tmp_path / f"{name}.npz")
        assert run["act/head"].size.tolist() == run["act_grad/head"].size.tolist() == [640] * 3
        assert not [finding for finding in run.findings() if finding.severity != "note"]


def test_keras_and_the_scaler(tmp_path):
    (run,) = recorded(tmp_path, "", "-m", "tests.on_torch.keras_script", KERAS_BACKEND="torch")
    assert run.loss_scale[-1] > 2.0**35
    assert run.applied.sum() == np.load(tmp_path / "iterations.npy")


def test_explain_is_refused_in_one_line():
    script = "import torch; torch.optim.SGD([torch.ones(1)]); print('trained')"
    done = python("-m", "probe", "run", "--explain", "-c", script, check=False)
    refusal = "probe run: --explain works only with TensorFlow for now, not with torch\n"
    assert (done.returncode, done.stdout, done.stderr) == (1, "", refusal)


def test_a_step_is_one_launch_on_the_current_stream():
    require_stand_in()
    assert python("-m", "tests.on_torch.launches", build.driver()).stdout == "passed\n"
