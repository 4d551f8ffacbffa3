import shutil
from pathlib import Path

import numpy as np
import pytest

import probe
from probe._findings.finding import is_about_the_log
from tests import reference
from tests.processes import python

pytestmark = pytest.mark.filterwarnings("error:probe")
SAVED = Path(__file__).parent / "saved"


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


@pytest.mark.parametrize("version", [1, 2])
def test_a_saved_run_of_each_format_opens_whole_without_tensorflow(version):
    saved = SAVED / f"v{version}"
    run = probe.load(saved)
    assert (run.steps.tolist(), run.loss.tolist()) == ([10, 11, 12], [3, 2, 1])
    assert (run.loss_scale.tolist(), run.applied.tolist()) == ([8, 8, 4], [True, False, True])
    assert run.names == ["act/h", "act_grad/h", "grad/w", "grad/層", "grad/unused"]
    assert run["grad/unused"].present.tolist() == [False] * 3
    for step, middle in enumerate([1e-9, np.inf, 7e4]):
        reference.assert_matches(
            run["grad/w"], np.array([0, middle, -2], "f4"), step=step, has_norm=version > 1
        )
        reference.assert_matches(
            run["grad/層"], np.array([2.0**-24], "f2"), step=step, has_norm=version > 1
        )
    assert "saved-kind" in [finding.kind for finding in run.findings()]
    assert not any(map(is_about_the_log, run.findings()))
    code = f"import sys, probe; print(probe.load({str(saved)!r})); print(*sys.modules)"
    assert "tensorflow" not in python("-c", code).stdout.split()


def test_a_saved_run_of_format_3_keeps_its_errors():
    run = probe.load(SAVED / "v3")
    assert (run.target, run.steps.tolist(), run.names) == ("mxfp4", [0, 1], ["grad/w"])
    history = run["grad/w"]  # [7, 1] is clipped to [6, 1], and [4, 1] is held exactly
    assert history.overflow.tolist() == [1, 0]
    assert history.error == pytest.approx([50**-0.5, 0], rel=1e-5)
    assert np.isnan(probe.load(SAVED / "v2")["grad/w"].error).all()


def test_reusing_a_folder_never_overwrites_and_can_continue_the_steps(tmp_path):
    record(tmp_path)
    record(tmp_path, 2, first_step=probe.load(tmp_path).steps[-1] + 1)
    assert [run.steps.tolist() for run in probe.runs(tmp_path)] == [[0, 1, 2], [3, 4]]
    assert probe.load(tmp_path).steps.tolist() == [0, 1, 2, 3, 4]
    assert probe.load(tmp_path / "run-0000").steps.tolist() == [0, 1, 2]


def test_a_newer_format_or_a_wrong_folder_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="does not exist"):
        probe.load(tmp_path / "typo")
    with pytest.raises(FileNotFoundError, match="holds no probe run"):
        probe.load(tmp_path)
    shutil.copytree(SAVED / "v1", tmp_path / "a")
    with pytest.raises(FileNotFoundError, match=f"try {tmp_path / 'a'}"):
        probe.load(tmp_path)
    path = only_file(tmp_path / "a")
    path.write_bytes(b"PROBERUN\x04\0\0\0")
    with pytest.raises(ValueError, match=r"version 4.*upgrade"):
        probe.load(tmp_path / "a")
    path.write_bytes(b"something else entirely")
    with pytest.raises(ValueError, match="not a probe run"):
        probe.load(tmp_path / "a")


def test_an_unwritable_folder_warns_once_and_loses_nothing(tmp_path):
    (tmp_path / "file").touch()
    with pytest.warns(match="cannot write") as caught:
        watcher = record(tmp_path / "file" / "logs")
    assert (len(caught), len(watcher.history().steps)) == (1, 3)
