"""What the first finding about each failure and each question must say. Model-labelled."""

from typing import NamedTuple


class Answer(NamedTuple):
    """`words` are in the finding's place, message or fix. The fault shows at `step`."""

    kind: str
    words: tuple[str, ...]
    step: int = 0
    severity: str = "error"

    def check(self, findings):
        assert findings, f"nothing was found, not even {self.kind}"
        first = findings[0]
        text = f"{first.where} {first.message} {first.fix}"
        assert (first.kind, [w for w in self.words if w not in text]) == (self.kind, []), findings
        assert first.severity != "note"


ANSWERS = {
    "adam_epsilon": Answer("constant-lost", ("RealDiv", "mixed_float16")),
    "angle_at_one": Answer("non-finite", ("Acos is infinitely steep", "exactly 1", "clip"), 12),
    "average_stalls": Answer("update-lost", ("keep shadow_", "in float32"), 20),
    "bf16_accumulation": Answer("accumulation", ("UnsortedSegmentSum",)),
    "both_factors_zero": Answer("zero-gradients", ("up is all zeros",), severity="warning"),
    "class_out_of_range": Answer(
        "bad-target", ("label is out of range", "gives 4 at position 3", "5 units"), 20
    ),
    "counter_wraps": Answer("overflow", ("range of int32", "int64"), 15),
    "determinant_product": Answer("non-finite", ("MatrixDeterminant", "underflows", "slogdet"), 24),
    "empty_row": Answer("non-finite", ("whole row is masked", "sample 3", "-10000"), 20),
    "epoch_seconds": Answer("integers-merged", ("op Cast", "float32 holds", "float64")),
    "equal_singular_values": Answer("zero-gradients", ("op Svd", "repeated"), severity="warning"),
    "gradient_underflow": Answer("underflow", ("Cast", "LossScaleOptimizer")),
    "ids_rounded": Answer("integers-merged", ("Cast", "integer dtype")),
    "integer_returns": Answer("underflow", ("to int32 truncates",), severity="warning"),
    "kernel_not_definite": Answer("non-finite", ("op Cholesky", "singular to float32", "jitter")),
    "log_variance": Answer("non-finite", ("op Exp", "unbounded", "encoder", "clamp")),
    "mask_constant": Answer("constant-lost", ("Mul", "-10000")),
    "mean_count_overflow": Answer("count-overflow", ("Mean", "scaling cannot help")),
    "missing_targets": Answer("non-finite-input", ("input y", "mask before the op", "tf.where")),
    "mixture_underflow": Answer("non-finite", ("op Exp", "underflows", "Sum gives 0", "logsumexp")),
    "negative_spread": Answer("non-finite", ("op Log", "is negative", "head", "softplus"), 12),
    "one_pass_variance": Answer("cancellation", ("op Sub", "digits cancel", "subtract the mean")),
    "pixels_wrap": Answer("overflow", ("op Cast", "range of uint8", "between 0 and 255")),
    "poisoned_statistics": Answer(
        "overflow", ("ruins the moving statistics", "input x", "outlier, sample 3"), 20
    ),
    "prior_bias": Answer("non-finite-variable", ("head/bias", "from the start")),
    "rate_too_high": Answer("divergence", ("Training diverges", "lower the learning rate"), 17),
    "raw_input_overflow": Answer("overflow", ("input x reaches", "Cast")),
    "relu_recurrence": Answer("non-finite", ("state grows round after round", "Relu has no"), 1),
    "scale_floor": Answer("loss-scale-floor", ("cannot go below 1",)),
    "scores_overflow": Answer("overflow", ("op BatchMatMulV2", "breaks op Softmax")),
    "single_unit": Answer("single-unit", ("softmax over one unit", "sigmoid")),
    "sqrt_at_zero": Answer("non-finite", ("SqrtGrad", "small constant")),
    "swallowed_updates": Answer("update-lost", ("AssignSubVariableOp",)),
    "unscaled_never_scaled": Answer("loss-scale-forgotten", ("unscaled_never_scaled.py:",)),
    "where_untaken_exp": Answer("overflow", ("op Exp", "tf.where")),
    "deeponet_batch_656": Answer("count-overflow", ("65,600", "scaling cannot help")),
    "logits_as_probs": Answer("logits-as-probabilities", ("from_logits=True",)),
    "nan_custom_loop": Answer("summed-loss", ("1,000 samples", "mean in float32")),
    "slow_mixed_cnn": Answer("half-softmax", ("probs",)),
    "tape_vs_fit": Answer("broadcast", ("(32, 32)",)),
}
