"""A plan goes where its model goes. In both versions of Keras."""

import functools
import json
import pickle
import re
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import probe
from probe._keras.keras_parts import variable_path
from probe._tf.private.loss_scales import loss_scale_of
from tests.explain.plan import models, saveable
from tests.processes import python

SAVED = Path(__file__).with_name("saved") / "ae98245"
BUILDERS = [saveable.sequential, saveable.functional, saveable.subclassed]


def compiled(keras, model, optimizer=None):
    """The loss is so small that nothing is learnt at Keras's own scale."""
    optimizer = optimizer or keras.optimizers.Adam(0.01, epsilon=1e-25)
    model.compile(optimizer, "mse", loss_weights=[1e-13], run_eagerly=True)
    return model


def build(keras, builder, policy="float32"):
    keras.utils.set_random_seed(0)
    keras.mixed_precision.set_global_policy(policy)
    model, batch = builder(keras)
    keras.mixed_precision.set_global_policy("float32")
    return compiled(keras, model), batch


@functools.cache
def plan_of(keras, builder):
    model, batch = build(keras, builder)
    plan = probe.plan(model, *batch)
    assert plan.verified and not plan.safe and plan.loss_scale > 2**30
    return plan


def planned(keras, builder):
    """It has had a step before the plan, and one with it."""
    model, batch = build(keras, builder)
    model.train_on_batch(*batch)
    plan_of(keras, builder).apply(model)
    model.train_on_batch(*batch)
    return model, batch


def dtypes(model):
    layers = [layer for layer in model._flatten_layers() if "Input" not in type(layer).__name__]
    return [(type(x).__name__, x.compute_dtype) for x in layers if x is model or not is_glue(x)]


def is_glue(layer):
    return type(layer).__name__ == "Functional"  # a Sequential makes one for itself


def scale_of(model):
    return float(loss_scale_of(model.optimizer).now())


def assert_computes_as(copy, model, batch):
    np.testing.assert_array_equal(copy(batch[0]), model(batch[0]))
    assert dtypes(copy) == dtypes(model)


def reloaded(keras, model, path, **options):
    model.save(str(path))
    return keras.models.load_model(str(path), **options)


@pytest.mark.parametrize("builder", BUILDERS)
def test_a_saved_model_goes_on_exactly_and_can_be_saved_and_compiled_again(
    keras, builder, tmp_path
):
    model, batch = planned(keras, builder)
    loss_scale_of(model.optimizer).variable.assign(scale_of(model) / 4)
    loaded = reloaded(keras, reloaded(keras, model, tmp_path / "a.keras"), tmp_path / "b.keras")
    assert_computes_as(loaded, model, batch)
    assert scale_of(loaded) == scale_of(model)
    for each in (model, loaded):
        each.train_on_batch(*batch)
    assert int(loaded.optimizer.inner_optimizer.iterations.numpy()) == 3
    np.testing.assert_equal(loaded.get_weights(), model.get_weights())
    assert scale_of(compiled(keras, loaded)) == plan_of(keras, builder).loss_scale


@pytest.mark.parametrize("builder", BUILDERS)
def test_a_clone_and_an_export_have_the_plan(keras, builder, tmp_path):
    model, batch = planned(keras, builder)
    clone = keras.models.clone_model(keras.models.clone_model(model))
    clone(batch[0])
    clone.set_weights(model.get_weights())
    assert_computes_as(clone, model, batch)
    assert scale_of(compiled(keras, clone)) == plan_of(keras, builder).loss_scale
    model.export(str(tmp_path))
    exported = tf.saved_model.load(str(tmp_path))
    np.testing.assert_allclose(exported.serve(batch[0]), model(batch[0]), atol=0.005)


@pytest.mark.parametrize("builder", BUILDERS)
def test_its_variables_are_named_as_they_would_be_with_no_plan(keras, builder, tmp_path):
    def paths():
        loaded = reloaded(keras, model, tmp_path / "a.keras", compile=False)
        return [re.sub(r"_\d+", "", variable_path(weight)) for weight in loaded.weights]

    model, _ = build(keras, builder)
    unplanned = paths()
    plan_of(keras, builder).apply(model)
    assert paths() == unplanned


