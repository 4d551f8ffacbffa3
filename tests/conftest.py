import os
import sys

import pytest

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ.setdefault("PROBE_RAISE", "1")
os.environ.setdefault("MPLBACKEND", "Agg")


@pytest.fixture(autouse=True)
def leave_no_global_state():
    session = sys.modules.get("probe._capture.session")
    already_open = set(session._open) if session else set()
    yield
    if session := sys.modules.get("probe._capture.session"):
        for opened in session._open - already_open:
            opened.close()
    for name in ("keras", "tf_keras"):
        if name in sys.modules:
            sys.modules[name].mixed_precision.set_global_policy("float32")
