"""The true cause, told from the values: none of these is among the bug reports."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from probe._run import data_of
from probe._tf.replay.capture import capture
from probe._tf.replay.explaining import explain, explain_recorded
from tests.analysis.recording import record
from tests.cases import FAILURES, healthy
from tests.cases.answers import Answer
from tests.explain.models import X, Y, compiled, head

COLUMNS = np.arange(8)
ONE_HOT = np.eye(8)[np.arange(32) % 8]
angle = lambda y, out: tf.acos(1.001 * tf.tanh(9 * out))  # noqa: E731


def recurrent(**options):
    tripling = keras.initializers.Identity(3.0)
    rnn = keras.layers.SimpleRNN(4, "relu", recurrent_initializer=tripling, name="rnn", **options)
    return [rnn, keras.layers.Dense(1)]


# The model's arguments, the batch, and the answer.
CAUSES = {
    "pixels as shares": (
        (head(8, "sigmoid"), "binary_crossentropy"),
        (X, 80 * np.abs(X)),
        Answer("bad-target", ("input y", "outside 0 to 1")),
    ),
    "labels of -1 and 1": (
        (head(), keras.losses.BinaryCrossentropy(from_logits=True)),
        (X, np.sign(Y).astype(int)),
        Answer("bad-target", ("gives -1",)),
    ),
    "an id past the table": (
        (lambda: [keras.layers.Embedding(7, 1, name="table")], "mse", "float32", (8,), "int32"),
        (np.tile(COLUMNS, (32, 1)), X[..., None]),
        Answer("bad-index", ("layer net/table", "gives 7", "8 rows")),
    ),
    "a negative rate": (
        (head(), "poisson"),
        (X, np.abs(Y).round()),
        Answer("non-finite", ("is negative", "layer net/head", "softplus")),
    ),
    "a cosine past 1": (
        (head(), angle),
        (X, Y),
        Answer("non-finite", ("op Acos, angle at", "outside -1 to 1")),
    ),
    "a mask with nothing in it": (
        (head(), lambda y, out: tf.reduce_sum(out * y) / tf.reduce_sum(y)),
        (X, 0 * Y),
        Answer("non-finite", ("The loss is NaN", "divides by a 0", "lambda in <module> at")),
    ),
    "the log of a softmax": (
        (head(8, "softmax"), lambda y, out: -y * tf.math.log(out)),
        (200 * X, ONE_HOT),
        Answer("non-finite", ("tf.nn.log_softmax",)),
    ),
    "state in a loop": (
        (recurrent, "mse", "float32", (50, 8)),
        (np.tile(X[:, None], (1, 50, 1)), Y),
        Answer("non-finite", ("state grows round after round", "layer net/rnn")),
    ),
    "state in an unrolled loop": (
        (lambda: recurrent(unroll=True), "mse", "mixed_float16", (11, 8)),
        (np.tile(X[:, None], (1, 11, 1)), Y),
        Answer("overflow", ("state grows round after round",)),
    ),
    "a sentinel in the data": (
        (head(),),
        (np.where(np.arange(32)[:, None] == 5, 1e30, X), Y),
        Answer("non-finite", ("input x", "outlier, sample 5")),
    ),
    "no epsilon": (
        (head(), "mse", "float32", (8,), "float32", keras.optimizers.Adam(epsilon=0.0)),
        (X * (COLUMNS > 0), Y),
        Answer("non-finite", ("raise the optimizer's epsilon",)),
    ),
    "one class": (
        (head(1, "softmax"), "categorical_crossentropy"),
        (X, Y > 0),
        Answer("single-unit", ("layer net/head",)),
    ),
    "a saturated output": (
        (head(1, "sigmoid"),),
        (1e6 * X, Y),
        Answer("zero-gradients", ("layer net/head, op Sigmoid", "saturated")),
    ),
}


@pytest.mark.parametrize("name", CAUSES)
@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::SyntaxWarning")
def test_the_first_finding_is_the_cause_and_the_only_one(name):
    arguments, batch, answer = CAUSES[name]
    findings = explain(compiled(*arguments), *batch)
    answer.check(findings)
    assert len(findings) == 1


def test_targets_that_their_weights_leave_out_may_be_anything():
    model = compiled(head(1, "sigmoid"), "binary_crossentropy")
    assert not explain(model, X, np.sign(Y), 1.0 * (Y[:, 0] > 0))


def test_a_tiny_constant_that_guards_nothing_is_not_missed():
    def shifted():
        return [
            *head(8)(),
            keras.layers.Lambda(lambda t: tf.nn.softmax(t + 1e-9)),
            keras.layers.Dense(1),
        ]

    assert all(
        f.severity == "note" for f in explain(compiled(shifted, policy="mixed_float16"), X, Y)
    )


def test_a_comprehension_is_named_by_its_function():
    def roots(y, out):
        return tf.add_n([tf.sqrt(part) for part in (out, y)])

    (finding,) = explain(compiled(head(), roots), X, Y)
    assert "op Sqrt, roots at" in finding.where


def test_a_step_that_catches_errors_still_gets_autograph():
    model = compiled(head())

    def step(x):
        try:
            for _ in tf.range(2):
                x = tf.math.log(x)
        except Exception:
            pass
        return model(x)

    assert "op Log" in explain(step, X, training=False)[0].where


def test_a_recorded_step_is_judged_with_its_history():
    case = FAILURES["rate_too_high"](fixed=False)
    history = data_of(record(FAILURES["rate_too_high"](fixed=False)))
    step = tf.function(case.train_step)
    onset = int(np.argmax(history.nonfinite_gradient))
    for batch in case.batches[:onset]:
        step(*batch)
    (finding,) = explain_recorded(
        capture(step, case.batches[onset]), at_step=onset, history=history
    )
    assert (finding.kind, finding.step) == ("divergence", onset)
    assert "the loss rose from" in finding.message


def test_what_is_routine_is_left_out_of_a_recorded_step():
    case = FAILURES["scale_floor"](fixed=True)
    history = data_of(record(healthy("mlp", "float32", steps=1)))
    assert [f.kind for f in explain(case.train_step, *case.batches[0])] == ["routine-overflow"]
    assert not explain_recorded(
        capture(case.train_step, case.batches[0]), at_step=0, history=history
    )
