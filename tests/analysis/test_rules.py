"""Each rule, and what must not set it off, on runs written without TensorFlow."""

import re

import numpy as np
import pytest

from probe._core import progress
from tests.synthetic import assert_never_an_error, half, noise, verdicts, window, write_run

pytestmark = pytest.mark.filterwarnings("error")
STEPS = np.arange(100)
FALLING = 2 * 0.99**STEPS


def sound(step):
    return half(noise(64, seed=step))


def zero(step):
    return np.zeros(64)


def spoilt(when, value=np.inf, otherwise=sound):
    return lambda step: np.append(otherwise(step), value) if step in when else otherwise(step)


def backing_off(start, overflows):
    return start / 2.0 ** np.searchsorted(sorted(overflows), STEPS)


@pytest.fixture
def run_of(tmp_path):
    def write(*replicas, steps=100, loss=FALLING, **options):
        return write_run(tmp_path, *replicas, steps=steps, loss=loss, **options)

    return write


@pytest.mark.parametrize("steps", [0, 1, 2, 100])
@pytest.mark.parametrize("loss", [None, 1.0])
def test_a_healthy_run_of_any_length(run_of, steps, loss):
    run = run_of({"grad/w": sound, "act/a": sound}, steps=steps, loss=loss)
    assert verdicts(run) == [("warning", "empty-run")] * (steps == 0)


def test_a_run_of_no_tensors_or_empty_ones(run_of):
    assert verdicts(run_of({})) == verdicts(run_of({"grad/w": lambda step: []})) == []


@pytest.mark.parametrize("skips", [True, False], ids=["keras", "hand-written"])
@pytest.mark.parametrize("loss", [FALLING, None, np.where(STEPS % 10, None, 1)])
def test_routine_skips(run_of, skips, loss):
    overflows = {*range(12), 40, 99}
    scale = backing_off(2.0**26, overflows)
    run = run_of({"grad/w": spoilt(overflows)}, scale=scale, skips=skips, loss=loss)
    assert verdicts(run) == []
    assert_never_an_error(run)


def test_routine_skips_with_steps_left_out(run_of):
    run = run_of({"grad/w": spoilt({0, 30, 31})}, steps=50 * STEPS, scale=1024.0)
    assert verdicts(run) == []


def test_a_routine_skip_recorded_after_unscaling(run_of):
    assert verdicts(run_of({"grad/w": spoilt({0, 1, 50})}, skips=True)) == []


def test_the_first_layer_to_go_non_finite_is_named_and_a_mask_is_not(run_of):
    late = range(60, 100)
    tensors = {
        "act/mask": spoilt(STEPS, -np.inf),
        "act/first": spoilt(late),
        "act/second": spoilt(late, np.nan),
        **{f"grad/{n}": spoilt(late, np.nan) for n in range(5)},
    }
    run = run_of(tensors, loss=np.where(STEPS < 60, 1, np.nan))
    (finding,) = run.findings()
    assert (finding.severity, finding.kind, finding.step) == ("error", "non-finite", 60)
    assert finding.where == "layer first, forward pass"
    assert verdicts(window(run, 0, 60)) == []


def test_a_backward_fault_is_named_where_the_scale_cannot_be_the_cause(run_of):
    tensors = {
        "act_grad/head": spoilt(range(3)),
        "act_grad/root": spoilt(range(3)),
        "act_grad/stem": spoilt(STEPS, np.nan),
        "grad/stem/kernel": spoilt(STEPS, np.nan),
    }
    run = run_of(tensors, scale=backing_off(2.0**15, STEPS), skips=True)
    (finding,) = run.findings()
    assert (finding.severity, finding.kind, finding.step) == ("error", "loss-scale-collapsed", 0)
    assert finding.where == "backward pass, from layer root into layer stem"
    assert verdicts(window(run, 0, 12)) == [("warning", "loss-scale-falling")]
    assert verdicts(window(run, 50, 100)) == [("error", "loss-scale-collapsed")]


def test_a_scale_that_has_reached_zero(run_of):
    run = run_of({"grad/w": spoilt(STEPS, np.nan)}, scale=0.0, skips=True)
    assert [finding.severity for finding in run.findings()] == ["error"]


