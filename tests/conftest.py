import os
import sys

import pytest

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ.setdefault("PROBE_RAISE", "1")
os.environ.setdefault("MPLBACKEND", "Agg")


@pytest.fixture(autouse=True)
def leave_no_global_state():
    pipeline = sys.modules.get("probe._recording.pipeline")
    already_open = set(pipeline.unfinished) if pipeline else set()
    yield
    if pipeline := sys.modules.get("probe._recording.pipeline"):
        for opened in pipeline.unfinished - already_open:
            opened.close()
    for name in ("keras", "tf_keras"):
        if name in sys.modules:
            sys.modules[name].mixed_precision.set_global_policy("float32")
