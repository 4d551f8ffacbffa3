"""One verdict for a job, on runs written without TensorFlow: its parts, optimizers and causes."""

import json
import re

import numpy as np
import pytest

import probe
from probe._analysis.forecast import Peaks
from probe._cli.main import main
from probe._findings.finding import diagnosis
from probe._findings.parts import Cause, Harm, Symptom
from probe._recording.jobs import death
from tests.synthetic import half, noise, verdicts, window, write_run

pytestmark = pytest.mark.filterwarnings("error")
STEPS = np.arange(100)
FALLING = 2 * 0.95**STEPS + 0.1
ADAM = {"kind": "Adam", "learning_rate": 1e-3, "epsilon": 1e-7, "beta_2": 0.999, "weight_size": 0.2}


def sized(size=lambda step: 1.0):
    return lambda step: noise(64, size(step), step)


def nan_from(first):
    return lambda step: half(noise(64, seed=step)) * (np.nan if step >= first else 1)


SOUND = {"grad/dense/kernel": nan_from(1000)}


def resume(logdir, tensors, steps, **options):
    write_run(logdir, tensors, steps=list(steps), first_step=steps.start, **options)


def test_a_resumed_job_is_one_training_and_the_later_part_stands(tmp_path):
    write_run(tmp_path, SOUND, steps=7, loss=9.0, label="m", job="before")
    for job, steps, name in (
        (1, range(50), ""),
        (2, range(40, 45), "_1"),
        (3, range(40, 80), "_2"),
    ):
        tensors = {f"grad/dense{name}/kernel": lambda step, job=job: np.full(4, job)}
        resume(tmp_path, tensors, steps, loss=4 - job, label=f"m{name}", job=str(job))
    run = probe.load(tmp_path)
    assert (run.steps.tolist(), run.names) == (list(range(80)), ["grad/dense_2/kernel"])
    assert (4 - run.loss).tolist() == run[run.names[0]].max_abs.tolist() == [1] * 40 + [3] * 40
    assert (run.replicas, len(run.replica(0).steps), verdicts(run)) == ([0], 80, [])
    assert [len(part.steps) for part in probe.runs(tmp_path)] == [7, 50, 5, 40]
    assert main(["report", str(tmp_path), "--html", str(tmp_path / "page.html")]) == 0


def test_another_model_in_the_folder_is_not_resumed(tmp_path):
    write_run(tmp_path, {"grad/conv/kernel": sized()}, steps=50)
    resume(tmp_path, SOUND, range(40, 60))
    assert probe.load(tmp_path).steps[0] == 40


def test_an_error_in_abandoned_steps_is_told_and_a_pre_emption_is_not(tmp_path):
    stop = death(InterruptedError(), 60, is_in_step=False)
    write_run(tmp_path, {"grad/dense/kernel": nan_from(50)}, steps=60, findings=stop)
    assert verdicts(probe.load(tmp_path)) == [("error", "non-finite"), ("error", "crashed")]
    resume(tmp_path, SOUND, range(40, 90))
    (finding,) = probe.load(tmp_path).findings()
    assert (finding.severity, finding.kind, finding.step) == ("error", "abandoned-error", 50)
    assert "abandoned when the job was resumed from step 40" in finding.message


def test_a_report_covers_every_optimizer_of_the_newest_job(tmp_path, capsys):
    def report(*flags):
        return main(
            ["report", str(tmp_path), "--fail-on", "error", *flags]
        ), capsys.readouterr().out

    write_run(tmp_path, {"grad/w": nan_from(10)}, steps=20, label="generator", job="a")
    write_run(tmp_path, {"grad/w": nan_from(99)}, steps=20, label="critic", job="a")
    status, text = report()
    assert status == 1
    assert text.index("generator: 20 steps") < text.index("critic: 20 steps")
    assert "No numerical problem" not in text
    fields = json.loads(report("--json")[1])
    assert [fields["label"], fields["others"][0]["label"]] == ["generator", "critic"]
    assert report("--run", "critic")[0] == 0
    for label in ("generator", "critic"):
        resume(tmp_path, {"grad/w": nan_from(99)}, range(5, 30), label=label, job="b")
    status, text = report()
    assert (status, text.count("30 steps of"), "abandoned" in text) == (1, 2, True)
    write_run(tmp_path, SOUND, steps=20, job="c")
    assert report()[0] == 0


