"""Tries probe in fresh environments: one wheel on several TensorFlows, and the sdist on others.

    python tests/compatibility/matrix.py [python3.10=tensorflow==2.19.* ...]

It needs `build`, and the interpreters that it names on PATH.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
WITH_THE_WHEEL = [f"tensorflow==2.{minor}.*" for minor in (22, 21, 20, 19, 16)]
FROM_SOURCE = [
    "python3.10=tensorflow==2.19.*",
    "python3.12=tensorflow-cpu==2.21.*",
    "python3.13=tensorflow==2.20.*",
]


def run(*command):
    done = subprocess.run(command, capture_output=True, text=True, cwd=tempfile.gettempdir())
    if done.returncode:
        raise RuntimeError(done.stdout[-3000:] + done.stderr[-3000:])
    return done.stdout


def try_one(interpreter, requirement, package):
    with tempfile.TemporaryDirectory() as folder:
        run(interpreter, "-m", "venv", folder)
        python = Path(folder, "bin", "python")
        run(python, "-m", "pip", "install", "--no-compile", requirement)
        before = set(run(python, "-m", "pip", "freeze").split())
        run(python, "-m", "pip", "install", "--no-compile", package)
        if changed := before - set(run(python, "-m", "pip", "freeze").split()):
            raise RuntimeError(f"installing probe replaced {changed}")
        return run(python, HERE / "smoke.py").splitlines()[-1]


def main(chosen):
    failed = False
    with tempfile.TemporaryDirectory() as dist:
        run(
            "env",
            "PROBE_TF_OP=ON",
            sys.executable,
            "-m",
            "build",
            "--outdir",
            dist,
            HERE.parents[1],
        )
        (wheel,), (sdist,) = Path(dist).glob("*.whl"), Path(dist).glob("*.tar.gz")
        trials = [] if chosen else [(sys.executable, each, wheel) for each in WITH_THE_WHEEL]
        trials += [(*each.split("=", 1), sdist) for each in chosen or FROM_SOURCE]
        print("| from | Python | TensorFlow | Keras | eager and graph | jit_compile |")
        for interpreter, requirement, package in trials:
            kind = "wheel" if package is wheel else "sdist"
            try:
                print(f"| {kind} | {try_one(interpreter, requirement, package)} |", flush=True)
            except (RuntimeError, OSError) as error:
                print(f"FAILED: {kind}, {interpreter}, {requirement}\n{error}", flush=True)
                failed = True
    return failed


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