def test_a_model_that_is_made_of_its_layers_has_the_plan(keras, tmp_path):
    model, batch = planned(keras, saveable.functional)
    inputs = keras.Input((8,))
    for other in (
        keras.Model(inputs, model(inputs)),
        keras.Model(model.input, model.layers[-2].output),
    ):
        np.testing.assert_array_equal(
            reloaded(keras, other, tmp_path / "a.keras")(batch[0]), other(batch[0])
        )


@pytest.mark.parametrize(
    ("keras", "name"),
    [("keras", "a.h5"), ("tf_keras", "a.h5"), ("tf_keras", "saved_model")],
    indirect=["keras"],
)
def test_the_older_formats(keras, name, tmp_path):
    model, batch = planned(keras, saveable.sequential)
    loss_scale_of(model.optimizer).variable.assign(scale_of(model) / 4)
    # Keras 3 itself cannot compile a model from an .h5 file.
    loaded = reloaded(keras, model, tmp_path / name, compile=keras.__name__ == "tf_keras")
    assert_computes_as(loaded, model, batch)
    if keras.__name__ == "tf_keras":
        assert scale_of(loaded) == scale_of(model)
        assert name != "a.h5" or int(loaded.optimizer.iterations) == 2
    assert scale_of(compiled(keras, loaded)) == plan_of(keras, saveable.sequential).loss_scale


def test_a_model_with_unregistered_layers_that_is_saved_before_its_first_step(keras, tmp_path):
    model, batch = build(keras, saveable.unregistered)
    plan_of(keras, saveable.unregistered).apply(model)
    objects = {"Unregistered": saveable.classes(keras).Unregistered}
    loaded = reloaded(keras, model, tmp_path / "a.keras", custom_objects=objects)
    assert_computes_as(loaded, model, batch)
    assert scale_of(loaded) == scale_of(model)


@pytest.mark.parametrize("builder", [saveable.functional, saveable.subclassed])
def test_a_pickle_and_a_config_have_the_plan(keras, builder):
    cls = keras.Model if builder is saveable.functional else saveable.classes(keras).Subclassed
    model, batch = planned(keras, builder)
    assert_computes_as(pickle.loads(pickle.dumps(model)), model, batch)
    copy = cls.from_config(model.get_config())
    copy(batch[0])
    copy.set_weights(model.get_weights())
    assert_computes_as(copy, model, batch)
    assert scale_of(compiled(keras, copy)) == plan_of(keras, builder).loss_scale


@pytest.mark.parametrize("keras", ["keras"], indirect=True)  # Keras 2's cast is a layer
def test_a_cast_in_the_graph_does_not_narrow_a_float32_layers_input(keras, tmp_path):
    model, batch = build(keras, saveable.with_a_cast)
    probe.plan(model, *batch).apply(model)
    assert np.isfinite(model(batch[0])).all()
    assert_computes_as(reloaded(keras, model, tmp_path / "a.keras"), model, batch)


LOAD = """
import sys, numpy as np, tensorflow as tf
from tests.explain.plan import saveable
saveable.classes(tf.keras)
x = saveable.regression(8, scale=1e5)[0]
for name in ("stock", "removed", "sequential"):
    assert "probe" not in sys.modules
    if name == "sequential":
        import probe
    print(np.float32(tf.keras.models.load_model(f"{sys.argv[1]}/{name}.keras")(x)).tobytes().hex())
"""


def test_another_process_needs_probe_only_for_what_keras_cannot_hold(keras, tmp_path):
    builders = {"stock": saveable.stock, "removed": saveable.sequential}
    expected = []
    for name, builder in {**builders, "sequential": saveable.sequential}.items():
        model, batch = planned(keras, builder)
        if name == "removed":
            probe.Plan.remove(model)
        model.save(tmp_path / f"{name}.keras")
        expected.append(np.float32(model(batch[0])).tobytes().hex())
    is_legacy = str(int(keras.__name__ == "tf_keras"))
    assert python("-c", LOAD, tmp_path, TF_USE_LEGACY_KERAS=is_legacy).stdout.split() == expected


