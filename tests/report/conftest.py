import numpy as np
import pytest

from probe._findings.finding import diagnosis
from probe._findings.parts import Cause
from tests.report.names import HOSTILE
from tests.report.runs import write_broken, write_transformer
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


@pytest.fixture(scope="session")
def transformer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("transformer")
    write_transformer(folder)
    return folder


@pytest.fixture(scope="session")
def wide(tmp_path_factory):
    """More tensors than the table shows at once. Unscaled, the last eight would underflow."""
    folder, sizes = tmp_path_factory.mktemp("wide"), [1] * 32 + [2.0**-n for n in range(18, 26)]
    tensors = {
        f"grad/layer{n}/kernel": lambda _, s=s: noise(64, s / 8) for n, s in enumerate(sizes)
    }
    write_run(folder, tensors, steps=4, compute="float32")
    return folder


@pytest.fixture(scope="session")
def broken(tmp_path_factory):
    """It also has a finding as `explain` saves them, which gives a layer's whole path."""
    folder, cause = tmp_path_factory.mktemp("broken"), Cause(layer="net/first", op="Relu")
    risk = diagnosis(
        "warning", "near-overflow", cause, "Large.", "run.advise_scale() helps.", step=40
    )
    write_broken(folder, findings=[risk])
    return folder
