"""Fits on whichever backend Keras has. test_keras.py calls each of these on all three."""

import functools
import warnings

import keras
import numpy as np
from keras import layers

import probe
from tests import reference, scaled_reference
from tests.scaler.uses import uneven_run

RNG = np.random.default_rng(0)
X = np.float32(RNG.normal(size=(32, 4)))
Y = X.sum(1, keepdims=True) / 4
TOKENS = RNG.integers([1, 1, 0, 0, 0], 4, size=(32, 5))


def strictly(scenario, *arguments):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = scenario(*arguments)
    assert not [w for w in caught if str(w.message).startswith("probe")], list(map(str, caught))
    return result


def fresh(policy="mixed_float16"):
    keras.backend.clear_session()
    keras.mixed_precision.set_global_policy(policy)
    keras.utils.set_random_seed(0)


def stack(*middle, optimizer="adam", loss="mse", **options):
    parts = [keras.Input((4,)), layers.Dense(8, "relu", name="hidden"), *middle]
    model = keras.Sequential([*parts, layers.Dense(1, name="head")], name="net")
    model.compile(optimizer, loss, **options)
    return model


def fit(model, *callbacks, x=X, y=Y, **options):
    settings = {"batch_size": 8, "shuffle": False, "verbose": 0, **options}
    return model.fit(x, y, callbacks=list(callbacks), **settings).history


def masked_model():
    tokens = keras.Input((5,), dtype="int32")
    x = layers.Embedding(4, 4, mask_zero=True, name="words")(tokens)
    x = layers.Dropout(0.5, name="drop")(layers.Dense(4, name="mix")(x))
    x = layers.BatchNormalization(name="norm")(layers.GlobalAveragePooling1D(name="pool")(x))
    model = keras.Model(tokens, layers.Dense(1, name="head")(x), name="net")
    model.compile("adam", "mse")
    return model


def everything_recorded():
    """Gives each tensor's size at each step, and the runs' figures with and without probe."""
    losses, callback = [], probe.Callback(activations=True, weights=True, logs=True)
    for callbacks in ([], [callback]):
        fresh()
        model = masked_model()
        logs = fit(model, *callbacks, x=TOKENS, epochs=2, validation_data=(TOKENS, Y))
        losses.append(logs["loss"] + logs["val_loss"])
    np.testing.assert_allclose(*losses, rtol=1e-2)  # the mask reached the pooling
    run = callback.history()
    for weight in model.weights:
        reference.assert_matches(run[f"weight/{weight.path}"], weight.numpy(), step=-1)
    assert run.applied.sum() == int(model.optimizer.iterations) == 8 - sum(logs["skipped_steps"])
    assert logs["loss_scale"][-1] == run.loss_scale[-1]
    np.testing.assert_allclose(run.loss[:4].mean(), logs["loss"][0], rtol=1e-3)
    return {name: run[name].size.tolist() for name in run.names}


def gradients_are_exact_and_weights_unchanged(options):
    """At a rate of 1 from zero, SGD's first step leaves minus the gradient in a weight."""
    weights, callback = [], probe.Callback()
    for callbacks in ([], [callback]):
        fresh("float32")
        model = stack(layers.Dropout(0.2), optimizer=keras.optimizers.SGD(1.0), **options)
        fit(model, *callbacks, x=X[:8] / 8, y=Y[:8] / 8)
        first = model.layers[0].bias.numpy()
        fit(model, *callbacks, x=X / 8, y=Y / 8)
        weights.append([weight.tobytes() for weight in model.get_weights()])
    assert weights[0] == weights[1]
    run = callback.history()
    assert run.steps.tolist() == list(range(5))
    reference.assert_matches(run["grad/net/hidden/bias"], first, step=0)


def _unused_layer():
    class Unused(layers.Layer):
        def build(self, shape):
            self.spare = self.add_weight((2,), name="spare")

        def call(self, x):
            return x

    return stack(Unused(name="unused"))


def _tiny_loss(y, out):
    return keras.ops.square(out - y) * 1e-7


_measured = lambda: probe.LossScaleOptimizer(keras.optimizers.Adam())  # noqa: E731
FAULTS = {
    "healthy": (stack, X),
    "probe's scaler": (lambda: stack(optimizer=_measured()), X),
    "forward overflow": (lambda: stack(layers.Rescaling(1e6, name="grow")), X),
    "NaN data": (functools.partial(stack, auto_scale_loss=False), X * np.nan),
    "underflow": (functools.partial(stack, loss=_tiny_loss, auto_scale_loss=False), X),
    "unused weight": (_unused_layer, X),
}


def findings(fault):
    fresh()
    (build, x), callback = FAULTS[fault], probe.Callback(activations=True)
    fit(build(), callback, x=x, epochs=10)
    return [(finding.severity, finding.kind) for finding in callback.history().findings()]


def scales_chosen():
    fresh("float32")
    w, scales = keras.Variable([0.0]), []
    optimizer = probe.LossScaleOptimizer(keras.optimizers.SGD(0.0))
    for size, offset in zip(*(each[::2] for each in uneven_run()), strict=True):
        optimizer.scale_loss(keras.ops.convert_to_tensor(offset))
        with np.errstate(all="ignore"):
            gradient = np.float32([np.float16(size * optimizer.dynamic_scale.numpy())])
        optimizer.apply([keras.ops.convert_to_tensor(gradient)], [w])
        scales.append(float(optimizer.dynamic_scale.numpy()))
    return scales


def steps_before_stopping():
    fresh()
    callback = probe.Callback(stop_on_error=True)
    fit(stack(layers.Rescaling(1e6)), callback, epochs=100)
    return len(callback.history().steps)


def float8_findings(leap):
    """The batch of step 9 is `leap` times as large as the others."""
    weights, callback = [], probe.Callback()
    x = np.tile(X, (3, 1))
    x[72:80] *= leap
    for callbacks in ([], [callback]):
        fresh("float32")
        model = stack()
        model.quantize("float8")
        fit(model, *callbacks, x=x, y=np.tile(Y, (3, 1)))
        weights.append([weight.tobytes() for weight in model.get_weights()])
    assert weights[0] == weights[1]
    run = callback.history()
    assert len(run.names) == 4
    times = np.abs(x[72:80]).max() / np.abs(x[:64]).max()
    return times, [(f.kind, f.step, f.where, f.message) for f in run.findings()]


def errors_of_weights():
    fresh("float32")
    callback = probe.Callback(target="nvfp4", weights=True, activations=True)
    model = stack(layers.Dense(40, name="wide"))
    fit(model, callback)
    run = callback.history()
    for weight in model.weights:
        scaled_reference.assert_step(run[f"weight/{weight.path}"], -1, weight.numpy(), "nvfp4")
    assert run.target == "nvfp4" and (run["act/wide"].error > 0.05).all()
