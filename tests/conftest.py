import gc
import os
import signal
import sys

import pytest

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ.setdefault("PROBE_RAISE", "1")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
os.environ.setdefault("MPLBACKEND", "Agg")
# Threads that spin while they wait would take the other worker's core.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# A background job starts with Ctrl-C ignored, and would pass that on to the processes under test.
signal.signal(signal.SIGINT, signal.default_int_handler)
# A worker holds millions of objects, most of them in old graphs, and would walk them too often.
gc.set_threshold(50_000, 10, 10)

# They go first, so that neither worker is left alone with one at the end.
LONGEST_FILES = (
    "tests/attach/test_unaided.py",
    "tests/stand_in_gpu/test_frameworks.py",
    "tests/cuda/test_emulated.py",
    "tests/explain/",
    "tests/cli/test_run",
    "tests/guarantees/test_keras.py",
    "tests/on_torch/test_scripts.py",
    "tests/attach/",
    "bench/",
)


def pytest_configure(config):
    config.option.loadscopereorder = False  # xdist would put the files with the most tests first


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: not item.nodeid.startswith(LONGEST_FILES))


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
