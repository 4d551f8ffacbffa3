"""The failures from bug reports, the users' questions, and models with nothing wrong."""

import keras
import pytest
import tensorflow as tf

import probe
from tests.cases import ANSWERS, ARCHITECTURES, FAILURES, POLICIES, QUESTIONS, healthy
from tests.cases.answers import Answer
from tests.explain.helpers import at_first_step, at_last_step, errors, kinds

pytestmark = pytest.mark.filterwarnings("error:probe")

# These show in some batches only, or leave weights that no longer show them.
PASSING = {
    "angle_at_one",
    "class_out_of_range",
    "counter_wraps",
    "determinant_product",
    "empty_row",
    "kernel_not_definite",
    "log_variance",
    "mixture_underflow",
    "negative_spread",
    "one_pass_variance",
    "poisoned_statistics",
    "prior_bias",
    "rate_too_high",
    "relu_recurrence",
    "scores_overflow",
}
# Their fixes change the model's shape, its step's logic or its types, which no replay can try.
UNTRIED = {
    "both_factors_zero",
    "class_out_of_range",
    "counter_wraps",
    "equal_singular_values",
    "integer_returns",
    "single_unit",
    "unscaled_never_scaled",
}


def after_a_night(case, folder, *asked):
    """The saved run, whose probe is told nothing; and `explain` just before the `asked` steps."""
    model, answers = case.model, []
    model.compile(case.optimizer, auto_scale_loss=False, jit_compile=False)
    model.train_step = lambda batch: {"loss": tf.reduce_mean(case.train_step(*batch))}

    def ask(step, logs):
        if step in {number % len(case.batches) for number in asked}:
            answers.append(probe.explain(case.train_step, *case.batches[step]))

    asking = keras.callbacks.LambdaCallback(on_train_batch_begin=ask)
    batches = (tf.nest.map_structure(tf.constant, (_tupled(x), y)) for x, y in case.batches)
    callbacks = [probe.Callback(logdir=folder, explain=True), asking]
    model.fit(batches, verbose=0, shuffle=False, callbacks=callbacks)
    assert len(answers) == len(asked)
    return probe.load(folder), answers


def _tupled(x):
    return tuple(x) if isinstance(x, list) else x


def assert_names_the_cause(run, name):
    findings = run.findings()
    ANSWERS[name].check(findings)
    assert (run.failure is not None) == (findings[0].severity == "error")


def assert_is_sound(run):
    assert [f for f in run.findings() if f.severity == "error" or f.kind == "not-replayed"] == []
    assert run.failure is None


@pytest.mark.parametrize("name", FAILURES)
def test_failure_is_named_unaided_and_when_asked_at_its_first_step_and_the_last(name, tmp_path):
    case, answer = FAILURES[name](fixed=False), ANSWERS[name]
    run, answers = after_a_night(case, tmp_path, answer.step, *[-1] * (name not in PASSING))
    assert_names_the_cause(run, name)
    assert run.findings()[0].verified == (name not in UNTRIED)
    for findings in answers:
        assert "not-replayed" not in kinds(findings)
        assert findings[0].severity == answer.severity
        assert case.culprit in findings[0].where
        answer.check(findings)
    if name == "where_untaken_exp":
        assert kinds(answers[-1]) == ["overflow", "loss-scale-collapsed"]


@pytest.mark.parametrize("name", FAILURES)
def test_fixed_failure_gets_no_error(name, tmp_path):
    run, answers = after_a_night(FAILURES[name](fixed=True), tmp_path, ANSWERS[name].step, -1)
    assert_is_sound(run)
    assert not any(map(errors, answers))


@pytest.mark.parametrize(
    ("name", "variant", "kind", "words"),
    [
        ("logits_as_probs", "loss_scale_only", "logits-as-probabilities", "from_logits=True"),
        ("nan_custom_loop", "posted", "summed-loss", "mean in float32"),
        ("slow_mixed_cnn", "cut_gradient", "gradient-cut", "conv1/kernel"),
        ("deeponet_batch_656", "loss_scale_only", "count-overflow", "scaling cannot help"),
    ],
)
def test_variant_of_a_question_gets_its_answer(name, variant, kind, words):
    Answer(kind, (words,)).check(at_first_step(QUESTIONS[name](variant)))


@pytest.mark.parametrize("name", QUESTIONS)
def test_question_gets_its_answer_unaided_and_when_asked(name, tmp_path):
    run, (findings,) = after_a_night(QUESTIONS[name]("broken"), tmp_path, 0)
    assert_names_the_cause(run, name)
    ANSWERS[name].check(findings)


@pytest.mark.parametrize(
    ("name", "variant"),
    [
        *((name, "fixed") for name in QUESTIONS),
        ("deeponet_batch_656", "batch655"),
        ("slow_mixed_cnn", "f32_softmax"),
    ],
)
def test_fixed_question_gets_no_error_or_warning(name, variant, tmp_path):
    run, (findings,) = after_a_night(QUESTIONS[name](variant), tmp_path, -1)
    assert_is_sound(run)
    assert all(finding.severity == "note" for finding in findings)


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_healthy_model_gets_no_warning_early_or_late(architecture, policy):
    case = healthy(architecture, policy)
    for findings in (at_first_step(case), at_last_step(case)):
        assert set(kinds(findings)) <= {"routine-overflow"}
