"""The failures from bug reports, the users' questions, and models with nothing wrong."""

import pytest

from tests.cases import ANSWERS, ARCHITECTURES, FAILURES, POLICIES, QUESTIONS, healthy
from tests.cases.answers import Answer
from tests.explain.helpers import at_first_step, at_last_step, at_steps, errors, kinds

# These show in some batches only, or leave weights that no longer show them.
PASSING = {
    "class_out_of_range",
    "empty_row",
    "log_variance",
    "negative_spread",
    "poisoned_statistics",
    "rate_too_high",
}


@pytest.mark.parametrize("name", FAILURES)
def test_failure_is_named_at_its_first_step_and_the_last(name):
    case, answer = FAILURES[name](fixed=False), ANSWERS[name]
    for findings in at_steps(case, answer.step, *[-1] * (name not in PASSING)):
        assert errors(findings)[0].kind == answer.kind
        assert case.culprit in findings[0].where
        answer.check(findings)


@pytest.mark.parametrize("name", FAILURES)
def test_fixed_failure_gets_no_error(name):
    for findings in at_steps(FAILURES[name](fixed=True), ANSWERS[name].step, -1):
        assert not errors(findings)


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
def test_question_as_asked_gets_its_answer(name):
    ANSWERS[name].check(at_first_step(QUESTIONS[name]("broken")))


@pytest.mark.parametrize(
    ("name", "variant"),
    [
        *((name, "fixed") for name in QUESTIONS),
        ("deeponet_batch_656", "batch655"),
        ("slow_mixed_cnn", "f32_softmax"),
    ],
)
def test_fixed_question_gets_no_error_or_warning(name, variant):
    case = QUESTIONS[name](variant)
    assert all(finding.severity == "note" for finding in at_last_step(case))


def test_collapsed_scale_is_told_after_its_cause():
    findings = at_last_step(FAILURES["where_untaken_exp"](fixed=False))
    assert kinds(findings) == ["overflow", "loss-scale-collapsed"]


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_healthy_model_gets_no_warning_early_or_late(architecture, policy):
    case = healthy(architecture, policy)
    for findings in (at_first_step(case), at_last_step(case)):
        assert set(kinds(findings)) <= {"routine-overflow"}
