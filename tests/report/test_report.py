import json
import os
import pty
import re
import subprocess
import sys

import numpy as np
import pytest
from rich.cells import cell_len

import probe
from probe._cli.main import main
from probe._report.text.report import summary
from probe._run import data_of
from tests.processes import environment, python
from tests.report.names import HOSTILE
from tests.report.runs import write_with_weights
from tests.synthetic import noise, write_run

SOUND = {"grad/w": lambda step: noise(64, seed=step)}


@pytest.fixture
def report(capsys):
    def run(*arguments, status=0):
        assert main(["report", *map(str, arguments)]) == status
        printed = capsys.readouterr()
        return printed.err if status == 2 else printed.out

    return run


def test_findings_come_first_then_the_tensors_most_at_risk(hostile, report, monkeypatch):
    monkeypatch.setenv("COLUMNS", "400")
    text = report(hostile)
    assert text.index("error ") < text.index("warning ") < text.index("Tensors most at risk")
    rows = text.split("Tensors most at risk")[1].splitlines()
    assert rows[3].startswith("grad/</s")
    assert "\x1b" not in text
    assert "\\x1b" in text


@pytest.mark.parametrize("width", [40, 60, 80, 120, 200])
def test_it_fits_the_terminal(hostile, report, monkeypatch, width):
    monkeypatch.setenv("COLUMNS", str(width))
    assert max(map(cell_len, report(hostile).splitlines())) <= width


@pytest.mark.parametrize(("no_colour", "is_coloured"), [("", True), ("1", False)])
def test_a_terminal_gets_colour(hostile, no_colour, is_coloured):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "probe", "report", hostile]
    with subprocess.Popen(
        command, stdout=theirs, env=environment(TERM="xterm", NO_COLOR=no_colour)
    ):
        os.close(theirs)
        text = b""
        while b"error" not in text:
            text += os.read(ours, 1 << 16)
    os.close(ours)
    assert (b"\x1b[1;31merror" in text) == is_coloured


def test_json_is_strict_and_complete(hostile, report):
    fields = json.loads(report(hostile, "--json"), parse_constant=pytest.fail)
    run = probe.load(hostile)
    assert [probe.Finding(**finding) for finding in fields["findings"]] == list(run.findings())
    assert {tensor["name"] for tensor in fields["tensors"]} == set(run.names)
    worst = fields["tensors"][0]
    assert (worst["name"], worst["nans"], worst["first_nonfinite_step"]) == (HOSTILE[0], 10, 30)


def test_fail_on(hostile, tmp_path, report):
    write_run(tmp_path / "healthy", SOUND, steps=5)
    write_run(tmp_path / "warned", {**SOUND, "grad/unused": None}, steps=5)
    assert "No numerical problem found." in report(tmp_path / "healthy", "--fail-on", "warning")
    report(tmp_path / "warned", "--fail-on", "error")
    report(tmp_path / "warned", "--fail-on", "warning", status=1)
    report(hostile, "--fail-on", "error", "--json", status=1)
    report(hostile, "--fail-on", "warning", status=1)


def test_choosing_among_runs(tmp_path, report):
    write_run(tmp_path, SOUND, steps=3, label="generator")
    write_run(tmp_path, SOUND, steps=5, label="critic")
    text = report(tmp_path)
    assert "run 1 of the 2" in text
    assert "0 (generator, 3 steps)" in text
    for choice in ("0", "generator", "run-0000"):
        assert json.loads(report(tmp_path, "--run", choice, "--json"))["steps"] == 3
    assert "there is no run '2'" in report(tmp_path, "--run", 2, status=2)


def test_the_table_is_cut_short_unless_all_is_asked_for(tmp_path, report):
    write_run(tmp_path, {f"grad/{n}": SOUND["grad/w"] for n in range(30)}, steps=2)
    assert (report(tmp_path).count("grad/"), report(tmp_path, "--all").count("grad/")) == (12, 30)


@pytest.mark.parametrize(
    ("tensors", "steps"), [({}, 0), ({}, 3), ({"grad/w": None}, 0), (SOUND, 1)]
)
@pytest.mark.filterwarnings("error")
def test_next_to_nothing_recorded(tmp_path, report, tensors, steps, monkeypatch):
    monkeypatch.setenv("COLUMNS", "100")  # the width of a summary
    run = write_run(tmp_path / "run", tensors, steps=steps)
    outputs = ["--html", tmp_path / "page.html", "--tensorboard", tmp_path / "events"]
    assert json.loads(report(tmp_path / "run", "--json", *outputs))["steps"] == steps
    assert report(tmp_path / "run").startswith(summary(data_of(run)))
    assert ("No step was recorded." in summary(data_of(run))) == (steps == 0)


def test_bad_paths(hostile, tmp_path, report):
    assert "holds no probe run" in report(tmp_path, status=2)
    assert "is a folder" in report(hostile, "--html", tmp_path, status=2)


def test_neither_command_imports_tensorflow(hostile, tmp_path):
    script = """
import sys
from probe._cli.main import main
assert main(["report", sys.argv[1], "--html", "page.html", "--tensorboard", "events"]) == 0
assert main(["compare", sys.argv[1], sys.argv[1]]) == 0
assert not {"tensorflow", "keras"} & set(sys.modules)
"""
    assert "agree" in python("-c", script, hostile, cwd=tmp_path).stdout


@pytest.mark.parametrize("width", [40, 80, 200])
def test_a_printed_run_fits_the_terminal(hostile, transformer, monkeypatch, width):
    monkeypatch.setenv("COLUMNS", str(width))
    for logdir in (hostile, transformer):
        lines = str(probe.load(logdir)).splitlines()
        assert max(map(cell_len, lines)) <= width
        assert width < 80 or len(lines) <= 24


def test_a_printed_run_shows_the_rows_that_matter(broken, transformer, tmp_path):
    def rows(run):
        return re.findall(r"^(?:act|grad|weight|update|optimizer)/\S+", str(run), re.MULTILINE)

    assert rows(probe.load(broken))[:2] == ["act/hidden", "act/first"]
    assert "non-finite (error)" in str(probe.load(broken))
    assert not any(row.endswith("key/bias") for row in rows(probe.load(transformer)))
    assert rows(write_with_weights(tmp_path))[0].startswith(("grad/", "weight/"))


def test_pandas_has_norms_and_ratios(tmp_path):
    run, steps = write_with_weights(tmp_path), np.arange(1, 7)
    table = run.to_pandas(["update/m/a/kernel", "grad/m/a/kernel"]).set_index("name")
    update, gradient = table.loc["update/m/a/kernel"], table.loc["grad/m/a/kernel"]
    np.testing.assert_allclose(update["update_ratio"], steps / 100, rtol=1e-5)
    np.testing.assert_allclose(update["grad_norm"], 5 * steps, rtol=1e-5)
    np.testing.assert_allclose(gradient["norm"], 24 * steps, rtol=1e-5)
    assert gradient["update_ratio"].isna().all()
    assert list(run.to_pandas([])) == list(run.to_pandas())
