import dataclasses
import json
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import probe
from probe._cli.main import main
from tests.analysis.recording import record
from tests.cases import healthy
from tests.cases.case import Case, mse, regression, scaled, seeded
from tests.synthetic import noise, write_run


def regressor(loss_fn):
    with seeded("float32") as rng:
        layers = [keras.layers.Dense(16, activation="tanh"), keras.layers.Dense(1)]
        model = keras.Sequential([keras.Input((8,)), *layers])
    return Case(model, loss_fn, keras.optimizers.SGD(0.05), regression(rng, steps=8), True)


def test_a_tape_loop_against_fit():
    case, callback = regressor(mse), probe.Callback()
    case.model.compile(case.optimizer, "mse")
    x, y = map(np.concatenate, zip(*case.batches, strict=True))
    case.model.fit(x, y, batch_size=64, shuffle=False, callbacks=[callback], verbose=0)
    same = probe.compare(callback.history(), record(regressor(mse)))
    assert (same.step, same.steps_compared, len(same.tensors)) == (None, 8, 4)
    assert all(d.name != d.name_b and d.largest_ratio == pytest.approx(1) for d in same.tensors)

    broadcasting = regressor(lambda y, out: tf.reduce_mean(tf.square(y[:, 0] - out)))
    different = probe.compare(callback.history(), record(broadcasting))
    assert different.step == 0
    assert different.tensors[0].name in str(different)


def test_float16_against_float32():
    wide = record(healthy("transformer", "float32", 1))
    case = healthy("transformer", "mixed_float16", 1)
    optimizer = scaled(keras.optimizers.Adam(0.01), initial_scale=1024.0)
    narrow = record(dataclasses.replace(case, optimizer=optimizer))
    comparison = probe.compare(wide, narrow, tolerance=0.5)
    assert (comparison.step, len(comparison.tensors)) == (None, len(wide.names))
    assert probe.compare(wide, narrow, tolerance=0).step == 0


def layers(*names, factor=lambda step, layer: 1):
    return {
        name: lambda step, layer=layer: noise(500, 10**layer * factor(step, layer), step)
        for layer, name in enumerate(names)
    }


def test_the_step_the_layer_and_the_amount(tmp_path):
    a = write_run(tmp_path / "a", layers("grad/m/dense/kernel", "grad/m/dense_1/kernel"), steps=20)
    drifting = layers(
        "grad/m_1/dense_1/kernel",
        "grad/m_1/dense_2/kernel",
        factor=lambda step, layer: 1000 * (3 if step >= 7 and layer else 1),
    )
    write_run(tmp_path / "b", drifting, steps=15, scale=1000)
    comparison = probe.compare(a, tmp_path / "b")
    first, second = comparison.tensors
    assert (comparison.step, comparison.steps_compared, second.step) == (7, 15, None)
    assert (first.name, first.name_b) == ("grad/m/dense_1/kernel", "grad/m_1/dense_2/kernel")
    assert first.largest_ratio == pytest.approx(3)
    assert first.norm_ratio == pytest.approx(3, rel=1e-4)


@pytest.mark.parametrize(
    "names", [("grad/0", "grad/1"), ("grad/dense_4/kernel", "grad/dense_5/kernel")]
)
def test_other_ways_of_naming(tmp_path, names):
    a = write_run(tmp_path, layers("grad/m/dense/kernel", "grad/m/dense_1/kernel"), steps=3)
    comparison = probe.compare(a, write_run(tmp_path, layers(*names), steps=3))
    assert comparison.step is None
    assert {d.name_b for d in comparison.tensors} == set(names)


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        (None, "missing in b"),
        (lambda s: [0.0], "all zero in b"),
        (lambda s: [np.nan], "non-finite in b"),
    ],
)
def test_a_gradient_that_one_run_lacks(tmp_path, source, reason):
    a = write_run(tmp_path, {"grad/w": lambda step: [1.0], "grad/extra": noise}, steps=2)
    comparison = probe.compare(a, write_run(tmp_path, {"grad/w": source}, steps=2))
    assert (comparison.step, comparison.tensors[0].reason) == (0, reason)
    assert comparison.only_in_a == ("grad/extra",)


def test_bad_input(tmp_path):
    a = write_run(tmp_path, layers("grad/w"), steps=2)
    with pytest.raises(TypeError, match="b must be a Run or a log folder"):
        probe.compare(a, 3)
    with pytest.raises(ValueError, match="tolerance"):
        probe.compare(a, a, tolerance=-1)
    with pytest.raises(ValueError, match="share no step"):
        probe.compare(a, write_run(tmp_path, layers("grad/w"), steps=[5]))
    with pytest.raises(ValueError, match="share no gradient"):
        probe.compare(a, write_run(tmp_path, layers("grad/u", "grad/v"), steps=2))


def test_the_command(tmp_path, capsys):
    write_run(tmp_path / "a", layers("grad/w"), steps=5)
    write_run(tmp_path / "b", layers("grad/w", factor=lambda step, _: step < 3), steps=5)
    command = ["compare", str(tmp_path / "a"), str(tmp_path / "b")]
    assert main(command) == 0
    assert "first part at step 3" in capsys.readouterr().out
    assert main([*command, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["step"] == 3
    assert main([*command[:2], str(tmp_path / "absent")]) == 2
    assert "does not exist" in capsys.readouterr().err


def test_true_norms_show_what_the_exponents_hide(tmp_path):
    a, b = (
        write_run(tmp_path, {"grad/w": lambda step, v=value: [1.9] + [v] * 20}, steps=2)
        for value in (1.0, 1.5)
    )
    (difference,) = probe.compare(a, b).tensors
    assert (difference.step, difference.largest_ratio) == (0, 1)
    assert difference.norm_ratio == pytest.approx(((1.9**2 + 45) / (1.9**2 + 20)) ** 0.5, rel=1e-5)


def test_a_run_of_format_1_has_its_norms_estimated():
    saved = Path(__file__).parents[1] / "storage" / "saved"
    comparison = probe.compare(saved / "v1", saved / "v2")
    assert comparison.step is None
    assert {d.norm_ratio for d in comparison.tensors if d.name.startswith("grad")} == {1}
