"""Prints, as a CMake list, the TensorFlow to build the op against; nothing if there is none.

The user's own TensorFlow comes first, though an isolated build hides it.
"""

import os
import subprocess
import sys

_DESCRIBE = """
import os, tensorflow as tf
folder, library = tf.sysconfig.get_link_flags()
print(
    ".".join(tf.__version__.split(".")[:2]),
    tf.sysconfig.get_include(),
    os.path.join(folder[2:], library.removeprefix("-l:")),
    *(flag for flag in tf.sysconfig.get_compile_flags() if flag.startswith("-D")),
    sep=";",
)
"""


def python_with_tensorflow() -> list[str] | None:
    # pip isolates a build through PYTHONPATH, which -E ignores; uv uses another interpreter.
    candidates = [[sys.executable, "-E"]]
    if active := os.environ.get("VIRTUAL_ENV"):
        candidates.append([os.path.join(active, "bin", "python"), "-E"])
    candidates.append([sys.executable])
    check = "import importlib.util as u; exit(not u.find_spec('tensorflow').origin)"
    for python in candidates:
        if os.path.exists(python[0]) and _run(python, check).returncode == 0:
            return python
    return None


def _run(python: list[str], code: str) -> subprocess.CompletedProcess[str]:
    environment = {k: v for k, v in os.environ.items() if k != "PYTHONNOUSERSITE"}
    return subprocess.run([*python, "-c", code], capture_output=True, text=True, env=environment)


if __name__ == "__main__" and sys.platform == "linux" and (python := python_with_tensorflow()):
    print(*_run(python, _DESCRIBE).stdout.splitlines()[-1:])
