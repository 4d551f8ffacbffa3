import numpy as np
import pytest

from tests.report.names import HOSTILE
from tests.synthetic import half, noise, write_long_run, write_run


@pytest.fixture(scope="session")
def hostile(tmp_path_factory):
    """A run that fails at step 30 in its first tensor, whose names try to be more than text."""
    folder = tmp_path_factory.mktemp("hostile")

    def source(number):
        def values(step):
            return [np.nan] if step >= 30 and not number else half(noise(64, 8.0**-number, step))

        return values

    tensors = {name: source(number) for number, name in enumerate(HOSTILE)}
    write_run(folder, {**tensors, "grad/unused": None}, steps=40, loss=1, label="<i>label</i>")
    return folder


@pytest.fixture(scope="session")
def long_run(tmp_path_factory):
    """100,000 steps, with one inf at step 66,666 in the second tensor."""
    folder = tmp_path_factory.mktemp("long")
    write_long_run(folder, 100_000, 3, 66_666)
    return folder
