"""Every kind of finding. The rules, the tests and the table in docs/findings.md share this."""

from __future__ import annotations

from typing import Literal, NamedTuple

from probe._findings.parts import Harm

Severity = Literal["error", "warning", "note"]
SEVERITIES: tuple[Severity, ...] = ("error", "warning", "note")
_ERROR, _WARNING, _NOTE = ((severity,) for severity in SEVERITIES)
_NON_FINITE, _SMALL = (Harm.NON_FINITE,), (Harm.SMALL_GRADIENTS,)


class Kind(NamedTuple):
    slug: str
    severities: tuple[Severity, ...]
    meaning: str
    harms: tuple[Harm, ...] = ()
    """What an error of this kind may explain, where its own harm was not measured."""
    is_aftermath: bool = False
    """It tells only that an earlier step went non-finite."""


LOG_KINDS = (
    Kind("damaged-log", _WARNING, "Part of the log is corrupt, or was lost. Fails `--fail-on`"),
    Kind("empty-run", _WARNING, "No step was recorded. Fails `--fail-on`"),
    Kind("missing-replica", _WARNING, "The run's folder has no step of one of its replicas"),
    Kind("dropped-steps", _WARNING, "Steps came faster than they could be written"),
    Kind("unfinished-run", _NOTE, "The log has no end: it is being written, or its writer died"),
)
"""These are about the record, not the training. They come before all others."""

