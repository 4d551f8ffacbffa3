import dataclasses

import keras
import numpy as np
import pytest

import probe
from tests.analysis.recording import record
from tests.cases import FAILURES
from tests.cases.case import mlp, seeded
from tests.synthetic import half, noise, write_run


def underflowing(*, policy="mixed_float16", scale=None):
    with seeded(policy):
        model = mlp()
    optimizer = keras.optimizers.Adam(0.03, epsilon=1e-12, loss_scale_factor=scale)
    return dataclasses.replace(
        FAILURES["gradient_underflow"](False), model=model, optimizer=optimizer
    )


def test_training_at_the_advised_scale_reaches_the_float32_loss():
    reference, broken = record(underflowing(policy="float32")), record(underflowing())
    goal = reference.loss[-5:].mean()
    assert broken.loss[-5:].mean() > 10 * goal
    dynamic = record(FAILURES["gradient_underflow"](True), activations=True)
    advice = dynamic.advise_scale()
    scales = {run.advise_scale().best for run in (broken, reference, dynamic)}
    for scale in {*scales, advice.lowest, advice.highest}:
        run = record(underflowing(scale=scale))
        assert (run.loss_scale == scale).all()
        assert not any(run[name].infs.any() or run[name].nans.any() for name in run.names)
        assert run.loss[-5:].mean() == pytest.approx(goal, rel=0.05)
    beyond = record(underflowing(scale=4 * advice.highest))
    assert beyond.findings()[0].kind == "loss-scale-too-high"


def test_each_scales_losses_match_a_scan(tmp_path):
    values = np.float32(noise(20_000, 1e-7))
    scale = 2.0 ** np.arange(4)
    run = write_run(
        tmp_path,
        {"grad/w": lambda step: values * scale[step]},
        steps=4,
        scale=scale,
        compute="float32",
    )
    advice = run.advise_scale()
    assert advice.lowest < advice.best < advice.highest
    assert probe.scan(values, scale=advice.highest).overflow == 0
    assert probe.scan(values, scale=2 * advice.highest).overflow > 0
    for scale, outcome in advice.scales.items():
        stats = probe.scan(values, scale=scale)
        for field in ("underflow", "subnormal", "overflow"):
            assert getattr(outcome, field) == pytest.approx(
                getattr(stats, field) / 20_000, abs=1e-3
            )
        if scale <= advice.lowest:
            error = np.linalg.norm(half(values * scale).astype(float) / scale - values)
            assert outcome.error == pytest.approx(error / np.linalg.norm(values), rel=0.25)


def test_an_overflowed_step_bounds_the_scale(tmp_path):
    tensors = {"grad/w": lambda step: [np.inf] if step == 0 else half(noise(64))}
    run = write_run(tmp_path, tensors, steps=9, scale=[256] + 8 * [128], skips=True)
    assert run.advise_scale().highest == 128


def test_formats_are_judged_in_total_and_by_layer(tmp_path):
    tensors = {
        "act/big": lambda step: noise(64, 1e6),
        "grad/net/big/kernel": lambda step: noise(64, 1),
        "grad/net/small/kernel": lambda step: noise(64, 1e-7),
    }
    run = write_run(tmp_path, tensors, steps=3, compute="float32")
    advice = run.advise_scale()

    def fitting(outcomes):
        return {name for name, outcome in outcomes.items() if outcome.fits}

    assert fitting(advice.formats) == {"float16", "bfloat16", "float8_e5m2"}
    assert fitting(advice.layers["big"]) == set(advice.formats) - {"float16"}
    assert fitting(advice.layers["net/small"]) == set(advice.formats)
    assert "Predicted" in str(advice)
    assert run.advise_scale(target="bfloat16").best == 1
    assert run.advise_scale(target="float8_e4m3fn").lowest is None
    with pytest.raises(ValueError, match="unknown target 'fp8'"):
        run.advise_scale(target="fp8")


def test_the_best_scale_is_within_a_safe_range_however_narrow(tmp_path):
    widths = set()
    for bits in np.arange(28, 36, 0.5):
        tensors = {"grad/a": lambda _: noise(64), "grad/b": lambda _, n=bits: noise(64, 2**-n)}
        advice = write_run(tmp_path / str(bits), tensors, steps=3, compute="float32").advise_scale()
        if advice.lowest:
            assert advice.lowest <= advice.best <= advice.highest
            widths.add(advice.highest / advice.lowest)
    assert 1 in widths


def advice_with(tmp_path, activation, **options):
    tensors = {"act/scores": lambda step: activation, "grad/w": lambda step: noise(64, 1e-3)}
    return write_run(tmp_path, tensors, steps=9, compute="float32", **options).advise_scale()


@pytest.mark.parametrize("constant", [-1e9, -2e9, 1 - 2.0**32, np.finfo(np.float32).min])
@pytest.mark.parametrize("scores", [0, noise(64)], ids=["alone", "added"])
def test_a_mask_is_not_taken_for_an_overflow(tmp_path, constant, scores):
    advice = advice_with(tmp_path, scores + constant * (np.arange(64) % 2))
    assert all(fits["float16"].fits for fits in advice.layers.values())
    assert advice.lowest < advice.best < advice.highest
    assert "probe.plan" in str(advice)


@pytest.mark.parametrize("values", [noise(64, 1e9), [1e9] * 64, [1, 1e6], [1, 1.7e9]])
def test_no_scale_is_called_safe_where_an_activation_would_overflow(tmp_path, values):
    advice = advice_with(tmp_path, values)
    assert (advice.lowest, advice.highest) == (None, None)
    assert str(advice).startswith("No loss scale can make float16 safe: act/scores reaches")


def test_no_scale_is_given_for_a_forward_pass_that_overflowed():
    advice = record(FAILURES["raw_input_overflow"](False)).advise_scale()
    assert advice.best is None
    assert str(advice).startswith("No loss scale can help: the forward pass gives inf or NaN")


def test_a_step_whose_loss_was_not_finite_does_not_bound_the_scale(tmp_path):
    tensors = {"grad/w": lambda step: [np.nan] if step == 0 else half(noise(64))}
    options = {"scale": [256] + 8 * [128], "loss": [np.nan] + 8 * [1], "skips": True}
    assert write_run(tmp_path, tensors, steps=9, **options).advise_scale().highest > 256


@pytest.mark.parametrize("steps", [0, 20])
def test_nothing_to_judge_by(tmp_path, steps):
    advice = write_run(tmp_path, {"grad/w": lambda step: [np.nan]}, steps=steps).advise_scale()
    assert advice.best is None
    assert str(advice).startswith("No loss scale can be advised")
