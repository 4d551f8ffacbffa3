import os
import sys

import pytest

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ.setdefault("MPLBACKEND", "Agg")


@pytest.fixture(autouse=True)
def float32_policy_afterwards():
    yield
    for name in ("keras", "tf_keras"):
        if name in sys.modules:
            sys.modules[name].mixed_precision.set_global_policy("float32")
