"""What the commands and reports say of a run that is not whole, and of bad paths and choices."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import probe
from probe._cli.main import main
from probe._recording.options import check_options
from probe._report.text.report import summary
from probe._run import data_of
from tests.storage.logs import Log, file_in

ERROR = vars(probe.Finding("error", "overflow", "", "Saved.", ""))


def damage(logdir):
    Log(logdir).train(3).close()
    file_in(logdir).write_bytes(file_in(logdir).read_bytes().replace(b"CHNK", b"JUNK", 1))


def drop(logdir):
    log = Log(logdir).train(3)
    log.writer.add_dropped(7)
    log.close()


FLAWS = {
    "empty-run": (lambda logdir: Log(logdir).close(), "empty", 1),
    "damaged-log": (damage, "damaged", 1),
    "unfinished-run": (lambda logdir: Log(logdir).train(3), "unfinished", 0),
    "missing-replica": (lambda logdir: Log(logdir, replicas=2).train(3).close(), "missing 1", 0),
    "dropped-steps": (drop, "lacks 7 steps", 0),
}


def report(capsys, *arguments):
    status = main(["report", *map(str, arguments)])
    return status, *capsys.readouterr()


@pytest.mark.filterwarnings("ignore:probe")
@pytest.mark.parametrize("kind", FLAWS)
def test_every_report_says_first_that_the_run_is_not_whole(tmp_path, capsys, kind):
    make, words, failure = FLAWS[kind]
    Log(tmp_path).train(1).close()
    make(tmp_path)
    run, page = probe.load(tmp_path), tmp_path / "page.html"
    status, text, _ = report(capsys, tmp_path, "--fail-on", "error")
    assert status == failure
    for said in (text, str(run), str(run.findings()), summary(data_of(run))):
        assert words in said.splitlines()[0]
        assert "No numerical problem" not in said
    fields = json.loads(report(capsys, tmp_path, "--json", *["--html", page] * failure)[1])
    assert [finding["kind"] for finding in fields["findings"]] == [kind]
    assert not failure or re.search("<code>(.*?)</code>", page.read_text())[1] == kind
    main(["compare", str(tmp_path), str(tmp_path)])
    assert re.search(f"{words}|share no step", capsys.readouterr().err)


def test_it_comes_before_an_error_too(tmp_path):
    log = Log(tmp_path).train(1)
    log.writer.add_findings([ERROR])
    log.writer.flush()
    assert [f.kind for f in probe.load(tmp_path).findings()] == ["unfinished-run", "overflow"]
    assert [f.kind for f in log.history().findings()] == ["overflow"]


def test_a_newest_run_with_no_file_is_not_passed_over(tmp_path, capsys):
    Log(tmp_path).train(1).close()
    (tmp_path / "run-0001").mkdir()
    for folder in (tmp_path, tmp_path / "run-0001"):
        assert report(capsys, folder, "--fail-on", "error")[0] == 1


def test_a_runs_number_is_that_of_its_folder(tmp_path, capsys):
    for steps in (1, 2, 3):
        Log(tmp_path).train(steps).close()
    shutil.rmtree(tmp_path / "run-0000")
    fields = json.loads(report(capsys, tmp_path, "--json", "--run", 1)[1])
    assert (fields["run"], fields["steps"]) == (1, 2)
    assert "This is run 2 of the 2 here" in report(capsys, tmp_path)[1]
    refusal = "probe report: there is no run '0'. Runs: 1 (2 steps), 2 (3 steps).\n"
    assert report(capsys, tmp_path, "--run", 0) == (2, "", refusal)


@pytest.mark.parametrize(
    ("path", "cause"),
    [("gs://b/x", "URL"), (Path("s3://b/x"), "URL"), ("~no-such-user/x", "no home folder")],
)
def test_a_path_that_is_not_local_is_refused_everywhere(tmp_path, monkeypatch, capsys, path, cause):
    monkeypatch.chdir(tmp_path)
    run = Log(Path("logs")).train(1).close().history()
    calls = [probe.load, probe.runs, run.to_tensorboard, lambda path: probe.compare(run, path)]
    calls += [lambda path: check_options(logdir=path), lambda path: check_options(tensorboard=path)]
    for call in calls:
        with pytest.raises(ValueError, match=cause):
            call(path)
    commands = ["report @", "report logs --html @", "report logs --tensorboard @", "compare logs @"]
    commands += ["demo --logdir @", "run --logdir @ logs", "run --tensorboard @ logs"]
    for command in commands:
        assert main(command.replace("@", str(path)).split()) == 2
        (line,) = capsys.readouterr().err.splitlines()
        assert cause in line
    assert list(Path().iterdir()) == [Path("logs")]


def test_to_pandas_takes_any_collection_of_names():
    run = Log(None).train(2).history()
    for names in (np.array(run.names), iter(run.names), run.to_pandas()["name"].unique()):
        assert run.to_pandas(names).equals(run.to_pandas())
    assert run.to_pandas(np.array([], str)).empty
