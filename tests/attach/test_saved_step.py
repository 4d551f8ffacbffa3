"""What a failing step holds, where it is kept, and what it may be restored into."""

import collections
import dataclasses
import enum
import shutil
import types
from pathlib import Path

import keras
import ml_dtypes
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import tensorflow as tf
import tf_keras

import probe
from probe._attach.catching import investigation, journal, store
from probe._failure import Failure
from probe._storage import failure
from probe._tf import owners
from probe._tf.batch_data import as_data, kept_copy
from tests.training import compiled, data, small_model, tape_step, weight_bytes

pytestmark = pytest.mark.filterwarnings("error:probe")
Pair = collections.namedtuple("Pair", "left right")
Mode = enum.IntEnum("Mode", "TRAIN TEST")


@dataclasses.dataclass(frozen=True)
class Example:
    features: np.ndarray


class Plain:
    def __init__(self, features):
        self.features, self.name = features, "plain"

    def __repr__(self):
        return repr(vars(self))


class Fields(dict):
    def __init__(self, features):
        super().__init__(features=features)
        self.features = features


class Encoded(collections.UserDict):
    pass


class Masked(tf.experimental.ExtensionType):
    __name__ = "tests.Masked"
    values: tf.Tensor


@pytest.fixture(autouse=True)
def no_replays(monkeypatch):
    monkeypatch.setattr(investigation.Investigation, "_explained", lambda *_: [])


def stored(*batch):
    return failure.encode(failure.SavedStep(0, as_data(kept_copy(batch)[0]), [], []))


def again(item):
    return Failure(failure.decode(stored(item))).batch[0]


@pytest.mark.parametrize(
    "item",
    [
        np.array([[b"a\0", b""], [b"\0\0", "層".encode()]], object),
        np.array(["a\0", b"b", None], object),
        np.array(["ab", "層"]),
        np.empty((0, 2), object),
        np.array(1.5, ml_dtypes.bfloat16),
        np.ones((2, 3), ml_dtypes.float8_e5m2).T,
        np.zeros(2, [("a", "i2"), ("b", "f4")]),
        np.array(["2020-01-01"], "datetime64[D]"),
        [np.float32(0.1), b"a\0", 1j, float("nan"), 2**70, True, "name", None, {3}, Mode.TEST],
        collections.OrderedDict([((1, 2), Pair(np.arange(2), ())), (b"key", {})]),
        Example(np.arange(3)),
        Plain(np.arange(3)),
        Fields(np.arange(3)),
        Encoded(ids=np.arange(3)),
        pd.DataFrame({"a": [1, 2], "b": [0.5, 1.5]}, ["x", "y"]),
        tf.ragged.constant([[[b"a\0"], []], [[b"b", b"c"]]], row_splits_dtype=tf.int32),
        tf.RaggedTensor.from_uniform_row_length(tf.ones(4, tf.bfloat16), 2),
        tf.SparseTensor([[0, 1], [2, 0]], [b"a\0", b"b"], [3, 4]),
        Masked(tf.ones(2)),
    ],
    ids=lambda item: type(item).__name__,
)
def test_a_batch_comes_back_as_it_was(item):
    back = again(item)
    assert (type(back), repr(back)) == (type(item), repr(item))
    if tf.is_tensor(item):
        assert tf.type_spec_from_value(back) == tf.type_spec_from_value(item)


@pytest.mark.parametrize("kind", [Example, Plain, Fields])
def test_what_an_object_holds_is_copied_and_counted(kind):
    kept, size = kept_copy(kind(buffer := np.zeros(1000)))
    buffer += 1
    assert not kept.features.any()
    assert size >= buffer.nbytes


def test_what_is_no_data_is_neither_copied_nor_saved():
    trainer = Plain(np.ones(3))
    trainer.model = small_model()
    assert kept_copy(trainer)[0] is trainer
    assert again([trainer, trainer.model, keras.optimizers.SGD(), len]) == [None] * 4


def test_tensors_come_back_as_arrays_and_no_string_is_padded():
    words = [b"x" * 100_000, *[b"\0"] * 1000]
    assert again(tf.constant(words)).tolist() == words
    assert len(stored(tf.constant(words))) < 120_000
    assert again(tf.constant(b"a\0")).item() == b"a\0"
    assert again(tf.constant(2, tf.bfloat16)).dtype == ml_dtypes.bfloat16
    matrix = again(scipy.sparse.csr_matrix(np.eye(2, 3)))
    assert (type(matrix), matrix.toarray().tolist()) == (
        scipy.sparse.csr_matrix,
        np.eye(2, 3).tolist(),
    )


def test_the_batch_can_be_given_to_the_step_again():
    model, optimizer = small_model(policy="float32"), keras.optimizers.SGD()
    with probe.Probe(model, optimizer) as watcher:
        train = tape_step(model, optimizer, watcher)

        @watcher.watch
        @tf.function
        def step(pair, *, divisor):
            return train(pair.left.to_tensor(), tf.sparse.to_dense(pair.right) / divisor)[0]

        x, y = data()
        pair = Pair(tf.RaggedTensor.from_tensor(x), tf.sparse.from_dense(y))
        for divisor in (1, 0, 1):
            step(pair, divisor=np.float32(divisor))
    found = watcher.history().failure
    found.restore(model, optimizer)
    assert (found.step, found.keywords) == (1, {"divisor": 0})
    assert np.isinf(step(*found.batch, **found.keywords))


