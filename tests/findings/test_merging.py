"""How what a replay saved with a run joins what its history shows."""

import dataclasses

import numpy as np
import pytest

import probe
from probe._findings.finding import diagnosis
from probe._findings.parts import Cause, Harm, Remedy, Symptom
from tests.synthetic import noise, verdicts, write_run

STEPS = np.arange(100)


def replayed(kind, harm, step, severity="error"):
    symptom = Symptom(harm, "The replay saw it.")
    cause, remedy = Cause(layer="a", op="Exp"), Remedy(layers=("a",), constant=1e-4)
    return diagnosis(
        severity, kind, cause, "It is so.", "mend it.", symptom=symptom, remedy=remedy, step=step
    )


@pytest.fixture
def nan_from_60(tmp_path):
    def tensor(step):
        return noise(64, np.nan if step >= 60 else 1, step)

    def write(*findings):
        tensors, loss = {"act/late": tensor, "grad/w": tensor}, np.where(STEPS < 60, 1, np.nan)
        return write_run(
            tmp_path, tensors, steps=100, loss=loss, compute="float32", findings=findings
        )

    return write


@pytest.mark.parametrize("step", [59, 60, 70])
def test_the_same_harm_at_the_same_step_becomes_one_finding(nan_from_60, step):
    cause = replayed("overflow", Harm.NON_FINITE, step)
    (merged,) = nan_from_60(cause, cause).findings()
    assert merged.message == "The forward pass went non-finite at step 60. It is so."
    assert (merged.kind, merged.where, merged.step) == (
        "overflow",
        "layer a, op Exp",
        60,
    )
    assert (merged.cause, merged.remedy) == (cause.cause, cause.remedy)


@pytest.mark.parametrize(
    "unrelated",
    [
        replayed("overflow", Harm.NON_FINITE, 3),
        replayed("underflow", Harm.SMALL_GRADIENTS, 60),
        probe.Finding("error", "loss-scale-clipped", "the training step", "It clips.", ""),
        probe.Finding("error", "of-a-later-version", "", "It is new.", ""),
    ],
    ids=["another step", "another harm", "no step", "unknown kind"],
)
def test_a_nan_keeps_its_layer_and_fix_beside_what_did_not_cause_it(nan_from_60, unrelated):
    assert tuple(nan_from_60(unrelated).findings()) == (unrelated, *nan_from_60().findings())


def test_a_finding_with_no_step_or_symptom_is_judged_by_its_kind(tmp_path):
    cause = probe.Finding("error", "count-overflow", "Mean at a.py:4", "The count is inf.", "")
    aside = probe.Finding("warning", "constant-lost", "layer probs", "It does no harm.", "")
    run = write_run(tmp_path, {"grad/w": lambda _: np.zeros(4)}, steps=9, findings=[aside, cause])
    merged, kept = run.findings()
    assert (merged.kind, merged.where, merged.step, kept) == (cause.kind, cause.where, 0, aside)
    assert merged.message == "Every gradient is exactly zero, from step 0. The count is inf."


def test_later_replays_add_neither_repeats_nor_the_aftermath(nan_from_60):
    cause = replayed("overflow", Harm.NON_FINITE, 60)
    later = [
        dataclasses.replace(cause, step=99),
        replayed("non-finite-variable", Harm.NON_FINITE, 99),
    ]
    assert verdicts(nan_from_60(*later, cause)) == [("error", "overflow")]
