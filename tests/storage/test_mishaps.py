"""Writing goes on whatever happens to the disk, and what is lost is counted."""

import contextlib
import gc
import os
import resource
import shutil

import pytest

import probe
from probe._storage import sources
from probe._storage.folder import RunFolder
from tests.storage.logs import Log, assert_never_misread, file_in, kinds

pytestmark = pytest.mark.filterwarnings("ignore:probe")


@contextlib.contextmanager
def no_file_larger_than(size):
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, usual[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)


def assert_whole(run, steps):
    assert_never_misread(run)
    assert run["grad/a"].max_abs.tolist() == list(range(1, steps + 1))
    assert (run.dropped, run.damage, kinds(run)) == (0, [], [])


def replace_with_copy(path):
    shutil.copy(path, path.with_name("copy"))
    path.with_name("copy").replace(path)


def take_its_name(logdir):
    shutil.rmtree(logdir)
    Log(logdir, label="other").train(1).close()


REMOVALS = {
    "file deleted": lambda logdir: file_in(logdir).unlink(),
    "file renamed": lambda logdir: file_in(logdir).rename(logdir / "moved"),
    "folder deleted": shutil.rmtree,
    "folder renamed": lambda logdir: logdir.rename(logdir.with_name("moved")),
    "name taken by another run": take_its_name,
}
CUTS = {
    "emptied": lambda logdir: os.truncate(file_in(logdir), 0),
    "cut short": lambda logdir: os.truncate(file_in(logdir), file_in(logdir).stat().st_size - 900),
    "overwritten": lambda logdir: file_in(logdir).write_text("something else"),
}


@pytest.mark.parametrize("mishap", REMOVALS)
def test_an_open_log_is_put_back_whole(tmp_path, mishap):
    logdir = tmp_path / "logs"
    log = Log(logdir).train(5)
    earlier = log.history()
    REMOVALS[mishap](logdir)
    log.train(5).close()
    assert_whole(probe.load(logdir), 10)
    assert_whole(log.history(), 10)
    assert_whole(earlier, 5)
    assert [len(run.steps) for run in probe.runs(logdir)[:-1]] == [1] * ("taken" in mishap)


@pytest.mark.parametrize(
    ("mishap", "closed"), [*((m, False) for m in CUTS), *((m, True) for m in REMOVALS | CUTS)]
)
def test_what_cannot_be_put_back_is_counted(tmp_path, mishap, closed):
    logdir = tmp_path / "logs"
    log = Log(logdir).train(10)
    if closed:
        log.close()
    (REMOVALS | CUTS)[mishap](logdir)
    before = log.history()
    assert len(before.steps) + before.dropped == 10
    log.train(5).close()
    for run in (probe.load(logdir), log.history()):
        assert_never_misread(run)
        assert run.steps[-5:].tolist() == list(range(10, 15))
        assert run.dropped == 15 - len(run.steps) > 0
        assert kinds(run) == ["damaged-log"]


@pytest.mark.parametrize("closed", [False, True])
def test_a_copy_in_its_place_is_written_on(tmp_path, closed):
    log = Log(tmp_path).train(3)
    if closed:
        log.close()
    replace_with_copy(file_in(tmp_path))
    log.train(3).close()
    (run,) = probe.runs(tmp_path)
    assert_whole(run, 6)


@pytest.mark.parametrize("room", [0, 10])
def test_a_full_disk_is_admitted_at_once_and_made_good_later(tmp_path, room):
    log = Log(tmp_path).train(2)
    with no_file_larger_than(file_in(tmp_path).stat().st_size + room):
        with pytest.warns(match="cannot write") as caught:
            log.train(3).close()
        assert len(caught) == 1
        run = probe.load(tmp_path)
        assert (len(run.steps), run.dropped) == (2, 3)
        assert kinds(run) == ["damaged-log", "unfinished-run"]
        assert (len(log.history().steps), kinds(log.history())) == (5, ["unfinished-run"])
    log.train(1).close()
    assert_whole(probe.load(tmp_path), 6)


def test_with_no_room_anywhere_the_gap_is_counted(tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "_MEMORY_BYTES", -1)
    with no_file_larger_than(0):
        log = Log(tmp_path).train(3)
    log.train(2).close()
    for run in (probe.load(tmp_path), log.history()):
        assert_never_misread(run)
        assert (run.steps.tolist(), run.dropped) == ([3, 4], 3)


def test_replicas_share_a_folder_that_could_not_be_made_at_first(tmp_path):
    (tmp_path / "file").touch()
    folder = RunFolder(tmp_path / "file" / "logs")
    logs = [Log(folder, replica=i, replicas=2).train(3) for i in range(2)]
    (tmp_path / "file").unlink()
    for log in logs:
        log.close()
    (run,) = probe.runs(folder.logdir)
    assert run["grad/a"].size.tolist() == [2] * 3
    assert_whole(run, 3)


def test_without_a_logdir_a_long_history_leaves_memory(monkeypatch):
    monkeypatch.setattr(sources, "_MEMORY_BYTES", 300)
    log = Log(None).train(20).close()
    (scratch,) = log.writer._sink.parts
    assert len(scratch._memory) < scratch.size / 4
    run = log.history()
    del log, scratch
    assert_whole(run, 20)


def test_closed_logs_and_their_runs_hold_no_descriptor(tmp_path):
    gc.collect()
    before, kept = len(os.listdir("/proc/self/fd")), []
    for _ in range(5):
        log = Log(tmp_path).train(1)
        kept += [log.history(), log.close().train(1).close().history(), probe.load(tmp_path)]
        log.writer.add_findings([])
        log.writer.flush()
    assert_whole(kept[0], 1)
    assert_whole(kept[1], 2)
    assert_whole(probe.load(tmp_path), 2)
    assert len(os.listdir("/proc/self/fd")) <= before


def test_a_run_never_reads_the_log_that_has_replaced_its_own(tmp_path):
    Log(tmp_path).train(1).close()
    run = probe.load(tmp_path)
    take_its_name(tmp_path)
    with pytest.raises(FileNotFoundError, match="has been replaced"):
        run["grad/a"]
