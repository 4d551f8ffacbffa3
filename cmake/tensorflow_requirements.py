"""The TensorFlow to fetch for building the op: none, unless the user is about to install one."""

import os
import re
import sys
from pathlib import Path

from find_tensorflow import python_with_tensorflow

_EXTRA = re.compile(r"\[([\w, ]*,)? *(tensorflow|test) *[],]")
_PACKAGE = re.compile(r"tensorflow([-_]cpu)?(\[[\w,-]*\])?([<>=!~][<>=!~\w.*, ]*)?")


def requirements() -> list[str]:
    setting = os.environ.get("PROBE_TF_OP", "").upper()
    if sys.platform != "linux" or setting in ("OFF", "0"):
        return []
    wanted = asked_for(_installers_arguments()) or ("tensorflow" if setting else None)
    return [wanted] if wanted and python_with_tensorflow() is None else []


def asked_for(arguments: list[str]) -> str | None:
    """The TensorFlow that a command installs, by name or through an extra."""
    for argument in arguments:
        if named := _PACKAGE.fullmatch(argument):
            return argument.replace(named[2] or "", "")
    return "tensorflow" if any(map(_EXTRA.search, arguments)) else None


def _installers_arguments() -> list[str]:
    """pip and uv build before they install anything, and tell a build nothing of the extras."""
    try:
        command = Path(f"/proc/{os.getppid()}/cmdline").read_bytes()
    except OSError:
        return []
    return os.fsdecode(command).split("\0")[1:]
