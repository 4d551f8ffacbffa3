"""Plans, in both versions of Keras."""

import functools
import json
import re

import numpy as np
import pytest
import tensorflow as tf

import probe
from tests.explain.plan import models


def build(keras, builder, policy="float32"):
    keras.utils.set_random_seed(0)
    keras.mixed_precision.set_global_policy(policy)
    made = builder(keras)
    keras.mixed_precision.set_global_policy("float32")
    return made


@functools.cache
def plan_of(keras, builder, policy="mixed_float16"):
    model, batch = build(keras, builder)
    return probe.plan(model, *batch, policy=policy)


def dtypes(model):
    return [layer.compute_dtype for layer in model._flatten_layers()]


def in_float32(model):
    layers = [layer for layer in model._flatten_layers() if "Input" not in type(layer).__name__]
    return {layer.name for layer in layers if layer.compute_dtype == "float32"}


def squared_error(model, x, y):
    return tf.reduce_mean(tf.square(tf.cast(model(x), tf.float32) - y))


def loss_on(model, batch):
    return model.evaluate(*batch, verbose=0)


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_a_healthy_model_is_safe_and_gets_the_whole_policy(keras, policy):
    model, _ = build(keras, models.healthy_cnn)
    plan = plan_of(keras, models.healthy_cnn, policy)
    assert (plan.safe, plan.verified) == (True, True)
    assert str(plan).startswith(f"{policy} is safe as it is.")
    plan.apply(model)
    assert in_float32(model) == set()
    assert hasattr(model.optimizer, "inner_optimizer") == (policy == "mixed_float16")


def test_dropout_inside_a_recurrent_layer_is_not_taken_for_an_error(keras):
    assert plan_of(keras, models.masked_lstm).safe


@pytest.mark.parametrize(
    ("builder", "layers", "reason"),
    [
        (models.large_inputs, {"first", "norm"}, "its input reaches 232,503"),
        (models.backward_overflow, {"middle"}, "gradient of Log"),
        (models.underflow, {"middle"}, "gradient of Xlogy"),
        (models.cancellation, {"middle"}, "the loss is 15% off"),
        (models.float32_only, {"middle"}, "raises TypeError"),
        (models.large_own_ops, {"energy"}, "Square reaches"),
    ],
)
def test_only_the_layers_at_fault_stay_in_float32(keras, builder, layers, reason):
    model, batch = build(keras, builder)
    exact, plan = loss_on(model, batch), plan_of(keras, builder)
    assert (plan.safe, plan.verified) == (False, True)
    assert reason in str(plan)
    plan.apply(model)
    assert in_float32(model) == layers
    assert loss_on(model, batch) == pytest.approx(exact, rel=0.01)


@pytest.mark.parametrize("builder", [models.cancellation, models.cancellation_far_from_its_targets])
def test_bfloat16_lacks_the_precision_too(keras, builder):
    model, batch = build(keras, builder)
    exact, plan = loss_on(model, batch), plan_of(keras, builder, "mixed_bfloat16")
    assert (plan.safe, plan.verified) == (False, True)
    assert "with it in bfloat16" in str(plan)
    plan.apply(model)
    assert loss_on(model, batch) == pytest.approx(exact, rel=0.01)
    if builder is models.cancellation and not is_near_with_middle_alone(keras, exact):
        assert in_float32(model) == {"middle", "head"}
    else:
        assert in_float32(model) == {"middle"}


def is_near_with_middle_alone(keras, exact):
    """Without oneDNN, a CPU's bfloat16 product is biased by about the whole limit."""
    model, (x, y) = build(keras, models.cancellation, "mixed_bfloat16")
    h = tf.cast(model.first(x), tf.float32)
    out = model.head(h + ((h + 3000) - 3000))
    return np.mean(np.square(tf.cast(out, tf.float32) - y)) == pytest.approx(exact, rel=0.01)


def test_a_model_that_any_rounding_upsets_is_not_excused(keras):
    def gradient():
        with tf.GradientTape() as tape:
            loss = squared_error(model, *batch)
        return tape.gradient(loss, model.first.kernel).numpy()

    model, batch = build(
        keras, lambda keras: models.around(keras, lambda x: tf.sin(3000 * x) / 300)
    )
    exact, plan = gradient(), probe.plan(model, *batch)
    plan.apply(model)
    assert not plan.safe
    assert np.linalg.norm(gradient() - exact) < 0.25 * np.linalg.norm(exact)


