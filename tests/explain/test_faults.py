"""Faults beyond the bug reports: in layers, in control flow, and under XLA."""

import inspect

import keras
import numpy as np
import pytest
import tensorflow as tf

from probe._tf.replay.explaining import explain
from tests.cases import FAILURES
from tests.cases.case import Case, mlp, mse, regression, seeded
from tests.explain import faults
from tests.explain.helpers import at_first_step, errors, kinds


@pytest.mark.parametrize("function", faults.FAULTS, ids=lambda function: function.__name__)
def test_fault_is_traced_to_its_layer_and_line(function):
    kind, options = faults.FAULTS[function]
    (finding,) = errors(at_first_step(faults.around(function, fixed=False, **options)))
    assert finding.kind == kind
    assert "/culprit," in finding.where
    assert "faults.py:" in finding.where
    assert not errors(at_first_step(faults.around(function, fixed=True, **options)))


def test_line_number_is_that_of_the_op():
    lines, first = inspect.getsourcelines(faults.layer_norm)
    line = first + next(i for i, text in enumerate(lines) if "tf.square" in text)
    (finding,) = at_first_step(faults.around(faults.layer_norm, fixed=False, gain=300))
    assert "op Square, layer_norm at " in finding.where
    assert finding.where.endswith(f"faults.py:{line}")


def test_function_traced_earlier_still_gives_its_constants():
    case = faults.around(tf.function(faults.unit_length), fixed=False)
    case.train_step(*case.batches[0])
    assert "1e-12" in at_first_step(case)[0].message


def test_concrete_function_is_replayed():
    softmax = tf.function(faults.softmax_by_hand)
    concrete = softmax.get_concrete_function(tf.TensorSpec([None, 16], tf.float16))
    (finding,) = errors(at_first_step(faults.around(concrete, fixed=False, gain=6)))
    assert finding.kind == "overflow"
    assert "/culprit, op Exp" in finding.where


def test_id_rounded_out_of_range_is_blamed_on_the_cast():
    (finding,) = at_first_step(faults.index_out_of_range())
    assert finding.kind == "integers-merged"
    assert "culprit, op Cast" in finding.where
    assert "19,999 to 20,000" in finding.message


@pytest.mark.parametrize("name", ["mean_count_overflow", "gradient_underflow"])
def test_compiled_step_gets_the_same_error(name):
    case = FAILURES[name](fixed=False)
    (finding,) = explain(tf.function(case.train_step, jit_compile=True), *case.batches[0])
    assert finding.severity == "error"
    assert case.culprit in finding.where


def test_severity_of_a_compiled_step_follows_what_xla_computes():
    case = FAILURES["mask_constant"](fixed=False)
    step = tf.function(case.train_step, jit_compile=True)
    (finding,) = explain(step, *case.batches[0])
    assert finding.kind == "constant-lost"
    assert finding.severity == ("warning" if np.isfinite(step(*case.batches[0])) else "error")


def plain_case(policy="mixed_float16", loss=mse):
    with seeded(policy) as rng:
        return Case(mlp(), loss, keras.optimizers.SGD(), regression(rng, steps=1), True)


def test_nan_in_the_batch_is_not_blamed_on_precision():
    case = plain_case()
    case.batches[0][0][3, 2] = np.nan
    assert kinds(at_first_step(case)) == ["non-finite-input"]


@pytest.mark.parametrize("dtype", ["mixed_float16", "float32"])
@pytest.mark.filterwarnings("ignore:overflow encountered in cast")
def test_a_constant_that_overflowed_when_its_layer_was_built(dtype):
    with seeded() as rng:
        norm = keras.layers.Normalization(mean=1e5, variance=1e8, name="culprit", dtype=dtype)
        model = keras.Sequential([keras.Input((8,)), norm, keras.layers.Dense(1)])
    batches = [(x * 1e4 + 1e5, y) for x, y in regression(rng)]
    found = errors(at_first_step(Case(model, mse, keras.optimizers.SGD(), batches, False)))
    expected = [("constant-lost", True)] if dtype == "mixed_float16" else []
    assert [(finding.kind, "/culprit," in finding.where) for finding in found] == expected


def test_a_batch_that_overflowed_when_it_was_cast():
    case = plain_case()
    x, y = case.batches[0]
    case.batches[0] = (np.where(x > 2, np.inf, x).astype(np.float16), y)
    (finding,) = at_first_step(case)
    assert finding.kind == "non-finite-input"
    assert "65,504" in finding.message


def test_divergence_in_float32_is_not_blamed_on_precision():
    case = plain_case("float32")
    case.model.layers[-1].kernel.assign(case.model.layers[-1].kernel * 1e25)
    (finding,) = at_first_step(case)
    assert finding.kind == "non-finite"
    assert "learning rate" in finding.fix


def test_weights_that_are_already_nan_are_named():
    case = plain_case()
    case.model.layers[0].bias.assign(np.full(16, np.nan))
    (finding,) = at_first_step(case)
    assert finding.kind == "non-finite-variable"
    assert "hidden/bias" in finding.where


def test_partial_underflow_is_a_warning_with_its_measured_error():
    case = plain_case(loss=lambda y, out: 1.5e-5 * mse(y, out))
    (finding,) = at_first_step(case)
    assert (finding.severity, finding.kind) == ("warning", "underflow")
    assert "% off a float32 replay (measured)" in finding.message


def test_bias_gradient_summed_in_bfloat16_is_no_error():
    with seeded("mixed_bfloat16") as rng:
        pool = keras.layers.GlobalAveragePooling2D()
        model = keras.Sequential([keras.Input((32, 32, 1)), keras.layers.Conv2D(2, 3), pool])
    batch = rng.normal(size=(16, 32, 32, 1)).astype("float32"), np.ones((16, 2), "float32")
    assert not errors(at_first_step(Case(model, mse, keras.optimizers.SGD(), [batch], True)))


def test_kernel_gradient_is_judged_apart_from_a_larger_bias_gradient():
    (finding,) = at_first_step(faults.around(lambda x: (x * 1e-3 + 4) - 4, fixed=False))
    assert (finding.severity, finding.kind) == ("error", "cancellation")
    assert "/culprit," in finding.where


def test_harmless_lost_constant_is_a_warning():
    case = faults.around(lambda x: x / (tf.abs(x) + 1 + 1e-9), fixed=False)
    (finding,) = at_first_step(case)
    assert (finding.severity, finding.kind) == ("warning", "constant-lost")


def test_output_close_to_overflow_is_a_warning():
    case = faults.around(tf.identity, fixed=False, width=1, offset=4e4)
    case.loss_fn = lambda y, out: 1e-5 * tf.reduce_mean(tf.cast(out, tf.float32))
    assert "near-overflow" in kinds(at_first_step(case))


def test_moving_average_frozen_by_its_momentum():
    class Average(keras.layers.Layer):
        def build(self, shape):
            self.mean = self.add_weight(shape=shape[1:], initializer="ones", trainable=False)

        def call(self, x):
            self.mean.assign(self.mean * 0.999 + 0.001 * tf.reduce_mean(x, 0))
            return x

    with seeded("mixed_bfloat16") as rng:
        average = Average(dtype="bfloat16", name="average")
        model = keras.Sequential([keras.Input((8,)), average, keras.layers.Dense(1)])
    case = Case(model, mse, keras.optimizers.SGD(), regression(rng, steps=1), False)
    (finding,) = at_first_step(case)
    assert finding.severity == "error"
    assert "average" in finding.where
