"""Finding the compiled libraries."""

from __future__ import annotations

import functools
import importlib.machinery
import importlib.util
import sys
from pathlib import Path
from types import ModuleType

REBUILD = "pip install --force-reinstall --no-deps --no-cache-dir PATH_OR_GIT_URL_OF_PROBE"


def library_path(name: str) -> Path | None:
    """The compiled file of this name, or None if it was not built."""
    # Inside a checkout the source folder hides the installed package, which has the binaries.
    packages = [Path(__file__).parents[1], *(Path(entry, "probe") for entry in sys.path)]
    for package in packages:
        if any(package.glob("_lib/_core.*")):
            path = package / "_lib" / name
            return path if path.exists() else None
    return None


@functools.cache
def load_module(name: str) -> ModuleType:
    """Import a compiled module; ImportError if it was not built or does not load."""
    for suffix in importlib.machinery.EXTENSION_SUFFIXES:
        if path := library_path(name + suffix):
            spec = importlib.util.spec_from_file_location(f"probe._lib.{name}", path)
            assert spec is not None
            assert spec.loader is not None
            module = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
            return module
    raise ImportError(f"probe's compiled module {name} is not built. Install it with: {REBUILD}")
