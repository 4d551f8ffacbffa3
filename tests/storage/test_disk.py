import errno
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import probe
from probe._storage import writer
from tests import reference
from tests.processes import environment, python

pytestmark = pytest.mark.filterwarnings("error:probe")
VERSION_1 = Path(__file__).parent / "saved" / "v1"


def record(logdir, chunks=3, **options):
    """A chunk for each step; step i holds the value i + 1."""
    with probe.Probe(logdir=logdir, **options) as watcher:
        for i in range(chunks):
            watcher.record({"a": np.full(4, i + 1.0), "b": np.ones(2)})
            watcher.history()
    return watcher


def only_file(logdir):
    (path,) = logdir.glob("*/*.probe")
    return path


def test_every_kind_of_data_survives_the_disk(tmp_path):
    rng = np.random.default_rng(0)
    steps = [
        {dtype.name: reference.sample(rng, kind, 3000, dtype) for dtype in reference.SOURCES}
        for kind in reference.KINDS
    ]
    with probe.Probe(logdir=tmp_path, target="float8_e5m2") as watcher:
        for arrays in steps:
            watcher.record(arrays)
    run = probe.load(tmp_path)
    for step, arrays in enumerate(steps):
        for name, x in arrays.items():
            reference.assert_matches(run[f"grad/{name}"], x, run.target, step=step)


def test_a_run_of_format_version_1_opens_whole_without_tensorflow():
    run = probe.load(VERSION_1)
    assert (run.steps.tolist(), run.loss.tolist()) == ([10, 11, 12], [3, 2, 1])
    assert (run.loss_scale.tolist(), run.applied.tolist()) == ([8, 8, 4], [True, False, True])
    assert run.names == ["act/h", "act_grad/h", "grad/w", "grad/層", "grad/unused"]
    assert run["grad/unused"].present.tolist() == [False] * 3
    for step, middle in enumerate([1e-9, np.inf, 7e4]):
        reference.assert_matches(
            run["grad/w"], np.array([0, middle, -2], "f4"), step=step, has_norm=False
        )
        reference.assert_matches(
            run["grad/層"], np.array([2.0**-24], "f2"), step=step, has_norm=False
        )
    assert "saved-kind" in [finding.kind for finding in run.findings()]
    code = f"import sys, probe; print(probe.load({str(VERSION_1)!r})); print(*sys.modules)"
    assert "tensorflow" not in python("-c", code).stdout.split()


def test_reusing_a_folder_never_overwrites_and_can_continue_the_steps(tmp_path):
    record(tmp_path)
    record(tmp_path, 2, first_step=probe.load(tmp_path).steps[-1] + 1)
    assert [run.steps.tolist() for run in probe.runs(tmp_path)] == [[0, 1, 2], [3, 4]]
    assert probe.load(tmp_path).steps.tolist() == [3, 4]
    assert probe.load(tmp_path / "run-0000").steps.tolist() == [0, 1, 2]


def test_a_file_cut_anywhere_keeps_its_whole_chunks(tmp_path, monkeypatch, recwarn):
    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    record(tmp_path)
    path, counts = only_file(tmp_path), []
    whole = path.read_bytes()
    for length in range(len(whole) + 1):
        path.write_bytes(whole[:length])
        run = probe.load(tmp_path)
        counts.append(len(run.steps))
        if "grad/a" in run:
            assert run["grad/a"].max_abs.tolist() == (run.steps + 1).tolist()
    assert counts == sorted(counts)
    assert counts[-2:] == [2, 3]
    assert any("torn" in str(warning.message) for warning in recwarn)


@pytest.mark.filterwarnings("ignore:probe")
def test_any_corrupt_byte_is_reported_and_never_misread(tmp_path, monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    record(tmp_path)
    path = only_file(tmp_path)
    whole = path.read_bytes()
    for at in range(12, len(whole)):
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 0x10]) + whole[at + 1 :])
        run = probe.load(tmp_path)
        assert run.damage
        assert len(run.steps) >= 2
        if "grad/a" in run:
            history = run["grad/a"]
            assert history.present.sum() >= 2
            assert (history.max_abs == run.steps + 1)[history.present].all()


def test_a_newer_format_or_a_wrong_folder_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="does not exist"):
        probe.load(tmp_path / "typo")
    with pytest.raises(FileNotFoundError, match="holds no probe run"):
        probe.load(tmp_path)
    shutil.copytree(VERSION_1, tmp_path / "a")
    with pytest.raises(FileNotFoundError, match=f"try {tmp_path / 'a'}"):
        probe.load(tmp_path)
    path = only_file(tmp_path / "a")
    path.write_bytes(b"PROBERUN\x02\0\0\0")
    with pytest.raises(ValueError, match=r"version 2.*upgrade"):
        probe.load(tmp_path / "a")
    path.write_bytes(b"something else entirely")
    with pytest.raises(ValueError, match="not a probe run"):
        probe.load(tmp_path / "a")


def test_an_unwritable_folder_warns_once_and_loses_nothing(tmp_path):
    (tmp_path / "file").touch()
    with pytest.warns(match="cannot write") as caught:
        watcher = record(tmp_path / "file" / "logs")
    assert (len(caught), len(watcher.history().steps)) == (1, 3)


def test_a_disk_that_fills_warns_once_and_loses_nothing(tmp_path, monkeypatch):
    def half_then_full(descriptor, data, offset):
        real(descriptor, data[: len(data) // 2], offset)
        raise OSError(errno.ENOSPC, "No space left on device")

    real, watcher = os.pwrite, probe.Probe(logdir=tmp_path)
    watcher.record([np.ones(1)])
    watcher.history()
    monkeypatch.setattr(os, "pwrite", half_then_full)
    with pytest.warns(match="No space left") as caught:
        for _ in range(3):
            watcher.record([np.ones(1)])
            run = watcher.history()
    assert (len(caught), run["grad/0"].size.tolist()) == (1, [1] * 4)
    assert probe.load(tmp_path).steps.tolist() == [0]

    monkeypatch.setattr(writer, "_MEMORY_BYTES", 0)  # and now the temporary folder is full too
    watcher.record([np.ones(1)])
    assert (len(watcher.history().steps), watcher.history().dropped) == (4, 1)


def test_without_a_logdir_a_long_history_leaves_memory(monkeypatch):
    monkeypatch.setattr(writer, "_MEMORY_BYTES", 300)
    watcher = record(None, 20)
    memory, spill = watcher._session.recorder.channels[0].writers[0]._sink.parts
    assert memory.size < 600 < spill.size
    run = watcher.history()
    del watcher, memory, spill
    assert run["grad/a"].max_abs.tolist() == list(range(1, 21))


def test_a_live_run_can_be_read_and_survives_kill_9(tmp_path):
    code = f"""
import time, tensorflow as tf, probe
watcher = probe.Probe(logdir={str(tmp_path)!r})
step = tf.function(lambda: watcher.record([tf.ones(3)]))
for _ in range(500):
    step()
print("done", flush=True)
time.sleep(600)
"""
    child = subprocess.Popen([sys.executable, "-c", code], env=environment(), stdout=-1)
    try:
        assert child.stdout.readline() == b"done\n"
        deadline = time.monotonic() + 60
        while len(probe.load(tmp_path).steps) < 500:  # nobody asks the child to write
            assert time.monotonic() < deadline
            time.sleep(0.1)
    finally:
        child.send_signal(signal.SIGKILL)
        child.communicate()
    assert probe.load(tmp_path)["grad/0"].size.tolist() == [3] * 500