def test_a_step_that_the_first_version_saved_opens_whole():
    found = probe.load(Path(__file__).parent / "saved" / "v1").failure
    x, more = found.batch
    np.testing.assert_array_equal(x, [[np.nan, 2]])
    assert (found.step, found.keywords, more["rate"]) == (1, {}, 0.5)
    assert (more["pair"].words.tolist(), more["half"].dtype) == ([b"a", b"bcd"], ml_dtypes.bfloat16)
    assert [part.tolist() for part in more["pair"].rows] == [[1, 2, 3], [0, 1, 3]]
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
    for other in (keras.optimizers.Adadelta(), keras.optimizers.AdamW()):
        with pytest.raises(ValueError, match="optimizer is not like"):
            found.restore(model, other)
    found.restore(model, optimizer := keras.optimizers.Adam())
    assert (int(optimizer.iterations), round(model.get_weights()[0].item(0), 4)) == (1, 0.999)


def test_the_first_versions_scaler_is_restored():
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
    optimizer = probe.LossScaleOptimizer(keras.optimizers.Adam(), initial_scale=2.0)
    probe.load(Path(__file__).parent / "saved" / "v1-scaler").failure.restore(model, optimizer)
    assert (float(optimizer.dynamic_scale), int(optimizer.iterations)) == (16, 1)
    assert optimizer.scale_memory.numpy()[0] == pytest.approx(3.517873)


@pytest.mark.parametrize("k", [keras, tf_keras], ids=["keras3", "keras2"])
def test_restore_refuses_slots_that_mean_something_else(k):
    def saved_by(optimizer):
        optimizer.build(model.trainable_variables)
        values = owners.values_of([model], optimizer)
        return Failure(failure.SavedStep(0, (), *values, owners.kind_of(optimizer)))

    model, o = small_model(k, "float32"), k.optimizers
    for failed, other in [
        (o.Adam(), o.Adadelta()),
        (o.Adam(), o.AdamW()),
        (o.RMSprop(momentum=0.9), o.RMSprop(centered=True)),
        (o.Adam(amsgrad=True), o.Adam(use_ema=True)),
    ]:
        found, other_model = saved_by(failed), small_model(k, "float32")
        other_model.set_weights([weight + 1 for weight in model.get_weights()])
        before = weight_bytes(other_model)
        with pytest.raises(ValueError, match="optimizer is not like"):
            found.restore(other_model, other)
        assert weight_bytes(other_model) == before
    saved_by(o.Adam(name="first")).restore(model, o.Adam(name="second"))


@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_a_model_too_large_for_memory_is_kept_on_disk(mode, monkeypatch, tmp_path):
    monkeypatch.setattr(store, "MEMORY_BOUND", 2 << 20)
    model = keras.Sequential(
        [keras.Input((4,)), keras.layers.Dense(100_000), keras.layers.Dense(1)]
    )
    optimizer, (x, y), seen = keras.optimizers.SGD(1e-6), data(2), []
    with probe.Probe(model, optimizer, logdir=tmp_path) as watcher:
        step = watcher.watch(compiled(tape_step(model, optimizer, watcher), mode))
        for i in range(6):
            seen.append(weight_bytes(model))
            step(x * np.float32("nan" if i == 3 else 1), y)
            kept = [e for each in store.Store.journals for e in each.entries if e.is_snapshot]
            assert all(isinstance(v, store.OnDisk) for e in kept for v in e.values.values())
    assert np.isnan(model.get_weights()[0]).all()
    probe.load(tmp_path).failure.restore(model, optimizer)
    assert weight_bytes(model) == seen[3]
    assert sorted(p.name for p in tmp_path.rglob("*.*")) == ["failure.npz", "replica-0.probe"]


def test_no_snapshot_fills_the_disk(monkeypatch, tmp_path):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(free=7000))
    with pytest.raises(OSError, match="too full"):
        store.Store(tmp_path).to_disk({0: tf.zeros(1000)})


def test_the_memory_bound_is_for_all_steps_together(monkeypatch):
    monkeypatch.setattr(store, "MEMORY_BOUND", bound := 5 << 20)
    monkeypatch.setattr(journal, "_LONGEST_RERUN", 1)
    with probe.Probe() as watcher:

        def new_step():
            weight = tf.Variable(tf.zeros(500_000))

            def step(change):
                watcher.record({"weight": change})
                weight.assign_add(tf.fill(weight.shape, change))

            return watcher.watch(step)

        steps = [new_step() for _ in range(4)]
        for step in steps * 3:
            step(tf.ones([]))
            entries = [entry for each in store.Store.journals for entry in each.entries]
            held = {id(v): v for e in entries for v in e.values.values() if tf.is_tensor(v)}
            assert sum(value.numpy().nbytes for value in held.values()) <= bound
        assert sum(bool(each.entries) for each in store.Store.journals) == len(steps)
