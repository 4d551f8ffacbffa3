"""What happens during training: logging, stopping, explaining and TensorBoard."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import probe
from tests.training import MODES, compiled, data, small_model, tape_step, weight_bytes

pytestmark = pytest.mark.filterwarnings("error:probe")


def overflowing_model(k=keras, **options):
    """Its inputs are too large for float16, so every step is skipped."""
    k.mixed_precision.set_global_policy("mixed_float16")
    k.utils.set_random_seed(0)
    model = k.Sequential(
        [k.Input((4,)), k.layers.Rescaling(1e-5, name="rescale"), k.layers.Dense(1)]
    )
    model.compile("adam", "mse", **options)
    x, y = data(200)
    return model, dict(x=x * 1e6, y=y, batch_size=4, verbose=0, shuffle=False)


def test_an_error_is_logged_once(caplog):
    with probe.Probe() as watcher:
        for _ in range(40):
            watcher.record([tf.constant(np.nan)], loss=np.nan)
            watcher._session.pipeline.review()
    assert len([record for record in caplog.records if record.name == "probe"]) == 1


@pytest.mark.parametrize("mode", MODES)
def test_a_tape_loop_can_be_stopped(mode):
    model, optimizer = small_model(), keras.optimizers.SGD(0.01)
    watcher = probe.Probe(model, optimizer, stop_on_error=True)
    step, (x, y) = compiled(tape_step(model, optimizer, watcher), mode), data()
    for _ in range(5):
        step(x, y)
    with pytest.raises(probe.NumericsError) as caught:
        for _ in range(100):
            step(x * np.nan, y)
    assert caught.value.findings[0].step == 5
    assert 5 < len(watcher.history().steps) <= 16


def test_fit_can_be_stopped():
    model, arguments = overflowing_model()
    callback = probe.Callback(stop_on_error=True)
    model.fit(**arguments, epochs=20, callbacks=[callback])
    assert len(callback.history().steps) < 50


@pytest.mark.parametrize(
    ("k", "options"),
    [(keras, {}), (keras, dict(steps_per_execution=4)), (tf_keras, dict(steps_per_execution=2))],
)
def test_fit_explains_its_own_fault_and_saves_the_cause(k, options, tmp_path):
    model, arguments = overflowing_model(k, **options)
    model.fit(**arguments, callbacks=[probe.Callback(logdir=tmp_path, explain=True)])
    run = probe.load(tmp_path)
    assert len(run.steps) == 50
    assert any(f.severity == "error" and "rescale" in f.where for f in run.findings())


@pytest.mark.parametrize("k", [keras, tf_keras])
def test_borrowing_a_batch_to_explain_does_not_change_training(k):
    weights = []
    for callbacks in ([], [probe.Callback(explain=True)]):
        model = small_model(k, "float32")
        model.compile("adam", "mse", steps_per_execution=3)
        model.fit(*data(44), batch_size=4, epochs=2, shuffle=False, verbose=0, callbacks=callbacks)
        weights.append(weight_bytes(model))
    assert weights[0] == weights[1]


def test_explain_adds_no_step_to_a_probe():
    model, optimizer = small_model(), keras.optimizers.SGD(0.01)
    watcher = probe.Probe(model, optimizer, activations=True)
    step = tf.function(lambda x, y: tape_step(model, optimizer, watcher)(x, y)[0])
    step(*data())
    assert not [f for f in probe.explain(step, *data()) if f.severity != "note"]
    step(*data())
    assert watcher.history()["act/hidden"].size.tolist() == [256, 256]


def test_tensorboard_is_written_during_training(tmp_path):
    with probe.Probe(tensorboard=tmp_path) as watcher:
        for i in range(3):
            watcher.record({"w": tf.ones(3)}, loss=float(i))
    events = EventAccumulator(str(tmp_path / "probe-0")).Reload()
    (tag,) = (tag for tag in events.Tags()["scalars"] if tag.endswith("loss"))
    assert events.Scalars(tag)[-1].value == 2
