import json
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import probe
from tests import reference
from tests.processes import python

SCRIPT = Path(__file__).with_name("replicas_script.py")


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


@pytest.fixture(scope="module", params=["mirrored", "two workers"])
def logdir(request, tmp_path_factory):
    folder, settings = tmp_path_factory.mktemp("replicas"), [{}]
    if request.param == "two workers":
        cluster = {"worker": [f"127.0.0.1:{free_port()}" for _ in range(2)]}
        tasks = [{"cluster": cluster, "task": {"type": "worker", "index": i}} for i in range(2)]
        settings = [{"TF_CONFIG": json.dumps(task), "no_proxy": "127.0.0.1"} for task in tasks]
    with ThreadPoolExecutor() as pool:
        for done in pool.map(lambda extra: python(SCRIPT, folder, **extra), settings):
            assert "Warning: probe" not in done.stderr
    return folder


def test_replicas_merge_exactly_and_can_be_told_apart(logdir):
    runs = probe.runs(logdir / "graph") + probe.runs(logdir / "eager")
    assert len(runs) == 3
    for run in runs:
        assert (run.replicas, run.steps.tolist()) == ([0, 1], [0, 1, 2, 3])
        assert run.loss.tolist() == [9, 18, np.inf, 36]
        for step, values in enumerate([(1, 2), (2, 4), (3, np.inf), (4, 8)]):
            for name in ("grad/w", "act_grad/h"):
                reference.assert_matches(run[name], np.repeat(values, 3).astype("f4"), step=step)
        assert [run.replica(r)["grad/w"].infs.sum() for r in run.replicas] == [0, 3]


def test_fit_on_replicas(logdir):
    for folder in logdir.glob("*keras"):
        (run,) = probe.runs(folder)
        assert (run.replicas, run.steps.tolist()) == ([0, 1], [0, 1, 2, 3])
        assert run["act/hidden"].size.tolist() == [64] * 4
        assert run.loss_scale.tolist() == [8] * 4
        assert np.isfinite(run.loss).all()
    assert (logdir / "tf_keras").exists()
