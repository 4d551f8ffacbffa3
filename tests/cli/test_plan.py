import keras
import numpy as np
import pytest

import probe
from probe._cli.main import main
from tests.explain.plan import models


@pytest.fixture
def saved(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    keras.utils.set_random_seed(0)
    model, (x, y) = models.large_inputs(keras)
    model.save("model.keras")
    np.savez("batch.npz", y=y, x=x)
    return x, y


def test_a_plan_is_printed_and_saved(saved, capsys):
    assert main(["plan", "model.keras", "batch.npz", "--out", "plan.json"]) == 0
    printed = capsys.readouterr()
    assert printed.out == f"{probe.Plan.load('plan.json')}\n"
    assert "its input reaches 232,503" in printed.out
    assert "running the planned model" in printed.err


def test_the_status_is_1_where_no_plan_can_help(saved, capsys):
    np.savez("batch.npz", saved[0] * np.nan, saved[1])
    assert main(["plan", "model.keras", "batch.npz"]) == 1
    assert "No plan can help" in capsys.readouterr().out


def test_inputs_are_found_by_name(saved, capsys):
    model, (x, y) = models.two_towers(keras)
    model.save("towers.keras")
    np.savez("towers.npz", y=y, **x)
    assert main(["plan", "towers.keras", "towers.npz"]) == 0
    assert main(["plan", "towers.keras", "batch.npz"]) == 2
    assert "needs an array named for each input: price" in capsys.readouterr().err


def test_bad_files_end_in_one_line(saved, capsys):
    np.savez("narrow.npz", x=saved[0][:, :2], y=saved[1])
    np.savez("objects.npz", x={"a": 1})
    for arguments, cause in {
        "absent.keras batch.npz": "absent.keras does not exist",
        "batch.npz batch.npz": "batch.npz cannot be loaded",
        "model.keras model.keras": "holds no batch",
        "model.keras objects.npz": "holds Python objects",
        "model.keras narrow.npz": "cannot be traced on this batch",
        "model.keras batch.npz --out model.keras": "would overwrite",
        "model.keras batch.npz --out absent/plan.json": "a folder that exists",
    }.items():
        assert main(["plan", *arguments.split()]) == 2
        assert cause in capsys.readouterr().err.splitlines()[-1]
