import os
import signal
import sys

import pytest

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ.setdefault("PROBE_RAISE", "1")
os.environ.setdefault("MPLBACKEND", "Agg")
# A background job starts with Ctrl-C ignored, and would pass that on to the processes under test.
signal.signal(signal.SIGINT, signal.default_int_handler)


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


@pytest.fixture(autouse=True)
def fail_on_a_warning_that_was_made_an_error(caplog):
    """Under `filterwarnings("error:probe")` probe logs its warning, so as not to end training."""
    yield
    records = caplog.get_records("call")
    assert [r.getMessage() for r in records if (r.name, r.funcName) == ("probe", "warn")] == []
