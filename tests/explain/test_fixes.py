"""A fix that is called verified works when it is followed to the letter."""

import re

import keras
import numpy as np
import pytest
import tensorflow as tf

import probe
from probe._tf.replay.explaining import explain
from tests.cases import ANSWERS, FAILURES
from tests.cases.case import scaled, seeded
from tests.explain.helpers import at_steps, errors
from tests.explain.models import X, Y, compiled
from tests.explain.plan.models import transformer


def followed(fix, name):
    """The case, changed as the words of the fix say."""
    # Variables get their dtype when they are made. These cases' fixed variants change only that.
    case = FAILURES[name](fixed=fix.startswith("keep") or "let the scale fall" in fix)
    for path in layers_in(fix):
        case.model.get_layer(path.rpartition("/")[2]).dtype_policy = "float32"
    if constant := re.search(r"such as (\S+)", fix):
        case.model.get_layer(case.culprit).fill = float(constant[1])
    if bits := re.search(r"initial_scale=2.0\*\*(\d+)", fix):
        inner = case.optimizer.from_config(case.optimizer.get_config())
        case.optimizer = scaled(inner, initial_scale=2.0 ** int(bits[1]))
        case.optimizer.build(case.model.trainable_variables)
    return case


def layers_in(fix):
    found = re.match(r'give layers? (.*) dtype="float32"', fix)
    return found[1].split(", ") if found else []


@pytest.mark.parametrize(
    "name",
    [
        "adam_epsilon",
        "average_stalls",
        "bf16_accumulation",
        "empty_row",
        "gradient_underflow",
        "ids_rounded",
        "mask_constant",
        "mean_count_overflow",
        "poisoned_statistics",
        "raw_input_overflow",
        "scale_floor",
        "swallowed_updates",
        "where_untaken_exp",
    ],
)
def test_a_verified_fix_trains(name):
    ((finding, *_),) = at_steps(FAILURES[name](fixed=False), ANSWERS[name].step)
    assert finding.verified
    case = followed(finding.fix[: finding.fix.index("(tried on this step")], name)
    step = tf.function(case.train_step)
    losses = [float(step(*batch)) for batch in case.batches]
    assert np.isfinite(losses).all()
    assert np.median(losses[-5:]) < losses[0] / 4
    assert all(np.isfinite(weight).all() for weight in case.model.get_weights())


@pytest.mark.parametrize("name", ["single_unit", "unscaled_never_scaled"])
def test_a_fix_that_was_not_tried_says_so(name):
    ((finding, *_),) = at_steps(FAILURES[name](fixed=False), 0)
    assert not finding.verified
    assert finding.fix.endswith("(not tried).")


class RmsNorm(keras.layers.Layer):
    def call(self, x):
        return x * tf.math.rsqrt(tf.reduce_mean(x * x, -1, keepdims=True))


def test_a_fix_names_the_layer_in_every_repeated_block():
    def layers():
        gains = [1000, *[1] * 9]
        blocks = [(keras.layers.Rescaling(gain), RmsNorm()) for gain in gains]
        return [keras.layers.Dense(8), *tf.nest.flatten(blocks), keras.layers.Dense(1)]

    model = compiled(layers, policy="mixed_float16")
    finding = errors(explain(model, X, Y))[0]
    assert finding.verified
    norms = [f"net/{layer.name}" for layer in model.layers if isinstance(layer, RmsNorm)]
    assert layers_in(finding.fix) == norms


def test_a_fix_names_the_layer_that_the_user_made_and_not_its_parts():
    def layers():
        return [keras.layers.Reshape((-1, 1), dtype="float32"), keras.layers.GRU(1, name="gru")]

    (finding,) = errors(explain(compiled(layers, policy="mixed_float16"), 1e5 * X, Y))
    assert layers_in(finding.fix) == ["net/gru"]


def test_a_gain_is_not_swapped_for_a_smaller_one():
    def layers():
        return [keras.layers.Dense(1), keras.layers.Rescaling(1e5, name="gain")]

    finding = errors(explain(compiled(layers, policy="mixed_float16"), X, Y))[0]
    assert finding.verified
    assert "net/gain" in layers_in(finding.fix)


def test_where_layers_need_casts_between_them_the_fix_is_a_plan():
    """Another mask constant would make the loss finite, but leave the norms overflowing."""
    with seeded():
        model, batch = transformer(keras, dropout=0.0, gains=(1e3, 1.0))
    (finding,) = errors(explain(model, *batch))
    assert finding.verified
    assert "probe.plan(model, *batch).apply(model) (tried" in finding.fix
    probe.plan(model, *batch).apply(model)
    assert not errors(explain(model, *batch))


def test_a_fix_is_widened_past_the_layer_that_would_overflow_next():
    def layers():
        squash = keras.layers.Activation("tanh", name="c")
        return [*(keras.layers.Dense(8, name=name) for name in "ab"), squash, keras.layers.Dense(1)]

    model = compiled(layers, policy="mixed_float16")
    (finding,) = errors(explain(model, 1e5 * X, Y))
    assert finding.verified
    assert finding.remedy.layers[:2] == ("net/a", "net/b")
    assert {layer.dtype_policy.name for layer in model.layers} == {"mixed_float16"}


def test_a_fix_that_would_crash_the_model_is_not_given():
    class Residual(keras.Model):
        def __init__(self):
            super().__init__()
            self.grow = keras.layers.Lambda(lambda t: tf.math.log1p(tf.cosh(t)))
            self.head = keras.layers.Dense(1)

        def call(self, x):
            return self.head(tf.cast(x, tf.float16) + self.grow(x))

    with seeded():
        model = Residual()
    (finding,) = explain(lambda x: model(x), 9 * X, training=False)
    assert not finding.verified
    assert "probe.plan(model, *batch, loss=your_loss).apply(model) (not tried)" in finding.fix
    assert 'dtype="float32"' not in finding.fix
    assert "was tried, and is not enough" in finding.fix


@pytest.mark.parametrize(("small", "lack"), [(1e-2, ""), (2e-8, "% off"), (1e-9, "exactly zero")])
def test_a_lower_scale_is_verified_only_if_every_gradient_survives_it(small, lack):
    with seeded() as rng:
        inputs = keras.Input((8,))
        heads = [keras.layers.Dense(1, name=name)(inputs) for name in ("big", "small")]
    model, x = keras.Model(inputs, heads), rng.normal(size=(64, 8)).astype("float32")
    optimizer = keras.optimizers.Adam(loss_scale_factor=2.0**15)
    model.compile(optimizer, ["mse", "mse"], loss_weights=[1e3, small], auto_scale_loss=False)
    findings = explain(model, x, [x[:, :1], x[:, 1:2]])
    (finding,) = (found for found in findings if found.kind == "loss-scale-too-high")
    assert finding.verified == (not lack) == ("small is then" not in finding.fix)
    assert lack in finding.fix


def test_a_fix_that_leaves_a_second_fault_is_not_verified():
    case = FAILURES["raw_input_overflow"](fixed=False)

    def step(x, y):
        with tf.GradientTape() as tape:
            loss = 1e-9 * case.loss_fn(y, case.model(x))
        tape.gradient(loss, case.model.trainable_variables)
        return loss

    finding = explain(step, *case.batches[0])[0]
    assert (finding.kind, finding.verified) == ("overflow", False)
    assert 'dtype="float32"' in finding.fix
    assert "is not enough: the gradient of" in finding.fix
