"""The benchmark runs and reports. No time is judged here."""

import json
import subprocess
import sys
from pathlib import Path


def test_a_peer_that_does_not_work_gets_words_instead_of_a_time(tmp_path):
    flags = "--quick --only steps --modes jit --seconds 0.1 --out"
    command = [sys.executable, "-m", "bench", *flags.split(), tmp_path]
    printed = subprocess.check_output(command, text=True, cwd=Path(__file__).parents[1])
    rows = {row["name"]: row for row in json.loads((tmp_path / "results.json").read_text())["rows"]}
    assert rows["check_numerics"]["note"] == "silently does nothing"
    assert rows["enable_check_numerics"]["note"].startswith("fails")
    assert rows["check_numerics"]["figure"] is None
    value, low, high = rows["probe"]["figure"]
    assert low <= value <= high
    assert all(name in printed for name in rows)
    assert (tmp_path / "results.png").read_bytes().startswith(b"\x89PNG")