def test_a_fixed_scale_that_always_overflows(run_of):
    run = run_of({"grad/w": spoilt(STEPS)}, scale=2.0**20)
    assert verdicts(run) == [("error", "loss-scale-too-high")]


@pytest.mark.parametrize(("applied_every", "severity"), [(2, "warning"), (10, "error")])
def test_skips_beyond_the_routine(run_of, applied_every, severity):
    overflows = set(STEPS[STEPS % applied_every > 0])
    run = run_of({"grad/w": spoilt(overflows)}, scale=2.0 ** (20 - STEPS % 4), skips=True)
    assert verdicts(run) == [(severity, "skipped-steps")]


def test_a_scale_that_sinks_slowly(run_of):
    overflows = set(range(10, 100, 8))
    run = run_of({"grad/w": spoilt(overflows)}, scale=backing_off(2.0**15, overflows), skips=True)
    assert verdicts(run) == [("warning", "loss-scale-falling")]


def test_one_bad_batch_that_the_scaler_skips(run_of):
    loss, scale = np.where(STEPS == 30, np.nan, FALLING), backing_off(1024, [30])
    run = run_of({"grad/w": spoilt({30}, np.nan)}, loss=loss, scale=scale, skips=True)
    assert verdicts(run) == [("warning", "non-finite-loss")]


def test_an_inf_that_does_no_harm_is_a_warning(run_of):
    run = run_of({"act/scores": spoilt({7}), "grad/w": sound})
    assert verdicts(run) == [("warning", "non-finite-activation")]
    assert run.findings()[0].step == 7


def test_an_overflow_that_the_scaler_missed_on_one_replica(run_of):
    replicas = {"grad/w": spoilt(range(41, 100))}, {"grad/w": spoilt(range(40, 100))}
    run = run_of(*replicas, scale=backing_off(1024, range(41, 100)), skips=True)
    (finding,) = run.findings()
    assert (finding.severity, finding.kind, finding.step) == ("error", "replica-overflow", 40)
    assert finding.where.endswith("replica 1")


def test_an_overflow_on_one_replica_that_was_skipped(run_of):
    replicas = {"grad/w": sound}, {"grad/w": spoilt({40})}
    run = run_of(*replicas, scale=backing_off(1024, [40]), skips=True)
    assert verdicts(run) == verdicts(window(run, 0, 41)) == []


@pytest.mark.parametrize("name", ["act/block", "grad/block/kernel"])
@pytest.mark.parametrize("compute", ["float16", "float32", None])
def test_a_climb_is_seen_before_it_overflows(run_of, name, compute):
    tensors = {name: lambda step: noise(64, 1.08**step, step), "grad/other": sound}
    run = run_of(tensors, compute=compute)
    (finding,) = run.findings()
    assert (finding.severity, finding.kind) == ("warning", "near-overflow")
    assert "block" in finding.where
    arrival = int(re.search(r"near step (\d+)", finding.message)[1])
    assert arrival == pytest.approx(np.log(65504 / 2.5) / np.log(1.08), abs=8)


@pytest.mark.parametrize(
    "magnitude",
    [
        lambda step: 8000,
        lambda step: 8000 if step > 97 else 1,
        lambda step: 200 * min(step + 1, 15),
    ],
    ids=["steady", "spike", "levelled off"],
)
def test_large_values_that_are_not_climbing(run_of, magnitude):
    assert verdicts(run_of({"act/a": lambda step: noise(64, magnitude(step), step)})) == []