@pytest.mark.parametrize("builder", BUILDERS)
def test_a_plan_comes_off_and_leaves_the_weights_and_the_optimizers_state(keras, builder):
    (model, batch), (plain, _) = planned(keras, builder), build(keras, builder)
    inner = model.optimizer.inner_optimizer
    plain.set_weights(model.get_weights())
    probe.Plan.remove(model)
    assert_computes_as(model, plain, batch)
    assert "probe" not in json.dumps(keras.utils.serialize_keras_object(model))
    model.train_on_batch(*batch)
    assert model.optimizer is inner and int(inner.iterations.numpy()) == 3
    assert not hasattr(compiled(keras, model).optimizer, "inner_optimizer")


@pytest.mark.parametrize("policy", ["float32", "mixed_float16"])
def test_the_plans_scale_holds_however_the_model_is_compiled(keras, policy):
    (model, batch), plan = build(keras, saveable.stock, policy), plan_of(keras, saveable.stock)
    if policy == "mixed_float16":
        compiled(keras, model, keras.mixed_precision.LossScaleOptimizer(keras.optimizers.Adam()))
    plan.apply(model)
    assert scale_of(model) == plan.loss_scale
    before, optimizer = model.get_weights(), keras.optimizers.Adam(0.01, epsilon=1e-25)
    for _ in range(2):
        assert scale_of(compiled(keras, model, optimizer)) == plan.loss_scale
        model.train_on_batch(*batch)
    assert all((a != b).any() for a, b in zip(before, model.get_weights(), strict=True))
    chosen = keras.mixed_precision.LossScaleOptimizer(keras.optimizers.SGD(), initial_scale=8.0)
    assert scale_of(compiled(keras, model, chosen)) == 8
    assert scale_of(compiled(keras, model, probe.LossScaleOptimizer(keras.optimizers.SGD()))) == 16


@pytest.mark.parametrize("keras", ["keras"], indirect=True)  # Keras 2 unscales on request
def test_a_step_that_never_scales_its_loss_is_not_unscaled(keras):
    model, _ = build(keras, saveable.stock)
    plan_of(keras, saveable.stock).apply(compiled(keras, model, keras.optimizers.SGD(1.0)))
    bias = model.layers[-1].bias
    with pytest.warns(RuntimeWarning, match="never calls optimizer.scale_loss"):
        model.optimizer.apply_gradients([(tf.ones(1), bias)])
    assert bias.numpy().tolist() == [-1]


def test_a_planned_model_can_be_planned_again(keras):
    model, batch = planned(keras, saveable.sequential)
    plan = probe.plan(model, *batch)
    assert plan.verified
    plan.apply(model)
    assert np.isfinite(model.train_on_batch(*batch))


def test_a_plan_that_the_first_version_saved_opens(keras):
    plan = probe.Plan.load(SAVED / "plan.json")
    assert (plan.safe, plan.verified, plan.loss_scale) == (False, True, 2**12)
    model, batch = models.cancellation(keras)
    exact = model.evaluate(*batch, verbose=0)
    plan.apply(model)
    assert (model.first.compute_dtype, model.middle.compute_dtype) == ("float16", "float32")
    assert model.evaluate(*batch, verbose=0) == pytest.approx(exact, rel=0.01)


def test_a_planned_model_that_the_first_version_saved_takes_its_plan_again(keras):
    """Its file has no casts, and in Keras 3 it names the optimizer without its scaler."""
    path = SAVED / keras.__name__
    model = keras.models.load_model(f"{path}.keras")
    probe.Plan.load(f"{path}.json").apply(model)
    model.load_weights(f"{path}.keras")
    x, _ = models.regression(8, scale=1e5)
    np.testing.assert_allclose(model(x), np.load(f"{path}.npy"), atol=0.005)
    assert int(model.optimizer.inner_optimizer.iterations.numpy()) == 1
