"""The failures from bug reports, the users' questions, and models with nothing wrong."""

import pytest

from tests.cases import ARCHITECTURES, FAILURES, POLICIES, QUESTIONS, healthy
from tests.explain.helpers import at_first_step, at_last_step, errors, kinds

EXPECTED = {
    "adam_epsilon": ("constant-lost", "RealDiv"),
    "bf16_accumulation": ("accumulation", "UnsortedSegmentSum"),
    "gradient_underflow": ("underflow", "Cast"),
    "ids_rounded": ("integers-merged", "Cast"),
    "mask_constant": ("constant-lost", "Mul"),
    "mean_count_overflow": ("count-overflow", "Mean"),
    "raw_input_overflow": ("overflow", "Cast"),
    "sqrt_at_zero": ("non-finite", "SqrtGrad"),
    "swallowed_updates": ("update-lost", "AssignSubVariableOp"),
    "unscaled_never_scaled": ("loss-scale-forgotten", "unscaled_never_scaled.py:"),
    "where_untaken_exp": ("overflow", "Exp"),
}


@pytest.mark.parametrize("name", FAILURES)
def test_failure_is_named_at_the_first_step_and_the_last(name):
    case = FAILURES[name](fixed=False)
    kind, op = EXPECTED[name]
    for findings in (at_first_step(case), at_last_step(case)):
        worst = findings[0]
        assert (worst.severity, worst.kind) == ("error", kind)
        assert case.culprit in worst.where
        assert op in worst.where
        assert worst.fix


@pytest.mark.parametrize("name", FAILURES)
def test_fixed_failure_gets_no_error(name):
    case = FAILURES[name](fixed=True)
    assert not errors(at_first_step(case))
    assert not errors(at_last_step(case))


@pytest.mark.parametrize(
    ("name", "variant", "kind", "words"),
    [
        ("logits_as_probs", "broken", "logits-as-probabilities", "from_logits=True"),
        ("logits_as_probs", "loss_scale_only", "logits-as-probabilities", "from_logits=True"),
        ("nan_custom_loop", "broken", "summed-loss", "1,000 samples"),
        ("nan_custom_loop", "posted", "summed-loss", "mean in float32"),
        ("slow_mixed_cnn", "broken", "half-softmax", "probs"),
        ("slow_mixed_cnn", "cut_gradient", "gradient-cut", "conv1/kernel"),
        ("tape_vs_fit", "broken", "broadcast", "(32, 32)"),
        ("deeponet_batch_656", "broken", "count-overflow", "65,600"),
        ("deeponet_batch_656", "loss_scale_only", "count-overflow", "scaling cannot help"),
    ],
)
def test_question_gets_its_answer(name, variant, kind, words):
    answer = at_first_step(QUESTIONS[name](variant))[0]
    assert answer.kind == kind
    assert answer.severity in ("error", "warning")
    assert words in f"{answer.where} {answer.message} {answer.fix}"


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