def test_an_all_clear_says_what_it_rests_on(tmp_path):
    run = write_run(tmp_path, SOUND | {"act/a": sized()}, steps=10 * STEPS, loss=FALLING)
    assert str(run.findings()) == (
        "No numerical problem found. Checked over 100 of 991 steps, for float16: the loss, "
        "gradients, activations. Not recorded: the optimizer's settings, weights, ops inside "
        "layers."
    )


@pytest.mark.parametrize(("floor", "severity"), [(1.0, "warning"), (0.0, "note")])
def test_no_all_clear_where_the_advice_calls_the_scale_unsafe(tmp_path, floor, severity):
    fading = {f"grad/{k}": sized(lambda step, k=k: 2.0 ** (-step / 10 - 2 * k)) for k in range(4)}
    options = dict(loss=floor + 0.8**STEPS, target="float8_e5m2", compute=None)
    run = write_run(tmp_path, fading, steps=100, **options)
    assert run.advise_scale().lowest > 1
    assert verdicts(run) == [(severity, "unsafe-scale")]


def test_a_leap_of_the_loss_wins_over_the_overflow_that_follows(tmp_path):
    loss = np.select([STEPS < 2, STEPS < 24], [0.7, 9.0], np.nan)
    symptom = Symptom(Harm.NON_FINITE, "The loss is NaN.")
    replayed = diagnosis("error", "overflow", Cause(op="Exp"), "", "", symptom=symptom, step=24)
    options = dict(loss=loss, findings=[replayed], optimizer=ADAM | {"learning_rate": 1.0})
    (finding,) = write_run(tmp_path, {"grad/w": nan_from(24)}, steps=100, **options).findings()
    assert (finding.severity, finding.kind, finding.step) == ("error", "divergence", 2)
    assert re.findall(r"step (\d+)", finding.message) == ["2", "24"]
    assert "first update is 5 times" in finding.message


@pytest.mark.parametrize(("rate", "kind"), [(0.01, "overflow"), (1.0, "divergence")])
def test_an_op_that_breaks_as_the_loss_leaps_is_the_cause_unless_the_rate_is(tmp_path, rate, kind):
    loss = np.select([STEPS < 2, STEPS < 3], [0.7, 90.0], np.nan)
    symptom = Symptom(Harm.NON_FINITE, "The loss is NaN.")
    replayed = diagnosis("error", "overflow", Cause(op="Exp"), "", "", symptom=symptom, step=3)
    options = dict(loss=loss, findings=[replayed], optimizer=ADAM | {"learning_rate": rate})
    run = write_run(tmp_path, {"grad/w": nan_from(3)}, steps=100, **options)
    assert verdicts(run) == [("error", kind)]


@pytest.mark.parametrize(
    ("rate", "later", "expected"),
    [
        (1.0, 0.9, [("error", "divergence")]),
        (0.02, 0.9, [("warning", "divergence")]),
        (1.0, 0.05, []),
        (1e-4, 0.9, []),
    ],
    ids=["wrecked", "perhaps wrecked", "recovered", "a hard batch"],
)
def test_a_learning_rate_is_blamed_by_its_size_and_its_outcome(tmp_path, rate, later, expected):
    loss = np.select([STEPS < 1, STEPS < 4], [0.7, 9.0], later)
    run = write_run(tmp_path, SOUND, steps=100, loss=loss, optimizer=ADAM | {"learning_rate": rate})
    assert verdicts(run) == expected
    assert all(severity != "error" for severity, _ in verdicts(window(run, 0, 30)))


def test_the_squared_errors_of_single_samples_are_no_leap(tmp_path):
    for seed in range(30):
        loss, adam = noise(100, seed=seed) ** 2, ADAM | {"learning_rate": 0.02}
        assert verdicts(write_run(tmp_path, SOUND, steps=100, loss=loss, optimizer=adam)) == []


@pytest.mark.parametrize(("highest", "expected"), [(3.0, ["divergence"]), (1e-3, [])])
def test_a_warm_up_that_goes_too_far(tmp_path, highest, expected):
    adam = ADAM | {"learning_rate": 0.0, "last_learning_rate": highest}
    run = write_run(tmp_path, SOUND, steps=100, loss=0.6 + abs(STEPS - 40) / 60, optimizer=adam)
    assert [finding.kind for finding in run.findings()] == expected


