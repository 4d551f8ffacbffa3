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
