import subprocess
from pathlib import Path

import cmake


def test_the_native_core_under_address_and_undefined_behaviour_sanitizers(tmp_path):
    program = Path(cmake.CMAKE_BIN_DIR, "cmake")
    for command in (
        [program, "-S", Path(__file__).parent, "-B", tmp_path],
        [program, "--build", tmp_path],
        [tmp_path / "sanitized"],
    ):
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout == "720 tensors agree\n"
