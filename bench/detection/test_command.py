"""The benchmark runs, and judges a case."""

from bench.detection.__main__ import main
from tests.cases.case import seeded


def test_a_planted_fault_and_its_healthy_twin(capsys):
    with seeded():  # which puts the policy back
        main(["--seed", "0", "--cases", "1", "--fault", "NaN in a batch"])
    printed = capsys.readouterr().out
    assert [line.split() for line in printed.splitlines() if line.startswith("all")] == [
        ["all", "1", "1", "0", "1", "of", "1"]
    ]
    assert "Healthy runs: 1. With an error: 0; a warning: 0" in printed
