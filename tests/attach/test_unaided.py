"""Switch it on and walk away: the first finding of the saved run gives the true cause."""

import pytest
import tensorflow as tf

import probe
from tests.cases import ANSWERS, FAILURES, QUESTIONS

pytestmark = pytest.mark.filterwarnings("error:probe")


def after_a_night(case, folder):
    """Nothing tells probe which step to look at."""
    model = case.model
    model.compile(case.optimizer, auto_scale_loss=False, jit_compile=False)
    model.train_step = lambda batch: {"loss": tf.reduce_mean(case.train_step(*batch))}
    batches = (tf.nest.map_structure(tf.constant, (_tupled(x), y)) for x, y in case.batches)
    model.fit(
        batches, verbose=0, shuffle=False, callbacks=[probe.Callback(logdir=folder, explain=True)]
    )
    return probe.load(folder)


def _tupled(x):
    return tuple(x) if isinstance(x, list) else x


def build(name, fixed):
    return (
        FAILURES[name](fixed)
        if name in FAILURES
        else QUESTIONS[name]("fixed" if fixed else "broken")
    )


@pytest.mark.parametrize("name", ANSWERS)
def test_the_first_finding_gives_the_true_cause(name, tmp_path):
    run = after_a_night(build(name, fixed=False), tmp_path)
    findings = run.findings()
    ANSWERS[name].check(findings)
    assert (run.failure is not None) == (findings[0].severity == "error")


@pytest.mark.parametrize("name", ANSWERS)
def test_once_fixed_it_gets_no_error(name, tmp_path):
    run = after_a_night(build(name, fixed=True), tmp_path)
    assert [f for f in run.findings() if f.severity == "error" or f.kind == "not-replayed"] == []
    assert run.failure is None
