"""The traits of TensorFlow's ops. One that is not here still runs, and can still be blamed."""

from __future__ import annotations

import functools

from probe._explain.program.traits import Does, Domain, Traits
from probe._tf.private import functions

_DOES = {
    Does.CALLS: " ".join(functions.CALLS),
    Does.BRANCHES: "If StatelessIf Case StatelessCase",
    Does.LOOPS: "While StatelessWhile",
    Does.CALLS_OUT: " ".join(functions.PYTHON_CALLS),
    Does.ONLY_ACTS: "NoOp Assert PrintV2 VarIsInitializedOp DisableCopyOnRead",
    Does.PASSES_ON: "PreventGradient Snapshot Print CheckNumerics CheckNumericsV2 DebugIdentityV2",
    Does.PASSES_ON | Does.COPIES: "Identity IdentityN Placeholder EnsureShape",
    Does.PASSES_ON | Does.BLOCKS_GRADIENT: "StopGradient",
    Does.READS: "ReadVariableOp",
    Does.READS_SHAPE: "Shape ShapeN Size Rank ZerosLike VariableShape",
    Does.READS_SHAPE | Does.FILLS: "OnesLike",
    Does.HOLDS: "Const",
    Does.FILLS: "Fill",
    Does.CASTS: "Cast",
    Does.SELECTS: "Select SelectV2",
    Does.RESHAPES: "Reshape Squeeze ExpandDims Transpose StridedSlice",
    Does.SPLITS: "Split SplitV Unpack Slice",
    Does.GATHERS: "GatherV2 GatherNd ResourceGather ResourceGatherNd ConcatV2 Pack Tile "
    "BroadcastTo Pad PadV2 ReverseV2 MatrixDiagPartV3 MatrixBandPart",
    Does.ADDS: "Add AddV2 AddN BiasAdd AssignAddVariableOp",
    Does.SUBTRACTS: "Sub",
    Does.SUBTRACTS | Does.SQUARES: "SquaredDifference",
    Does.MULTIPLIES: "Mul MulNoNan",
    Does.DIVIDES: "RealDiv Div DivNoNan",
    Does.KEEPS_ZERO | Does.DROPS_SIGN: "Abs",
    Does.KEEPS_ZERO | Does.NEGATES: "Neg",
    Does.KEEPS_ZERO | Does.SQUARES: "Square",
    Does.KEEPS_ZERO | Does.COMPOUNDS: "Pow",
    Does.KEEPS_ZERO | Does.ROOTS: "Sqrt",
    Does.ROOTS: "Rsqrt",
    Does.EXPONENTIATES: "Exp Expm1 Sinh Cosh",
    Does.LOGS: "Log",
    Does.LOGS | Does.ADDS_ONE: "Log1p",
    Does.CAPS: "Minimum",
    Does.FLOORS: "Maximum",
    Does.CLAMPS: "ClipByValue Relu6",
    Does.RECTIFIES: "Relu",
    Does.SHARES_OUT: "Softmax",
    Does.TAKES_LOGITS: "LogSoftmax SoftmaxCrossEntropyWithLogits "
    "SparseSoftmaxCrossEntropyWithLogits",
    Does.ROUNDS: "Round Floor Ceil Sign Rint",
    Does.TESTS_FINITE: "IsNan IsInf IsFinite",
    Does.SCRAMBLES: "FloorMod Mod TruncateMod BitwiseAnd BitwiseOr BitwiseXor "
    "LeftShift RightShift Bitcast",
    Does.SUMS: "Sum BiasAddGrad",
    Does.AVERAGES: "Mean",
    Does.PICKS_EXTREME: "Max Min MaxPool",
    Does.ACCUMULATES: "Cumsum SegmentSum UnsortedSegmentSum AvgPool",
    Does.COMPOUNDS: "Prod Cumprod MatrixDeterminant",
    Does.CONTRACTS: "MatMul BatchMatMul BatchMatMulV2 BatchMatMulV3 Einsum",
    Does.CONVOLVES: "Conv Conv2D Conv3D Conv2DBackpropInput Conv3DBackpropInputV2 "
    "Conv2DBackpropFilter Conv3DBackpropFilterV2 DepthwiseConv2dNative "
    "DepthwiseConv2dNativeBackpropInput DepthwiseConv2dNativeBackpropFilter",
    Does.MEASURES_NORM: "L2Loss EuclideanNorm",
}
_DOMAINS = {
    Domain(0, poles=(0,)): "Sqrt Rsqrt Log Pow Lgamma Digamma Xlogy",
    Domain(-1, poles=(-1,)): "Log1p Xlog1py",
    Domain(1, poles=(1,)): "Acosh",
    Domain(-1, 1, (-1, 1)): "Acos Asin Atanh Erfinv",
    Domain(0, 1, (0, 1)): "Ndtri",
    Domain(poles=(0,)): "RealDiv Div Xdivy Reciprocal Inv Atan2 EuclideanNorm",
    Domain(matrix="definite"): "Cholesky",
    Domain(
        matrix="invertible"
    ): "MatrixInverse MatrixSolve MatrixTriangularSolve LogMatrixDeterminant MatrixDeterminant",
    Domain(matrix="distinct"): "Svd SelfAdjointEigV2",
}
_LIMITS = {
    (0.0,): "Exp Softplus",
    (0.0, 1.0): "Sigmoid Softmax",
    (-1.0, 1.0): "Tanh Softsign Erf",
    (-1.0,): "Elu Expm1",
}
_SECOND_OPERAND = "Split Fill RealDiv Div DivNoNan Xdivy Xlogy Xlog1py Atan2"
_WRITERS = (
    "Assign",
    "ResourceApply",
    "ResourceSparseApply",
    "ResourceScatter",
    "ResourceStrided",
    "Rng",
    "Stateful",
)


@functools.cache
def traits_of(name: str) -> Traits:
    does = next((does for does, names in _DOES.items() if name in names.split()), Does(0))
    if functions.is_random(name):
        does |= Does.DRAWS | (Does.DRAWS_UNIFORM if "Uniform" in name else Does.DRAWS)
    elif name.startswith(_WRITERS) and not does & Does.CALLS:
        does |= Does.WRITES
    return Traits(
        does,
        operand=int(name in _SECOND_OPERAND.split()),
        domain=next((each for each, names in _DOMAINS.items() if name in names.split()), None),
        limits=next((each for each, names in _LIMITS.items() if name in names.split()), ()),
    )
