"""probe report --watch."""

import json
import os
import pty
import signal
import subprocess
import sys

import pytest

from probe._cli.main import main
from tests.processes import environment
from tests.storage.logs import Log


def watching(logdir, *flags, stdout=subprocess.PIPE):
    command = [sys.executable, "-m", "probe", "report", logdir, "--watch", *flags]
    return subprocess.Popen(
        command, stdout=stdout, stderr=subprocess.PIPE, env=environment(TERM="xterm"), text=True
    )


def test_it_waits_for_a_run_follows_it_and_ends_with_it(tmp_path):
    with watching(tmp_path, "--json") as watcher:
        assert "waiting for a run" in watcher.stderr.readline()
        log, reports = Log(tmp_path), map(json.loads, watcher.stdout)
        for steps in (2, 4):
            log.train(2)
            assert not next(report for report in reports if report["steps"] == steps)["finished"]
        log.close()
        assert list(reports)[-1]["finished"]
    assert watcher.returncode == 0


def test_a_terminal_is_redrawn_in_place_until_interrupted(tmp_path):
    log, (ours, theirs), shown = Log(tmp_path).train(3), pty.openpty(), b""
    with watching(tmp_path, stdout=theirs) as watcher:
        for wanted in (b"At step 2: loss 1, gradient norm 4.243", b"At step 3"):
            while wanted not in shown:
                shown += os.read(ours, 1 << 16)
            log.train(1)
        watcher.send_signal(signal.SIGINT)
        assert watcher.stderr.read() == ""
    os.close(ours)
    os.close(theirs)
    assert b"\x1b[1A" in shown
    assert watcher.returncode == 130


@pytest.mark.parametrize("flags", [["absent"], [".", "--tensorboard", "events"]])
def test_bad_input(tmp_path, monkeypatch, capsys, flags):
    monkeypatch.chdir(tmp_path)
    assert main(["report", *flags, "--watch"]) == 2
    assert len(capsys.readouterr().err.splitlines()) == 1
