"""Reading a run's tensors one after another."""

import probe
from tests.processes import python
from tests.synthetic import write_long_run

AT_EXIT = """
import atexit, sys, probe
atexit.register(lambda: print(probe.load(sys.argv[1]).findings()))
"""


def test_a_long_run_can_be_read_while_python_exits(tmp_path):
    write_long_run(tmp_path, steps=2500, tensors=4, overflow_at=1200)
    assert python("-c", AT_EXIT, tmp_path).stdout == f"{probe.load(tmp_path).findings()}\n"
