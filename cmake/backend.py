"""scikit-build-core, plus the build requirements that depend on what this machine already has."""

import cuda_requirements
import tensorflow_requirements
from scikit_build_core import build
from scikit_build_core.build import *  # noqa: F403

Settings = dict[str, str | list[str]] | None


def _missing() -> list[str]:
    return cuda_requirements.requirements() + tensorflow_requirements.requirements()


def get_requires_for_build_wheel(config_settings: Settings = None) -> list[str]:
    return build.get_requires_for_build_wheel(config_settings) + _missing()


def get_requires_for_build_editable(config_settings: Settings = None) -> list[str]:
    return build.get_requires_for_build_editable(config_settings) + _missing()
