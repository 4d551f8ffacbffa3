"""probe's scaler against Keras's own, on TensorFlow."""

import json
import random
import warnings
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import probe
from tests.scaler import uses
from tests.scaler.steps import KINDS, scale_loss, scale_of
from tests.training import compiled, data, small_model

SAVED = Path(__file__).with_name("saved")
X, Y = data()


def mended_and_halved(pairs):
    return [(tf.where(tf.math.is_finite(g), g / 2, 0), v) for g, v in pairs]


def make_inner(kind, use, aggregator):
    base = getattr(KINDS[kind][1], use.inner)
    if kind == "keras":
        return base(0.05, **use.options)
    if kind == "legacy":
        clips = {name: value for name, value in use.options.items() if "clip" in name}
        return base(0.05, gradient_aggregator=aggregator, **clips)
    own = {"aggregate_gradients": lambda self, pairs: aggregator(pairs)} if aggregator else {}
    return type(use.inner, (base,), own)(0.05, jit_compile=False, **use.options)


def train(scaler, kind, use, seed):
    rng, k = random.Random(seed), KINDS[kind][0]
    is_single = use.losses * len(use.parts) == 1
    aggregator = mended_and_halved if is_single and rng.random() < 0.6 else None
    first = [True] * (kind != "keras" and use.positional > 0)
    optimizer = uses.make_scaler(scaler, make_inner(kind, use, aggregator), use, *first)
    variables = [getattr(k, "Variable", tf.Variable)(start) for start in uses.starts()]
    if kind != "legacy" and (use.is_built or use.mode != "eager"):
        optimizer.build(variables)
    form, unscales_early = rng.randrange(3), rng.random() < 0.5

    def differentiate(targets, weight):
        with tf.GradientTape(persistent=True) as tape:
            losses = [uses.loss_of(tf.reduce_sum, variables, targets[i], weight) for i in (0, 1)]
            scaled = [scale_loss(optimizer, loss) for loss in losses[: use.losses]]
        grads = [tape.gradient(loss, variables) for loss in scaled]
        if kind != "keras" and unscales_early:
            return list(map(optimizer.get_unscaled_gradients, grads))
        return grads

    def applier(part):
        def apply(grads):
            grads, chosen = [grads[i] for i in part], [variables[i] for i in part]
            if kind != "keras" and not unscales_early:
                grads = optimizer.get_unscaled_gradients(grads)
            pairs = zip(grads, chosen, strict=True)
            if form == 0:
                optimizer.apply_gradients(pairs)
            elif kind == "keras":
                optimizer.apply(grads, None if optimizer.built and len(part) == 3 else chosen)
            elif kind == "tf_keras":
                optimizer.apply_gradients(pairs, form == 1)
            else:
                optimizer.apply_gradients(pairs, "update", form == 1)

        return apply

    stages = [differentiate, *map(applier, use.parts)]
    if use.mode == "split":
        stages = list(map(tf.function, stages))

    def step(targets, weight):
        for grads in stages[0](targets, weight):
            for apply in stages[1:]:
                apply(grads)

    step = step if use.mode == "split" else compiled(step, use.mode)
    counts = []
    for targets, weight in zip(use.targets, use.weights, strict=True):
        step(tf.constant(targets), tf.constant(weight))
        counter = optimizer.step_counter if kind == "keras" else optimizer.dynamic_counter
        counts.append([int(counter.numpy()), int(optimizer.iterations.numpy())])
    if kind != "legacy":
        optimizer.finalize_variable_values(variables)
    inner = optimizer.inner_optimizer
    state = inner.weights if kind == "legacy" else inner.variables
    return [counts, *(variable.numpy() for variable in (*variables, *state))]


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("kind", KINDS)
def test_a_random_use_trains_as_with_keras_s_scaler(kind, seed):
    seed += 100 * list(KINDS).index(kind)
    modes = ["eager"] * 4 + ["graph", "split"]
    use = uses.random_use(seed, modes, accumulates=kind == "keras")
    theirs = train(KINDS[kind][0].mixed_precision.LossScaleOptimizer, kind, use, seed)
    uses.assert_alike(train(probe.LossScaleOptimizer, kind, use, seed), theirs, use)


def test_the_parts_of_a_step_set_the_scale_as_the_whole_would_and_are_recorded_at_theirs():
    def scales(parts):
        variables = [keras.Variable([0.0]) for _ in range(5)]
        optimizer, found = probe.LossScaleOptimizer(keras.optimizers.SGD()), []
        optimizer.build(variables)
        with probe.Probe(None, optimizer) as watcher:
            for size in (1, 3, 1e-3, 1e-3, 1e-3, 1e-3):
                scale = optimizer.scale_loss(tf.constant(1.0))
                grads = [scale * [size * 1e-4**i] for i in range(5)]
                for part in parts:
                    watcher.record(grads[part], variables=variables[part])
                    optimizer.apply(grads[part], variables[part])
                found.append(float(scale))
            assert watcher.history().loss_scale.tolist() == np.repeat(found, len(parts)).tolist()
        return found, optimizer.scale_memory.numpy().tolist()

    assert scales([slice(i, i + 1) for i in range(5)]) == scales([slice(5)])


@pytest.mark.parametrize("kind", ["tf_keras", "legacy"])
def test_keras_2_s_fixed_scale_and_minimize(kind):
    for arguments, scale in [((False, 64), 64), ((True, 64), 2**7)]:
        w, optimizer = (
            tf.Variable(1.0),
            probe.LossScaleOptimizer(KINDS[kind][1].SGD(0.25), *arguments),
        )
        optimizer.minimize(lambda w=w: w**2, [w])
        assert (float(w), scale_of(optimizer)) == (0.5, scale)


