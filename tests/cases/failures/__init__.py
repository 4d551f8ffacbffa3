"""Failures from public bug reports, rebuilt small. `build(fixed)` gives a `Case`.

Causes and culprits are model-labelled, each confirmed by its fixed variant training.
"""

import importlib
import pkgutil

FAILURES = {
    module.name: importlib.import_module(f"{__name__}.{module.name}").build
    for module in pkgutil.iter_modules(__path__)
}