def test_bfloat16_has_the_range_that_float16_lacks(keras):
    assert plan_of(keras, models.large_inputs, "mixed_bfloat16").safe


def test_shared_layers_dict_inputs_and_stored_statistics(keras):
    model, batch = build(keras, models.two_towers)
    exact = loss_on(model, batch)
    plan_of(keras, models.two_towers).apply(model)
    assert in_float32(model) & {"norm", "shared", "head"} == {"norm"}
    assert loss_on(model, batch) == pytest.approx(exact, rel=0.01)


def test_repeated_blocks_are_treated_alike_and_keep_their_matrices_in_float16(keras):
    model, _ = build(keras, models.transformer)
    unseen = models.tokens(seed=1)
    exact, plan = loss_on(model, unseen), plan_of(keras, models.transformer)
    plan.apply(model)
    first, second = map(dtypes, model.stack.blocks)
    assert first == second
    assert in_float32(model).isdisjoint({"q", "k", "v", "up", "down"})
    assert loss_on(model, unseen) == pytest.approx(exact, rel=0.01)
    assert re.search(r"stack/block_\*/attention +2 +it is given a mask", str(plan))
    assert re.search(r"mixed_float16 +not finite +not finite\nwith this plan .*%", str(plan))
    assert "93.9% of the matrix work is in float16" in str(plan)


@pytest.mark.parametrize("jit", [False, True])
def test_the_planned_model_trains_as_float32_does(keras, jit):
    def losses(is_planned):
        model, batch = build(keras, functools.partial(models.transformer, dropout=0.0))
        if is_planned:
            plan_of(keras, models.transformer).apply(model)
        model.compile(keras.optimizers.Adam(0.003), model.loss, jit_compile=jit and is_planned)
        return model.fit(*batch, epochs=10, shuffle=False, verbose=0).history["loss"]

    exact = losses(is_planned=False)
    assert exact[-1] < 0.95 * exact[0]
    assert losses(is_planned=True) == pytest.approx(exact, rel=0.01)


def test_weights_and_a_saved_plan_carry_over_to_a_new_model(keras, tmp_path):
    (model, batch), (other, _) = build(keras, models.transformer), build(keras, models.transformer)
    plan = plan_of(keras, models.transformer)
    plan.apply(model)
    model.train_on_batch(*batch)
    model.save_weights(tmp_path / "model.weights.h5")
    plan.save(tmp_path / "plan.json")

    loaded = probe.Plan.load(tmp_path / "plan.json")
    assert (str(loaded), loaded.safe, loaded.verified) == (str(plan), False, True)
    loaded.apply(other)
    other.train_on_batch(*models.tokens(seed=1))
    other.load_weights(tmp_path / "model.weights.h5")
    np.testing.assert_array_equal(other(batch[0]), model(batch[0]))


@pytest.mark.parametrize("policy", ["float32", "mixed_float16", "mixed_bfloat16"])
def test_a_model_built_in_any_policy_is_left_as_it_was(keras, policy):
    model, batch = build(keras, models.large_inputs, policy)
    before = dtypes(model), model.get_weights(), model.optimizer, model(batch[0]).numpy()
    plan = probe.plan(model, *batch)
    after = dtypes(model), model.get_weights(), model.optimizer, model(batch[0]).numpy()
    np.testing.assert_equal(after, before)
    assert (plan.safe, plan.verified) == (False, True)
    plan.apply(model)
    exact = loss_on(*build(keras, models.large_inputs))
    assert loss_on(model, batch) == pytest.approx(exact, rel=0.01)


def test_a_layer_with_no_room_for_a_larger_batch_is_not_safe(keras):
    model, (x, y) = build(keras, models.large_inputs)
    plan = probe.plan(model, x / 8, y)
    assert not plan.safe
    assert "within 4x of overflow" in str(plan)
    exact = loss_on(model, (x / 3, y))
    plan.apply(model)
    assert loss_on(model, (x / 3, y)) == pytest.approx(exact, rel=0.01)


def test_a_tiny_loss_is_judged_at_a_scale_that_suits_it(keras):
    model, batch = build(keras, models.healthy_cnn)
    plan = probe.plan(model, *batch, loss=lambda x, y: 1e-12 * squared_error(model, x, y))
    assert plan.safe
    assert plan.loss_scale > 2**40