@pytest.mark.parametrize(
    ("size", "epsilon", "loss", "expected"),
    [
        (lambda step: 1e-10, 1e-7, 1.0, [("error", "large-epsilon")]),
        (lambda step: 1e-10, 1e-15, 1.0, []),
        (lambda step: 1e-3, 0.1, FALLING, []),
        (lambda step: 0.7**step, 1e-7, 0.7**STEPS, []),
    ],
    ids=["swamped", "mended", "chosen", "converged"],
)
def test_an_epsilon_that_swamps_the_gradients(tmp_path, size, epsilon, loss, expected):
    options = dict(compute="bfloat16", target="bfloat16", optimizer=ADAM | {"epsilon": epsilon})
    run = write_run(tmp_path, {"grad/w": sized(size)}, steps=100, loss=loss, **options)
    assert verdicts(run) == expected


@pytest.mark.parametrize(("end", "kind"), [(100, "stale-moment"), (61, "gradient-spike")])
def test_a_stale_moment_is_told_from_one_odd_batch(tmp_path, end, kind):
    gradient = sized(lambda step: 50 if 60 <= step < end else 1)
    loss = np.where((STEPS > 62) & (STEPS < 70), 3.0, 0.5)
    run = write_run(tmp_path, {"grad/w": gradient}, steps=100, loss=loss, optimizer=ADAM)
    assert [(f.kind, f.step) for f in run.findings()] == [(kind, 60)]


def test_a_loss_whose_weight_is_raised_does_not_diverge(tmp_path):
    weight, adam = np.where(STEPS < 60, 1e-3, 1), ADAM | {"last_learning_rate": 1e-3}
    tensors = {"grad/w": sized(lambda step: 1e3 * weight[step])}
    run = write_run(tmp_path, tensors, steps=100, loss=weight, optimizer=adam)
    assert verdicts(run) == [("warning", "gradient-spike")]


def test_gradients_that_are_zero_behind_a_tiny_one_have_underflowed(tmp_path):
    tensors = {
        "grad/low/kernel": sized(lambda step: 0),
        "grad/head/kernel": sized(lambda step: 1e-7),
    }
    run = write_run(tmp_path, tensors, steps=100, loss=1e-6)
    assert verdicts(run) == [("warning", "loss-scale-missing")]


def test_a_nan_loss_is_not_dated_to_an_earlier_skip(tmp_path):
    is_bad = (STEPS == 3) | ((STEPS >= 24) & (STEPS % 4 > 0))
    gradient = {"grad/w": lambda step: noise(64) * (np.nan if is_bad[step] else 1)}
    scale, loss = (
        2.0 ** (15 - np.cumsum(is_bad) + is_bad),
        np.where(is_bad & (STEPS > 3), np.nan, 1),
    )
    (finding,) = write_run(tmp_path, gradient, steps=100, loss=loss, scale=scale).findings()
    assert finding.step == 25
    assert finding.message.startswith("The loss went to NaN at step 25,")


def first_warning(size, limit=65504.0):
    peaks = Peaks([(Cause(op="Flat"), limit), (Cause(op="Growing"), limit)])
    for step in range(48, 3000, 32):
        if size(step) > 65504:
            break
        peaks.add(step, np.array([60000, size(step) * (1 + 0.2 * noise(1, seed=step)[0])]))
        if found := peaks.warning():
            return found
    return None


@pytest.mark.parametrize("growth", [1.005, 1.01, 1.03])
def test_steady_growth_is_foretold_in_time(growth):
    found, arrival = first_warning(lambda step: growth**step), np.log(65504) / np.log(growth)
    assert (found.where, found.step < arrival - 100) == ("op Growing", True)
    predicted = int(re.search(r"near step ([\d,]+)", found.message)[1].replace(",", ""))
    assert predicted == pytest.approx(arrival, rel=0.25)
    assert "diverge" in first_warning(lambda step: growth**step, limit=3e38).message


@pytest.mark.parametrize(
    "size",
    [lambda step: step / 3, lambda step: 9000 if step > 500 else 1, lambda step: 30 * step**0.5],
    ids=["linear and far", "one jump", "slowing"],
)
def test_growth_that_leads_nowhere(size):
    assert first_warning(size) is None
