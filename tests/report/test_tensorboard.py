import contextlib
import sys

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugin_util import markdown_to_safe_html

import probe
from probe._report.tensorboard.live import LiveEvents
from probe._run import data_of
from tests.report.names import HOSTILE
from tests.report.runs import write_with_weights
from tests.synthetic import window


def read(folder):
    sizes = {"scalars": 0, "histograms": 0, "tensors": 0}
    return EventAccumulator(str(folder), size_guidance=sizes).Reload()


def scalars(events, tag):
    return {event.step: event.value for event in events.Scalars(tag)}


def total_histogram(events, name):
    total = np.zeros(128, np.int64)
    for event in events.Histograms(f"exponents/{name}"):
        lower = np.array(event.histogram_value.bucket_limit, int) - 1
        total[lower - probe.EXPONENTS[0]] += np.array(event.histogram_value.bucket, int)
    return total


def test_a_short_run_is_exported_step_for_step(hostile, tmp_path):
    run, name = probe.load(hostile), HOSTILE[1]
    run.to_tensorboard(tmp_path)
    events = read(tmp_path)
    assert scalars(events, "run/loss") == dict.fromkeys(range(40), 1)
    assert scalars(events, f"max_abs/{name}") == dict(enumerate(run[name].max_abs))
    assert (total_histogram(events, name) == run[name].histogram.sum(axis=0)).all()

    (text,) = events.Tensors("findings")
    shown = markdown_to_safe_html(text.tensor_proto.string_val[0])
    assert "&lt;/script&gt;&lt;img" in shown
    assert "<img" not in shown
    assert events.SummaryMetadata("findings").plugin_data.plugin_name == "text"


def assert_holds_the_overflow(events, run):
    name = "grad/block_0/dense_1/kernel"
    for tag in (f"non_finite/{name}", "non_finite/all_grad"):
        assert {step: n for step, n in scalars(events, tag).items() if n} == {66_666: 1}
    skipped = scalars(events, "run/skipped_steps")
    assert min(step for step, count in skipped.items() if count) == 66_666
    assert max(skipped.values()) == 1
    for name in run.names:
        assert (total_histogram(events, name) == run[name].histogram.sum(axis=0)).all()
        steps = [event.step for event in events.Scalars(f"max_abs/{name}")]
        assert steps == sorted(set(steps))
        assert len(steps) <= 200


def test_a_long_run_is_thinned_without_loss(long_run, tmp_path):
    run = probe.load(long_run)
    run.to_tensorboard(tmp_path)
    assert_holds_the_overflow(read(tmp_path), run)


def test_live_events_write_each_step_once(long_run, tmp_path):
    run, live = probe.load(long_run), LiveEvents(tmp_path)
    finding = probe.Finding("error", "non-finite", "here", "It broke.", "")
    live.write(data_of(window(run, 0, 0)), [])
    for stop in [1, 1, *range(250, 100_001, 250)]:
        live.write(data_of(window(run, max(stop - 400, 0), stop)), [finding] * (stop > 500))
    assert max(scalars(read(tmp_path), "run/loss")) == 99_999
    live.close()
    live.close()
    events = read(tmp_path)
    assert_holds_the_overflow(events, run)
    assert [event.step for event in events.Tensors("findings")] == [749]


def test_a_missing_tensorboard_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard.compat.proto", None)
    with pytest.raises(ImportError, match="pip install tensorboard"):
        LiveEvents(tmp_path)


@pytest.mark.parametrize("is_live", [False, True])
def test_norms_and_ratios(tmp_path, is_live):
    run = write_with_weights(tmp_path / "run")
    if is_live:
        with contextlib.closing(LiveEvents(tmp_path / "events")) as live:
            for stop in range(1, 7):
                live.write(data_of(window(run, 0, stop)), [])
    else:
        run.to_tensorboard(tmp_path / "events")
    events = read(tmp_path / "events")
    units = {"run/grad_norm": 5, "norm/grad/m/a/kernel": 3, "update_ratio/m/a/kernel": 0.01}
    for tag, unit in units.items():
        expected = {step: unit * (step + 1) for step in range(6)}
        assert scalars(events, tag) == pytest.approx(expected, rel=1e-5)
