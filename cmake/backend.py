"""scikit-build-core, plus the build requirements that depend on what this machine already has."""

import os
import sys

import cuda_requirements
from find_tensorflow import python_with_tensorflow
from scikit_build_core import build
from scikit_build_core.build import *  # noqa: F403

Settings = dict[str, str | list[str]] | None


def _missing() -> list[str]:
    missing = cuda_requirements.requirements()
    wants_op = os.environ.get("PROBE_TF_OP", "ON").upper() not in ("OFF", "0")
    if wants_op and sys.platform == "linux" and python_with_tensorflow() is None:
        missing.append("tensorflow")
    return missing


def get_requires_for_build_wheel(config_settings: Settings = None) -> list[str]:
    return build.get_requires_for_build_wheel(config_settings) + _missing()


def get_requires_for_build_editable(config_settings: Settings = None) -> list[str]:
    return build.get_requires_for_build_editable(config_settings) + _missing()
