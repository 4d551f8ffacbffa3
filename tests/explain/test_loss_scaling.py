"""Loss scaling, Keras's and hand-written, done right and done wrong."""

import keras
import pytest
import tensorflow as tf

from probe._tf.replay.explaining import explain
from tests.cases.case import mlp, mse, regression, scaled, seeded
from tests.explain.helpers import errors, kinds


def same(x):
    return x


def explain_step(optimizer, scale=same, treat=same, returns_loss=True):
    with seeded() as rng:
        model = mlp()

    def step(x, y):
        with tf.GradientTape() as tape:
            loss = mse(y, model(x))
            target = scale(loss)
        gradients = [treat(g) for g in tape.gradient(target, model.trainable_variables)]
        optimizer.apply_gradients(zip(gradients, model.trainable_variables, strict=True))
        return loss if returns_loss else None

    return explain(step, *regression(rng, steps=1)[0])


def clip(gradient):
    return tf.clip_by_norm(gradient, 1.0)


KERAS = {
    "right": (lambda o: o.scale_loss, same, None),
    "forgotten": (lambda o: same, same, "forgotten"),
    "doubled": (lambda o: lambda loss: o.scale_loss(o.scale_loss(loss)), same, "doubled"),
    "doubled_by_hand": (lambda o: lambda loss: o.scale_loss(loss * 512), same, "doubled"),
    "unscaled_twice": (lambda o: o.scale_loss, lambda g: g / 1024, "unscaled-twice"),
    "clipped_by_norm": (lambda o: o.scale_loss, clip, "clipped"),
    "clipped_by_value": (lambda o: o.scale_loss, lambda g: tf.clip_by_value(g, -1, 1), "clipped"),
}


@pytest.mark.parametrize("is_dynamic", [True, False])
@pytest.mark.parametrize("name", KERAS)
def test_keras_scaling(name, is_dynamic):
    scale, treat, kind = KERAS[name]
    if is_dynamic:
        optimizer = scaled(keras.optimizers.SGD(), initial_scale=1024.0)
    else:
        optimizer = keras.optimizers.SGD(loss_scale_factor=1024.0)
    findings = explain_step(optimizer, scale(optimizer), treat)
    assert kinds(errors(findings)) == [f"loss-scale-{kind}"] * bool(kind)


def test_forgotten_scaling_is_found_when_the_step_returns_nothing():
    findings = explain_step(scaled(keras.optimizers.SGD()), returns_loss=False)
    assert kinds(findings) == ["loss-scale-forgotten"]


def test_term_added_after_scaling():
    optimizer = scaled(keras.optimizers.SGD(), initial_scale=16.0)
    findings = explain_step(optimizer, lambda loss: optimizer.scale_loss(loss) + 9 * loss**2)
    assert kinds(findings) == ["loss-scale-partial"]


@pytest.mark.parametrize(
    ("factor", "treat", "kind"),
    [
        (1000.0, lambda g: g / 1000, None),
        (1024.0, lambda g: 1e-2 * clip(g / 1024), None),
        (1024.0, same, "not-unscaled"),
        (1024.0, lambda g: g / 1024 / 1024, "unscaled-twice"),
        (1024.0, lambda g: clip(g) / 1024, "clipped"),
        (None, lambda g: g / 1024, "forgotten"),
        (2.0**24, lambda g: g / 2.0**24, "too-high"),
    ],
)
def test_hand_written_scaling(factor, treat, kind):
    findings = explain_step(keras.optimizers.SGD(), lambda x: x * factor if factor else x, treat)
    assert kinds(findings) == [f"loss-scale-{kind}"] * bool(kind)


def test_overflow_that_a_dynamic_scale_skips_is_a_note():
    optimizer = scaled(keras.optimizers.SGD(), initial_scale=2.0**20)
    (finding,) = explain_step(optimizer, optimizer.scale_loss)
    assert (finding.severity, finding.kind) == ("note", "routine-overflow")


@pytest.mark.parametrize("options", [{"clipnorm": 1e-3}, {"gradient_accumulation_steps": 4}])
def test_inner_optimizer_may_clip_and_accumulate(options):
    optimizer = scaled(keras.optimizers.Adam(**options), initial_scale=1024.0)
    assert not explain_step(optimizer, optimizer.scale_loss)


def test_gradients_may_be_accumulated_while_scaled():
    optimizer = scaled(keras.optimizers.SGD(), initial_scale=1024.0)
    shapes = [(8, 16), (16,), (16, 1), (1,)]
    earlier = {shape: tf.Variable(tf.fill(shape, 500.0), trainable=False) for shape in shapes}
    assert not explain_step(optimizer, optimizer.scale_loss, lambda g: g + earlier[tuple(g.shape)])


@pytest.mark.parametrize("is_mixed_up", [False, True])
def test_two_optimizers(is_mixed_up):
    with seeded() as rng:
        models = [mlp(), mlp()]
    optimizers = [scaled(keras.optimizers.Adam(), initial_scale=s) for s in (64.0, 1024.0)]

    def step(x, y):
        for model, optimizer in zip(models, optimizers, strict=True):
            with tf.GradientTape() as tape:
                loss = mse(y, models[0](x) + models[1](x))
                target = (optimizers[0] if is_mixed_up else optimizer).scale_loss(loss)
            variables = model.trainable_variables
            optimizer.apply(tape.gradient(target, variables), variables)

    findings = explain(step, *regression(rng, steps=1)[0])
    assert bool(findings) == is_mixed_up
    assert all(kind.startswith("loss-scale") for kind in kinds(findings))
