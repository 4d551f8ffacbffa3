import pytest

import probe
from tests.processes import ROOT, python


@pytest.mark.parametrize(
    ("name", "tensors", "replicas"), [("tape", 6, [0]), ("fit", 8, [0]), ("replicas", 2, [0, 1])]
)
def test_example_records_a_healthy_run(name, tensors, replicas, tmp_path):
    done = python(ROOT / "examples" / f"{name}.py", cwd=tmp_path)
    run = probe.load(tmp_path / "runs" / name)
    assert (len(run.steps), len(run.names), run.replicas) == (50, tensors, replicas)
    assert not [finding for finding in run.findings() if finding.severity == "error"]
    assert "50 steps" in done.stdout


def test_the_flax_transformer_learns_and_its_run_is_reported(tmp_path):
    python(ROOT / "examples" / "flax_transformer.py", cwd=tmp_path)
    run = probe.load(tmp_path / "runs" / "flax_transformer")
    assert (run.steps.tolist(), len(run.names)) == (list(range(50)), 30)
    assert all((run[name].size > 0).all() for name in run.names)
    assert run.loss[-1] < run.loss[0] / 2
    report = python("-m", "probe", "report", "runs/flax_transformer", cwd=tmp_path).stdout
    assert "act_grad/block0" in report
    assert "No numerical problem found" in report
