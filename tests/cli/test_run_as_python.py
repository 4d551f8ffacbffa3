"""`probe run` against `python`: the same output and the same end, but for the summary."""

import os
import re
import subprocess
import sys
import zipfile

import pytest

from tests.processes import environment

SHOW = """
import __main__, sys
print(sys.argv, sys.path, __name__, globals().get("__file__"), __spec__ and __spec__.name)
print(vars(__main__) is globals(), sys.flags, sys.warnoptions, sys._getframe().f_back is None)
print([name for name in ("numpy", "probe", "json") if name in sys.modules], sys.site_was_customized)
"""
ARGUMENTS = ["--e", "3", "--l", "--v", "-h", "--", "-m", "a b", ""]
STARTS = {
    "script": ["app/show.py"],
    "link": ["link.py"],
    "module": ["-m", "app.show"],
    "package": ["-mapp"],
    "folder": ["app"],
    "zip file": ["app.zip"],
    "code": ["-c", SHOW],
    "standard input": ["-"],
}
ENDINGS = {
    "status": "sys.exit(7)",
    "message": "sys.exit('why')",
    "exception": "def fail(): raise OSError('why')\nfail()",
    "syntax error": "def (",
    "own hook": "sys.excepthook = lambda *_: print('hooked')\n1 / 0",
    "ctrl-c": "signal.signal(2, signal.default_int_handler); signal.raise_signal(2)",
    "killed": "signal.raise_signal(signal.SIGTERM)",
    "closed streams": "print('said'); sys.stdout.close(); sys.stderr = None",
    "late work": "atexit.register(print, 'exit'); threading.Timer(0.01, print, ['thread']).start()",
    "finalizer": "class Last:\n def __del__(self, write=os.write): write(1, b'end')\nlast = Last()",
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scripts")
    for name in ("app", "site"):
        (folder / name).mkdir()
    for name in ("show.py", "__main__.py"):
        (folder / "app" / name).write_text(SHOW)
    (folder / "link.py").symlink_to("app/show.py")
    (folder / "site/sitecustomize.py").write_text("import sys; sys.site_was_customized = True")
    with zipfile.ZipFile(folder / "app.zip", "w") as archive:
        archive.writestr("__main__.py", SHOW)
    return folder


def assert_as_python(folder, command, flags=(), own_flags=()):
    variables = environment()
    variables["PYTHONPATH"] += f"{os.pathsep}{folder / 'site'}"
    plain, watched = (
        subprocess.run(
            [sys.executable, *flags, *prefix, *command],
            input=SHOW,
            capture_output=True,
            text=True,
            cwd=folder,
            env=variables,
        )
        for prefix in ([], ["-m", "probe", "run", *own_flags])
    )
    stderr, summaries = re.subn(r"\nprobe: nothing was recorded.*\n", "", watched.stderr)
    assert (watched.returncode, watched.stdout, stderr) == (
        plain.returncode,
        plain.stdout,
        plain.stderr,
    )
    assert summaries == (plain.returncode != -15)
    return plain


@pytest.mark.parametrize("start", STARTS)
def test_it_starts_as_python_does(folder, start):
    plain = assert_as_python(folder, [*STARTS[start], *ARGUMENTS])
    assert str(ARGUMENTS)[1:] in plain.stdout


def test_each_flag_goes_to_its_owner(folder):
    own_flags = ["--act", "--log", "logs", "--every=2", "--layers", "-", "--"]
    plain = assert_as_python(folder, ["app/show.py"], ["-O", "-W", "error"], own_flags)
    assert "optimize=1" in plain.stdout


@pytest.mark.parametrize("ending", ENDINGS)
def test_it_ends_as_python_does(folder, ending):
    (folder / "end.py").write_text(f"import atexit, os, signal, sys, threading\n{ENDINGS[ending]}")
    plain = assert_as_python(folder, ["end.py"])
    assert plain.returncode or plain.stdout
