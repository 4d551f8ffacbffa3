from pathlib import Path

from tests.processes import python


def test_every_replica_takes_the_same_decision_from_all_gradients():
    assert "Warning: probe" not in python(Path(__file__).with_name("replicas_script.py")).stderr