GROUPS = {
    "The log": LOG_KINDS,
    "The job": (
        Kind("crashed", _ERROR + _NOTE, "Training ended in an exception. A note for Ctrl-C"),
        Kind(
            "abandoned-error",
            _ERROR,
            "An error in steps that the job went back on, when it resumed from a checkpoint",
        ),
    ),
    "The optimizer": (
        Kind(
            "divergence",
            _ERROR + _WARNING,
            "The loss leaps and does not recover, or grows step after step, as when the learning "
            "rate is too high",
            _NON_FINITE,
        ),
        Kind(
            "large-epsilon",
            _ERROR + _WARNING,
            "The gradients are far under the optimizer's epsilon",
        ),
        Kind(
            "stale-moment",
            _ERROR + _WARNING,
            "The gradients leap past what Adam's second moment remembers, and the loss follows",
        ),
    ),
    "Inf and NaN": (
        Kind(
            "non-finite",
            _ERROR + _WARNING,
            "Inf or NaN that no scaler absorbs. From a replay: an op gives it in float32 too, as "
            "the gradient of `sqrt(0)` does",
            _NON_FINITE,
        ),
        Kind("non-finite-input", _ERROR + _WARNING, "The batch holds inf or NaN", _NON_FINITE),
        Kind(
            "non-finite-variable",
            _ERROR + _WARNING,
            "Weights or moving statistics hold inf or NaN before the step",
            _NON_FINITE,
            is_aftermath=True,
        ),
        Kind(
            "non-finite-loss",
            _WARNING,
            "The loss was non-finite, with no known harm to the weights",
            _NON_FINITE,
        ),
        Kind(
            "non-finite-activation",
            _WARNING,
            "The same for an activation, or for a layer's input. A mask's constant inf is ignored",
            _NON_FINITE,
        ),
        Kind("stale-metric", _NOTE, "A metric holds inf or NaN from an earlier batch"),
        Kind(
            "replica-overflow",
            _ERROR + _WARNING,
            "An overflow on one replica reached the weights; or all overflows are on one replica",
            _NON_FINITE,
        ),
        Kind(
            "near-overflow",
            _WARNING,
            "A tensor, weight, optimizer state or op is climbing toward its format's limit, or a "
            "layer's output is within a factor of 2 of it",
        ),
        Kind(
            "predicted-overflow",
            _NOTE,
            "A model in a wider format has values past the target's limit",
        ),
    ),
    "Small and missing gradients": (
        Kind(
            "zero-gradients",
            _ERROR + _WARNING,
            "Every gradient is exactly zero. A warning where a minimum or a masked batch could "
            "explain it",
            _SMALL,
        ),
        Kind(
            "predicted-underflow",
            _WARNING + _NOTE,
            "A model in a wider format has most of its gradients under the target's normal range",
        ),
        Kind(
            "vanishing-gradients",
            _WARNING,
            "A variable's gradient is a millionth of the largest, or all have faded while the "
            "loss has not",
        ),
        Kind(
            "dead-variables", _WARNING, "Some gradients have been exactly zero for 16 steps or more"
        ),
        Kind(
            "no-gradient",
            _ERROR + _WARNING + _NOTE,
            "These variables have no gradient (`None`). An error if none has; a note for an "
            "output that the loss leaves unused",
            (Harm.NO_GRADIENT,),
        ),
        Kind(
            "gradient-cut",
            _ERROR + _WARNING,
            "A cast to an integer, a rounding op or `stop_gradient` leaves variables with no "
            "gradient",
            (Harm.NO_GRADIENT,),
        ),
    ),
    "Out of line": (
        Kind(
            "gradient-spike",
            _WARNING + _NOTE,
            "The gradient norm leaps to ten times its recent largest. A note if it is clipped",
        ),
        Kind(
            "update-ratio",
            _WARNING,
            "For its size, a variable changes far faster or more slowly than the others. Needs "
            "`weights=True`",
        ),
    ),
    "Precision": (
        Kind(
            "overflow",
            _ERROR + _WARNING,
            "An op's result, or its accumulator, is too large for the format",
            _NON_FINITE,
        ),
        Kind(
            "underflow",
            _ERROR + _WARNING,
            "An op flushes values to zero or to subnormals. The message gives the measured error",
            _NON_FINITE + _SMALL,
        ),
        Kind(
            "count-overflow",
            _ERROR + _WARNING,
            "A float16 mean over more than 65,504 values divides by inf",
            _NON_FINITE + _SMALL,
        ),
        Kind(
            "constant-lost",
            _ERROR + _WARNING,
            "A literal became 0, inf or exactly 1. A warning while it does no harm",
            _NON_FINITE + _SMALL,
        ),
        Kind(
            "integers-merged",
            _ERROR + _WARNING,
            "Ids, positions or counts are rounded to their neighbours",
        ),
        Kind("accumulation", _ERROR + _WARNING, "A 16-bit sum drops its small terms"),
        Kind(
            "cancellation",
            SEVERITIES,
            "An op magnifies ordinary rounding, as `E[x²] - E[x]²` does. A note where the model "
            "has only converged to the format's limit",
        ),
        Kind(
            "rounding",
            _ERROR + _WARNING,
            "Ordinary rounding breaks a later op, as when a sigmoid rounds to 1 before `log(1 - "
            "p)`",
            _NON_FINITE,
        ),
        Kind(
            "update-lost", _ERROR + _WARNING, "An update is too small to change a 16-bit variable"
        ),
        Kind("half-softmax", _WARNING, "The model's final softmax runs in 16 bits"),
    ),
    "Loss scaling": (
        Kind(
            "loss-scale-missing",
            _ERROR + _WARNING,
            "Gradients are underflowing, with no loss scaling. An error if it is severe from the "
            "start",
            _SMALL,
        ),
        Kind("loss-scale-too-low", _ERROR + _WARNING, "The same, with a scale", _SMALL),
        Kind(
            "loss-scale-too-high",
            _ERROR,
            "Gradients overflow at a scale that is not lowered, or with nothing to skip the step",
            _NON_FINITE,
        ),
        Kind(
            "loss-scale-floor",
            _ERROR,
            "Gradients need a scale under 1, and the scaler will not go there",
            _NON_FINITE,
        ),
        Kind(
            "loss-scale-falling",
            _WARNING,
            "The scale has fallen by a factor of 256, to 256 or below",
        ),
        Kind(
            "loss-scale-collapsed",
            _ERROR + _WARNING,
            "Gradients kept going non-finite, and drove the scale to 1 or below. A warning where "
            "the cause is found too",
            _NON_FINITE,
            is_aftermath=True,
        ),
        Kind(
            "skipped-steps",
            _ERROR + _WARNING,
            "At least 5% of the steps are lost after the scaler has settled. An error from 75%",
        ),
        Kind(
            "unsafe-scale",
            _WARNING + _NOTE,
            "Nothing else is wrong, but the advice does not call the scale safe. A warning if a "
            "gradient loses a tenth before the loss has converged",
        ),
        Kind("routine-overflow", _NOTE, "A dynamic scale will skip this step and come down"),
        Kind(
            "loss-scale-forgotten",
            _ERROR + _WARNING,
            "Gradients are unscaled, but the loss was not scaled. A warning where only the "
            "history suggests it",
            _SMALL,
        ),
        Kind("loss-scale-doubled", _ERROR + _WARNING, "The loss is scaled twice", _NON_FINITE),
        Kind("loss-scale-partial", _ERROR, "A term is added to the loss after scaling"),
        Kind(
            "loss-scale-not-unscaled",
            _ERROR + _WARNING,
            "Gradients reach the optimizer still scaled",
            _NON_FINITE,
        ),
        Kind("loss-scale-unscaled-twice", _ERROR + _WARNING, "Gradients are unscaled twice"),
        Kind(
            "loss-scale-clipped",
            _ERROR + _WARNING,
            "Gradients are clipped before they are unscaled",
        ),
        Kind(
            "loss-scale-unused",
            _WARNING,
            "A Keras 2 `LossScaleOptimizer` whose scale the step never applies",
        ),
    ),
    "Mistakes in the step": (
        Kind(
            "bad-target", _ERROR, "A label or a target is outside what the loss takes", _NON_FINITE
        ),
        Kind(
            "bad-index",
            _ERROR,
            "An id in the batch is past the end of the table that it indexes",
            _NON_FINITE,
        ),
        Kind("broadcast", _ERROR, "The loss pairs shape `(B,)` with `(B, 1)`"),
        Kind(
            "summed-loss",
            _ERROR + _WARNING,
            "The loss is a vector, which the tape sums. An error where the step also fails",
            _NON_FINITE,
        ),
        Kind(
            "logits-as-probabilities",
            _ERROR,
            "Logits go to a loss that expects probabilities",
            _NON_FINITE + _SMALL,
        ),
        Kind(
            "single-unit",
            _ERROR + _WARNING,
            "A softmax over one unit is always 1, and passes no gradient. An error at the output",
            _SMALL,
        ),
        Kind("softmax-twice", _WARNING, "Probabilities go to a loss that expects logits"),
        Kind("losses-left-out", _WARNING, "`model.losses` is not added to the loss"),
        Kind(
            "not-replayed",
            _WARNING + _NOTE,
            "Part of the step could not be traced or run. The message says why, and what was "
            "checked",
        ),
        Kind(
            "probe-fault",
            _WARNING,
            "probe itself failed while it replayed the step. The traceback is logged",
        ),
    ),
    "Formats of 8 bits and fewer": (
        Kind(
            "keep-wider",
            _NOTE,
            "These layers lose most in the run's block format, or cost the loss most",
        ),
        Kind(
            "float8-clipping",
            _WARNING,
            "A layer of Keras's float8 clipped values far past what its lagging scale held",
        ),
    ),
    "Speed": (
        Kind("faster", _NOTE, "The step's time against float32's"),
        Kind("slower", _WARNING, "The same, with a speed-up of less than 1.1"),
        Kind(
            "slow-device",
            _WARNING + _NOTE,
            "There is no GPU, or it has no Tensor Cores for the format",
        ),
        Kind(
            "unaligned-sizes",
            _WARNING + _NOTE,
            "Sizes of matrix products and convolutions that are not multiples of 8",
        ),
        Kind(
            "float32-products",
            _WARNING + _NOTE,
            "Matrix products and convolutions that run in float32",
        ),
        Kind(
            "casts", _WARNING + _NOTE, "Activations that are cast between formats inside the model"
        ),
        Kind("not-mixed", _WARNING, "No op runs in 16 bits"),
    ),
}
KINDS = {kind.slug: kind for group in GROUPS.values() for kind in group}