def test_a_large_loss_needs_a_low_scale_which_only_keras_3_reaches(keras):
    model, (x, y) = build(keras, models.healthy_cnn)
    plan = probe.plan(model, x, y, loss=lambda x, y: 1e7 * squared_error(model, x, y))
    assert plan.verified
    assert plan.safe == (plan.loss_scale < 1) == hasattr(keras, "ops")


def test_a_mistake_that_float32_shares_is_told(keras):
    model, (x, _) = build(keras, models.large_inputs)
    models.compiled(keras, model, "binary_crossentropy")
    plan = probe.plan(model, x, np.float32(x[:, :1] > 0))
    assert [finding.kind for finding in plan.findings] == ["logits-as-probabilities"]
    assert "from_logits=True" in str(plan)


def test_with_no_loss_the_outputs_are_compared(keras):
    model, (x, _) = build(keras, models.large_own_ops)
    exact, plan = model(x), probe.plan(model, x)
    assert (plan.safe, plan.verified, plan.loss_scale) == (False, True, None)
    assert "the backward pass was not checked" in " ".join(str(plan).split())
    plan.apply(model)
    np.testing.assert_allclose(model(x), exact, atol=0.01)


def test_no_plan_helps_where_float32_fails_too(keras):
    model, batch = build(keras, lambda keras: models.around(keras, tf.math.log))
    plan = probe.plan(model, *batch)
    assert (plan.safe, plan.verified) == (False, False)
    assert "No plan can help, since float32 fails too" in str(plan)
    assert "op Log" in plan.findings[0].where
    with pytest.raises(ValueError, match="no plan to apply"):
        plan.apply(model)


def test_no_plan_helps_a_bad_batch(keras):
    model, (x, y) = build(keras, models.large_inputs)
    assert probe.plan(model, x, y * np.nan).findings[0].where.startswith("input y")
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    plan = probe.plan(models.compiled(keras, model, loss), x, np.full(len(x), 5))
    assert (plan.verified, plan.findings[0].kind) == (False, "bad-target")


def test_no_plan_helps_where_the_loss_function_narrows_its_own_values(keras):
    model, batch = build(keras, models.healthy_cnn)

    def loss(x, y):
        error = tf.cast(model(x), tf.float16) - tf.cast(y, tf.float16)
        return tf.reduce_mean(tf.square(1000 * error))

    plan = probe.plan(model, *batch, loss=loss)
    assert not plan.verified
    assert "the fault is in the loss function" in " ".join(str(plan).split())
    assert plan.findings[0].kind == "overflow"


def test_a_plan_refuses_another_model(keras):
    model, _ = build(keras, models.healthy_cnn)
    with pytest.raises(ValueError, match=r"for another model: conv2d\w* is a Conv2D"):
        plan_of(keras, models.large_inputs).apply(model)
    assert set(dtypes(model)) == {"float32"}


def test_a_plan_file_is_read_as_editors_save_it_or_refused_with_the_cause(keras, tmp_path):
    plan, path = plan_of(keras, models.large_inputs), tmp_path / "plan.json"
    plan.save(path)
    text = path.read_text()
    path.write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert str(probe.Plan.load(path)) == str(plan)
    for damaged, cause in [
        (text[:50], "not JSON"),
        ("[]", "not written by Plan.save"),
        (json.dumps(json.loads(text) | {"version": 2}), "upgrade probe"),
        (text.replace('"float16"', '"int8"'), "'int8' is not a dtype"),
        (text.replace('"kind"', '"sort"'), "'kind' is missing"),
    ]:
        path.write_text(damaged)
        with pytest.raises(ValueError, match=cause):
            probe.Plan.load(path)


def test_bad_arguments_are_named(keras):
    model, (x, y) = build(keras, models.large_inputs)
    for arguments, options, cause in [
        ((len, x), {}, "must be a Keras model"),
        ((model,), {}, "needs a batch"),
        ((model, x[:0], y[:0]), {}, "batch is empty"),
        ((model, x[:, :3], y), {}, "cannot be traced on this batch"),
        ((model, tf.data.Dataset.range(2)), {}, "one batch, not a dataset"),
        ((model, x, y), {"policy": "float16"}, "policy must be"),
        ((model, x, y), {"loss": "mse"}, "loss must be a function"),
        ((model, x, y), {"loss": lambda x, y: tf.reduce_sum(x)}, "never calls the model"),
        ((model, x), {"loss": model}, "must give a scalar"),
    ]:
        with pytest.raises((TypeError, ValueError), match=cause):
            probe.plan(*arguments, **options)
