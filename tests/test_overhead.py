import keras
import numpy as np
import pytest
import tensorflow as tf

import probe
from probe._attach.session import Session
from probe._core.timing import estimate, interleave
from tests.training import compiled, data, small_model, tape_step, weight_bytes


@pytest.mark.parametrize("mode", ["eager", "graph"])
@pytest.mark.parametrize("has_probe", [False, True])
def test_only_the_watched_copy_records_and_nothing_is_changed(mode, has_probe, monkeypatch):
    model, optimizer = small_model(), keras.optimizers.Adam()
    watcher = probe.Probe(model, activations=True) if has_probe else None
    step = compiled(tape_step(model, optimizer, watcher), mode)
    step(*data())
    before, finished, close = weight_bytes(model), [], Session.close

    def read_and_close(session):
        finished.append(session.history(0)["act/hidden"])
        close(session)

    monkeypatch.setattr(Session, "close", read_and_close)

    result = probe.overhead(step, *data(), seconds=1e-3, activations=True)
    assert result.added.low <= result.added.value <= result.added.high
    assert "Two unwatched copies" in str(result)
    assert finished[0].size.tolist() == [256] * (result.rounds + 3)
    assert (weight_bytes(model), int(optimizer.iterations)) == (before, 1)
    step(*data())
    assert not watcher or watcher.history().steps.tolist() == [0, 1]


def test_a_step_with_nothing_to_record_is_refused():
    with pytest.raises(ValueError, match="neither calls"):
        probe.overhead(lambda: tf.ones(1))


def test_rounds_are_paired_and_the_interval_covers_the_median():
    times = interleave({"a": lambda: 1.0, "b": lambda: 2.0}, seconds=0, min_rounds=5)
    assert (times["b"] / times["a"]).tolist() == [2] * 5
    found = estimate(np.random.default_rng(0).normal(3, 1, 400))
    assert 2.7 < found.low < 3 < found.high < 3.3