@pytest.mark.parametrize("kind", KINDS)
def test_each_takes_the_other_s_config(kind):
    k, optimizers = KINDS[kind]
    ours = probe.LossScaleOptimizer(optimizers.SGD(0.5))
    theirs = k.mixed_precision.LossScaleOptimizer(optimizers.SGD(0.5))
    for source, target in [(ours, theirs), (theirs, ours)]:
        made = type(target).from_config(source.get_config())
        assert type(made) is type(target) and made.get_config() == source.get_config()
        assert made.dynamic_growth_steps == 2000


def compiled_model(kind, scaler):
    k, optimizers = KINDS[kind]
    model = small_model(k, "float32")
    model.compile(scaler(optimizers.Adam(0.01)), "mse", run_eagerly=True)
    return model


def state_of(optimizer):
    inner = optimizer.inner_optimizer
    variables = inner.weights if hasattr(inner, "weights") else inner.variables
    return [variable.numpy().tolist() for variable in variables]


def through_a_file(name):
    def carry(source, target, folder):
        path = str(folder / name)
        source.save(path) if name.endswith(".keras") else source.save_weights(path)
        target.load_weights(path)

    return carry


def through_a_checkpoint(source, target, folder):
    path = tf.train.Checkpoint(model=source, optimizer=source.optimizer).save(folder / "at")
    tf.train.Checkpoint(model=target, optimizer=target.optimizer).restore(path).expect_partial()


def through_a_list(source, target, _):
    for given, taking in zip(source.optimizer.variables, target.optimizer.variables, strict=False):
        taking.assign(given.numpy())


@pytest.mark.parametrize(
    ("kind", "carry", "has_scale"),
    [
        ("keras", through_a_file("a.weights.h5"), True),
        ("keras", through_a_file("a.keras"), True),
        ("keras", through_a_checkpoint, True),
        ("keras", through_a_list, True),
        ("tf_keras", through_a_file("a.weights.h5"), False),  # Keras 2's own saves none there
        ("tf_keras", through_a_file("a.keras"), False),
        ("tf_keras", through_a_file("checkpoint"), True),
        ("tf_keras", through_a_checkpoint, True),
        ("legacy", through_a_checkpoint, True),
    ],
)
@pytest.mark.parametrize("is_from_ours", [True, False])
def test_a_checkpoint_of_either_resumes_with_the_other(
    kind, carry, has_scale, is_from_ours, tmp_path, caplog
):
    scalers = [KINDS[kind][0].mixed_precision.LossScaleOptimizer, probe.LossScaleOptimizer]
    source, target = (compiled_model(kind, scalers[i]) for i in (is_from_ours, not is_from_ours))
    source.train_on_batch(X, Y)
    source.train_on_batch(X, Y)
    target.train_on_batch(X, -Y)
    assert scale_of(source.optimizer) != scale_of(target.optimizer)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*Skipping")
        carry(source, target, tmp_path)
    assert "Skipping" not in caplog.text
    assert state_of(target.optimizer) == state_of(source.optimizer)
    assert not has_scale or scale_of(target.optimizer) == scale_of(source.optimizer)
    target.set_weights(source.get_weights())
    for model in (source, target):
        model.train_on_batch(X, Y)
    np.testing.assert_equal(target.get_weights(), source.get_weights())


def test_weights_saved_before_the_first_step_load_with_no_warning(tmp_path):
    scalers = keras.optimizers.LossScaleOptimizer, probe.LossScaleOptimizer
    models = [compiled_model("keras", scaler) for scaler in scalers]
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*Skipping")
        for source, target in (models, models[::-1]):
            through_a_file("a.weights.h5")(source, target, tmp_path)
    assert scale_of(models[1].optimizer) == 16


def test_keras_2_s_files_that_its_own_scaler_cannot_load(tmp_path):
    model = compiled_model("tf_keras", probe.LossScaleOptimizer)
    for name in ("untrained.keras", "trained.h5"):
        model.save(tmp_path / name)
        loaded = tf_keras.models.load_model(tmp_path / name)
        model.optimizer.build(model.trainable_variables)
        assert state_of(loaded.optimizer) == state_of(model.optimizer)
        model.train_on_batch(X, Y)


@pytest.mark.parametrize("is_checkpoint", [False, True])
@pytest.mark.parametrize("k", [keras, tf_keras])
def test_what_the_first_version_saved_loads_whole(k, is_checkpoint):
    path = SAVED / "ae98245" / k.__name__
    if is_checkpoint:
        model = compiled_model(k.__name__, probe.LossScaleOptimizer)
        model.optimizer.build(model.trainable_variables)
        checkpoint = tf.train.Checkpoint(model=model, optimizer=model.optimizer)
        checkpoint.read(str(path)).expect_partial().assert_existing_objects_matched()
    else:
        model = k.models.load_model(f"{path}.keras")
    scaler, inner = model.optimizer._probe_scaler, model.optimizer.inner_optimizer
    assert json.loads(path.with_name("state.json").read_text())[k.__name__] == {
        "scale": scale_of(model.optimizer),
        "counter": int(scaler._counter),
        "memory": scaler._memory.numpy().tolist(),
        "inner": [float(np.float64(variable.numpy()).sum()) for variable in inner.variables],
    }
    model.fit(X, Y, verbose=0)
    assert int(scaler._counter) == 5
