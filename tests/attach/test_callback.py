import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import probe
from tests.training import data, small_model, weight_bytes

pytestmark = pytest.mark.filterwarnings("error:probe")
both = pytest.mark.parametrize("k", [keras, tf_keras], ids=["keras3", "keras2"])


def compiled_model(k, scale=2.0**19, accumulate=None, **options):
    model = small_model(k)
    extra = {"gradient_accumulation_steps": accumulate} if accumulate else {}
    inner = k.optimizers.Adam(0.01, **extra)
    model.compile(
        k.mixed_precision.LossScaleOptimizer(inner, initial_scale=scale), "mse", **options
    )
    return model


def fit(model, *callbacks, epochs=2, **options):
    x, y = data(44)  # six batches, the last of them short
    options = dict(batch_size=8, shuffle=False, verbose=0, epochs=epochs) | options
    return model.fit(x, y, callbacks=list(callbacks), **options)


@both
@pytest.mark.parametrize(
    "options",
    [
        dict(jit_compile=False),
        dict(jit_compile=True),
        dict(jit_compile=False, steps_per_execution=4),
        dict(jit_compile=True, steps_per_execution=4),
        dict(run_eagerly=True),
    ],
    ids=str,
)
def test_every_step_is_seen_and_training_is_unchanged(k, options, tmp_path):
    plain, model = compiled_model(k, **options), compiled_model(k, **options)
    fit(plain, validation_data=data())
    callback = probe.Callback(logdir=tmp_path, activations=True)
    losses = fit(model, callback, validation_data=data()).history["loss"]
    assert weight_bytes(model) == weight_bytes(plain)

    run = probe.load(tmp_path)
    assert run.steps.tolist() == list(range(12))
    assert run["act/hidden"].size.tolist() == ([64] * 5 + [32]) * 2
    assert np.average(run.loss[6:], weights=[2] * 5 + [1]) == pytest.approx(losses[1], rel=2e-3)
    skipped = ~run.applied
    assert 0 < skipped.sum() < 12
    assert run.loss_scale.tolist() == (2.0 ** (19 - np.cumsum(skipped) + skipped)).tolist()
    infs = sum(run[name].infs + run[name].nans for name in run.names if name.startswith("grad/"))
    assert (infs > 0).tolist() == skipped.tolist()
    assert run[run.names[-1]].max_abs[-1] > 100  # still scaled


def test_gradient_accumulation():
    model, callback = compiled_model(keras, scale=8.0, accumulate=3), probe.Callback()
    fit(model, callback)
    assert (len(callback.history().steps), int(model.optimizer.iterations)) == (12, 4)


@both
def test_the_model_is_as_it_was_afterwards(k, tmp_path):
    model, callback = compiled_model(k, scale=8.0), probe.Callback(activations=True)
    fit(model)
    before = (set(vars(model)), len(model.variables), k.layers.Layer.__call__)
    fit(model, callback)
    assert (set(vars(model)), len(model.variables), k.layers.Layer.__call__) == before
    fit(model)
    assert len(callback.history().steps) == 12
    fit(model, callback, epochs=1)
    assert callback.history().steps.tolist() == list(range(12, 30))

    model.save(tmp_path / "model.keras")
    assert weight_bytes(k.models.load_model(tmp_path / "model.keras")) == weight_bytes(model)
    model.export(str(tmp_path / "export"))
    exported = (tmp_path / "export" / "saved_model.pb").read_bytes()
    assert b"numerics_probe" not in exported
    assert b"ProbeRecord" not in exported


@both
def test_a_fit_that_raises_keeps_its_steps_and_lets_go(k):
    def fail(epoch, logs):
        raise KeyboardInterrupt

    model, callback = compiled_model(k), probe.Callback()
    with pytest.raises(KeyboardInterrupt):
        fit(model, callback, k.callbacks.LambdaCallback(on_epoch_end=fail))
    fit(model)
    assert len(callback.history().steps) == 6


@both
def test_a_train_step_of_ones_own_with_two_optimizers(k, tmp_path):
    class Pair(k.Model):
        def __init__(self):
            super().__init__()
            self.nets = [k.layers.Dense(n, name=f"net{n}") for n in (1, 2)]
            self.steppers = [k.optimizers.SGD(0.0), k.optimizers.SGD(0.0)]
            self(data()[0])

        def call(self, x):
            return [net(x) for net in self.nets]

        @tf.function
        def train_step(self, batch):
            for index, (net, optimizer) in enumerate(zip(self.nets, self.steppers, strict=True)):
                with tf.GradientTape() as tape:
                    loss = tf.reduce_mean(net(batch[0])) * 0 + index + 1
                variables = net.trainable_variables
                optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables))  # noqa: B905
            return {"loss": loss}

    model = Pair()
    model.compile()
    fit(model)
    callback = probe.Callback(logdir=tmp_path, activations=True)
    fit(model, callback)
    first, second = probe.runs(tmp_path)
    assert (first.loss.tolist(), second.loss.tolist()) == ([1] * 12, [2] * 12)
    assert all("net1" in name for name in first.names)
    assert all("net2" in name for name in second.names)
    assert len(second.names) == 4
    assert callback.history(model.steppers[1]).label == second.label != first.label