def test_a_growing_dynamic_scale_is_no_climb(run_of):
    scale = 2.0 ** (STEPS // 7)
    run = run_of({"grad/w": lambda step: noise(64, scale[step], step)}, scale=scale, skips=True)
    assert verdicts(run) == []


def test_float32_values_past_the_target_are_a_note_and_bfloat16_ones_nothing(run_of):
    tensors = {"act/a": lambda step: noise(64, 1e6, step)}
    assert verdicts(run_of(tensors, compute="float32")) == [("note", "predicted-overflow")]
    assert verdicts(run_of(tensors, compute="bfloat16")) == []


@pytest.mark.parametrize("compute", ["float16", "float32"])
@pytest.mark.parametrize("loss", [None, 0.7])
def test_gradients_that_were_always_zero(run_of, compute, loss):
    run = run_of({"grad/a": zero, "grad/b": zero}, loss=loss, compute=compute)
    assert verdicts(run) == verdicts(window(run, 0, 4)) == [("error", "zero-gradients")]


@pytest.mark.parametrize(
    ("loss", "severity"), [(np.nan, "error"), (0.7, "error"), (0.0, "warning"), (None, "warning")]
)
def test_a_float16_run_that_ends_after_one_step_of_zeros(run_of, loss, severity):
    assert verdicts(run_of({"grad/w": zero}, steps=1, loss=loss))[0] == (severity, "zero-gradients")


def zero_from(first):
    return lambda step: zero(step) if step >= first else sound(step)


def test_a_network_that_dies(run_of):
    run = run_of({"grad/w": zero_from(50)}, loss=np.where(STEPS < 50, FALLING, 2.3))
    assert verdicts(run) == [("error", "zero-gradients")]
    assert run.findings()[0].step == 50


@pytest.mark.parametrize("floor", [0, 1e-7, 1.0])
def test_a_model_that_converges_exactly(run_of, floor):
    def fading(step):
        return half(noise(64, 0.6**step, step))

    run = run_of({"grad/w": fading}, loss=floor + np.where(STEPS < 40, 0.36**STEPS, 0))
    assert_never_an_error(run)


def test_batches_with_nothing_to_learn(run_of):
    is_empty = (STEPS < 2) | (STEPS % 30 > 10)
    tensors = {"grad/w": lambda step: zero(step) if is_empty[step] else sound(step)}
    run = run_of(tensors, loss=np.where(is_empty, 0, FALLING))
    assert verdicts(run) == []
    assert_never_an_error(run)


def test_some_variables_with_zero_gradients(run_of):
    assert verdicts(run_of({"grad/key/bias": zero, "grad/key/kernel": sound})) == []
    run = run_of({"grad/low/kernel": zero, "grad/low/bias": zero, "grad/head/kernel": sound})
    assert verdicts(run) == [("warning", "dead-variables")]
    assert "low/kernel" in run.findings()[0].where


@pytest.mark.parametrize(("zero_steps", "is_dead"), [(10, False), (20, True), (80, True)])
def test_a_gradient_that_dies_is_dated(run_of, zero_steps, is_dead):
    died = len(FALLING) - zero_steps
    dying = {"grad/low/kernel": lambda step: sound(step) * (step < died)}
    found = run_of({**dying, "grad/head/kernel": sound}).findings()
    assert [(f.kind, f.step) for f in found] == [("dead-variables", died)] * is_dead


def test_a_seldom_used_variable_is_not_dead(run_of):
    seldom = {"grad/expert/kernel": lambda step: sound(step) * (step % 40 == 0)}
    assert verdicts(run_of({**seldom, "grad/head/kernel": sound})) == []


def test_variables_with_no_gradient(run_of):
    run = run_of({"grad/a": None, "grad/b": None, "grad/c": sound})
    assert verdicts(run) == [("warning", "no-gradient")]
    assert run.findings()[0].where == "variables a, b"
    assert verdicts(run_of({"grad/a": None})) == [("error", "no-gradient")]


def test_vanishing_in_depth_and_in_time(run_of):
    deep = {"grad/first/kernel": lambda step: noise(64, 1e-9), "grad/last/kernel": sound}
    run = run_of(deep, compute="bfloat16")
    assert verdicts(run) == [("warning", "vanishing-gradients")]
    assert run.findings()[0].where == "variable first/kernel"
    fading = {"grad/w": lambda step: noise(64, 0.8**step)}
    assert verdicts(run_of(fading, loss=2.3, compute="bfloat16")) == verdicts(run)
    assert verdicts(run_of(fading, loss=0.8**STEPS, compute="bfloat16")) == []


def test_gradients_at_the_bottom_of_the_range(run_of):
    rounded, exact = (
        (lambda step: half(noise(64, 2e-7, step))),
        (lambda step: noise(64, 2e-7, step)),
    )
    assert verdicts(run_of({"grad/w": rounded}, loss=1)) == [("error", "loss-scale-missing")]
    assert verdicts(run_of({"grad/w": rounded}, loss=1, scale=8)) == [
        ("error", "loss-scale-too-low")
    ]
    # These cannot have been through float16 at this scale.
    assert verdicts(run_of({"grad/w": exact}, loss=1)) == []
    predicted = run_of({"grad/w": exact}, loss=1, compute="float32")
    assert verdicts(predicted) == [("warning", "predicted-underflow")]
    assert "predicted" in predicted.findings()[0].message


def test_nan_batches_that_wear_the_scale_down_are_told_from_the_first(run_of):
    steps, bad = np.arange(500), set(range(19, 500, 20))
    scale = 2.0 ** (15 - np.searchsorted(sorted(bad), steps))
    loss = np.where(np.isin(steps, list(bad)), np.nan, 1.0)
    run = run_of({"grad/w": spoilt(bad, np.nan)}, steps=500, loss=loss, scale=scale, skips=True)
    (finding,) = run.findings()
    assert (finding.severity, finding.step) == ("error", 19)
    assert "came back 24 times, every 20 steps, the last at step 499" in finding.message
    assert "from 32,768" in finding.message
    (early,) = window(run, 0, 100).findings()
    assert (early.severity, early.step) == ("warning", 19)
    assert "every 20 steps" in early.message


@pytest.mark.parametrize("skips", [True, False], ids=["keras", "hand-written"])
def test_a_scale_that_settles_under_one_is_fine(run_of, skips):
    overflows = {*range(20), 60}
    run = run_of({"grad/w": spoilt(overflows)}, scale=backing_off(2.0**15, overflows), skips=skips)
    assert verdicts(run) == []
    assert all(f.severity != "error" for stop in range(25) for f in window(run, 0, stop).findings())


def test_a_scale_that_cannot_go_under_one(run_of):
    scale = np.maximum(backing_off(2.0**15, STEPS), 1)
    (finding,) = run_of({"grad/w": spoilt(STEPS)}, scale=scale, skips=True).findings()
    assert (finding.severity, finding.step) == ("error", 0)
    assert "to 1. It goes no lower." in finding.message


def test_a_loss_that_runs_away_is_told_before_it_overflows_and_after(run_of):
    loss = np.where(STEPS < 60, np.maximum(FALLING, 3.0 ** (STEPS - 40)), np.nan)
    run = run_of({"grad/w": spoilt(range(60, 100))}, loss=loss, compute="float32")
    assert verdicts(window(run, 0, 50)) == [("warning", "divergence")]
    (finding,) = run.findings()
    assert "Training diverges" in finding.message
    assert finding.fix.startswith("lower the learning rate")


@pytest.mark.parametrize(
    "loss",
    [
        np.where(STEPS < 97, FALLING, 1e6),
        np.exp(noise(100, 2)),
        np.where(STEPS < 90, 0.8**STEPS, 0.8**90 * 4.0 ** (STEPS - 90)),
    ],
    ids=["one jump", "noisy", "back from far under its start"],
)
def test_a_loss_that_does_not_run_away(run_of, loss):
    run = run_of({"grad/w": sound}, loss=loss)
    assert all(verdicts(window(run, 0, stop)) == [] for stop in range(4, 101, 3))


def test_a_mean_is_suspected_first_only_of_a_tensor_large_enough(run_of):
    fixes = [
        run_of({"act/out": lambda step, size=size: np.ones(size), "grad/w": zero}, steps=4, loss=1)
        .findings()[0]
        .fix
        for size in (65_000, 66_000)
    ]
    assert [fix.startswith("cast to float32 before any mean") for fix in fixes] == [False, True]


def test_only_a_long_run_shows_progress(run_of, monkeypatch, capsys):
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    run = run_of({"grad/w": sound}, steps=5000, loss=1)
    window(run, 0, 256).findings()
    assert capsys.readouterr() == ("", "")
    run.findings()
    printed = capsys.readouterr()
    assert re.fullmatch(r"probe \[.* s\] looking for problems \(tensor 1 of 1\)\n", printed.err)
    assert not printed.out
