"""findings() on real training."""

import json

import keras
import numpy as np
import pytest

from tests.analysis.recording import record
from tests.cases import ARCHITECTURES, FAILURES, POLICIES, QUESTIONS, healthy
from tests.cases.case import Case, mlp, mse, regression, scaled, seeded
from tests.processes import python
from tests.synthetic import assert_never_an_error, verdicts, without_taps

# The other failures leave no trace in gradients' magnitudes. They are for explain.
SEEN_IN_HISTORY = {
    "gradient_underflow": "loss-scale-missing",
    "mask_constant": "non-finite",
    "mean_count_overflow": "zero-gradients",
    "raw_input_overflow": "non-finite",
    "sqrt_at_zero": "loss-scale-collapsed",
    "where_untaken_exp": "loss-scale-collapsed",
}


@pytest.mark.parametrize("name", SEEN_IN_HISTORY)
def test_a_failure_gives_one_error_that_names_its_culprit(name):
    case = FAILURES[name](False)
    run = record(case, activations=True)
    assert verdicts(run) == [("error", SEEN_IN_HISTORY[name])]
    assert case.culprit in run.findings()[0].where
    assert run.findings()[0].step == 0
    assert [finding.severity for finding in without_taps(run).findings()] == ["error"]


def test_a_spoilt_weight_is_an_error_once_it_shows():
    assert verdicts(record(FAILURES["adam_epsilon"](False))) == [("error", "non-finite")]


def test_a_forgotten_scale_loss_is_suspected():
    run = record(FAILURES["unscaled_never_scaled"](False), scales_loss=False)
    assert verdicts(run) == [("warning", "loss-scale-forgotten")]


@pytest.mark.parametrize("name", FAILURES)
def test_a_fixed_failure_is_healthy(name):
    run = record(FAILURES[name](True), activations=True, weights=True)
    assert verdicts(run) == []
    assert_never_an_error(run)


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_healthy_model_is_told_so(architecture, policy):
    steps = 1000 if architecture == "mlp" else 150
    run = record(healthy(architecture, policy, steps), activations=True, weights=True)
    assert str(run.findings()).startswith("No numerical problem found.")
    assert_never_an_error(run)


@pytest.mark.parametrize(
    ("name", "variant", "expected"),
    [
        ("deeponet_batch_656", "broken", [("error", "zero-gradients")]),
        ("deeponet_batch_656", "loss_scale_only", [("error", "zero-gradients")]),
        ("deeponet_batch_656", "batch655", []),
        ("deeponet_batch_656", "fixed", []),
        ("logits_as_probs", "fixed", []),
        ("nan_custom_loop", "broken", [("error", "non-finite")]),
        ("nan_custom_loop", "broken_sgd", [("error", "divergence")]),
        ("nan_custom_loop", "fixed", []),
        ("slow_mixed_cnn", "cut_gradient", [("warning", "no-gradient")]),
        ("slow_mixed_cnn", "fixed", []),
    ],
)
@pytest.mark.filterwarnings("ignore:Gradients do not exist")
def test_the_questions(name, variant, expected):
    run = record(QUESTIONS[name](variant))
    assert verdicts(run) == expected
    if not expected:
        assert_never_an_error(run)


def test_logits_as_probabilities_are_an_error_once_they_overflow():
    """A logit must land next to zero. That is chance, and turns on how the CPU's kernels round."""
    for seed in range(12, 42):
        case = QUESTIONS["logits_as_probs"]("broken", seed)
        run = record(case)
        if not all(np.isfinite(weight).all() for weight in case.model.get_weights()):
            break
    assert verdicts(run) == [("error", "non-finite")]


@pytest.mark.parametrize(
    ("weight", "expected"),
    [
        (1e-2, []),
        (1e-5, [("warning", "loss-scale-missing")]),
        (1e-6, [("error", "loss-scale-missing")]),
    ],
)
def test_underflow_is_judged_by_how_much_is_left(weight, expected):
    with seeded() as rng:
        model = mlp()
    optimizer = keras.optimizers.Adam(0.03, epsilon=1e-14)
    case = Case(model, lambda y, out: weight * mse(y, out), optimizer, regression(rng), False)
    run = record(case, activations=True)
    assert verdicts(run) == verdicts(without_taps(run)) == expected


@pytest.mark.parametrize("is_scaled", [False, True])
def test_a_head_that_starts_at_zero_and_warms_up_is_no_error(is_scaled):
    with seeded() as rng:
        hidden = [keras.layers.Dense(16, activation="tanh") for _ in range(3)]
        head = keras.layers.Dense(1, kernel_initializer="zeros")
        model = keras.Sequential([keras.Input((8,)), *hidden, head])
    rate = keras.optimizers.schedules.CosineDecay(0.0, 100, warmup_target=1e-3, warmup_steps=1000)
    optimizer = keras.optimizers.Adam(rate)
    case = Case(model, mse, scaled(optimizer) if is_scaled else optimizer, regression(rng), True)
    assert_never_an_error(record(case, activations=True))


KERAS_2 = """
import json, numpy as np, tf_keras as keras, tensorflow as tf, probe
keras.mixed_precision.set_global_policy("mixed_float16")
for batch in (655, 656):
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(100)])
    x = np.random.default_rng(0).normal(size=(batch, 4)).astype("float32")
    with probe.Probe(model) as watcher:
        for _ in range(4):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(tf.square(model(x) - 1))
            watcher.record(tape.gradient(loss, model.trainable_variables), loss=loss)
        findings = watcher.history().findings()
    print(json.dumps([f.message for f in findings if f.severity == "error"]))
"""


def test_the_overflowing_count_under_keras_2():
    printed = python("-c", KERAS_2, TF_USE_LEGACY_KERAS="1").stdout
    below, (above,) = map(json.loads, printed.splitlines())
    assert below == []
    assert above.startswith("Every gradient is exactly zero, from step 0.")
