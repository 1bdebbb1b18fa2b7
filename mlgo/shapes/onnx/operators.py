"""The ONNX operators that are known to multiply no matrices. Any other is read as a layer, or is listed."""

import re

import onnx

from mlgo.shapes.onnx.nodes import is_of_runtime, is_standard

# ONNX Runtime's own operators mostly have the name of a standard one, with some of these around it.
_VARIANT = re.compile(
    r"^(QLinear|QOrdered|Bias|Split|Skip|Simplified|Nhwc|Fast|Quick|Q?Embed|Bitmask)+|Integer$"
)
_NAMES = frozenset(
    """Abs Acos Acosh Add And ArgMax ArgMin Asin Asinh Atan Atanh AveragePool BatchNormalization Bernoulli
    BitCast BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor BlackmanWindow Cast CastLike Ceil Celu
    CenterCropPad Clip Col2Im Compress Concat ConcatFromSequence Constant ConstantOfShape Cos Cosh Crop
    CropAndResize CumProd CumSum DFT DepthToSpace DequantizeLinear Div Dropout DynamicQuantizeLinear Elu Equal
    Erf Exp Expand ExpandDims Expm1 EyeLike Flatten Floor Gather GatherBlockQuantized GatherElements GatherND
    Gelu GlobalAveragePool GlobalLpPool GlobalMaxPool Greater GreaterOrEqual GridSample GroupNorm
    GroupNormalization HammingWindow HannWindow HardSigmoid HardSwish Hardmax Identity If ImageDecoder
    ImageScaler InstanceNormalization Irfft IsInf IsNaN LRN LayerNormalization LeakyRelu Less LessOrEqual Log
    Log1p LogSoftmax Loop LpNormalization LpPool Max MaxPool MaxRoiPool MaxUnpool Mean
    MeanVarianceNormalization MelWeightMatrix Min Mish Mod Mul Multinomial Neg NegativeLogLikelihoodLoss
    NonMaxSuppression NonZero Not OneHot Optional OptionalGetElement OptionalHasElement Or PRelu Pad Pow
    QuantizeLinear RMSNormalization RandomNormal RandomNormalLike RandomUniform RandomUniformLike Range
    Reciprocal ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd
    ReduceSum ReduceSumSquare RegexFullMatch Relu RemovePadding ReorderInput ReorderOutput Reshape Resize
    RestorePadding ReverseSequence Rfft RoiAlign RotaryEmbedding Round STFT Scan Scatter ScatterElements
    ScatterND Selu SequenceAt SequenceConstruct SequenceEmpty SequenceErase SequenceInsert SequenceLength
    SequenceMap Shape Shrink Sigmoid Sign Sin Sinh Size Slice Softmax SoftmaxCrossEntropyLoss Softplus
    Softsign SpaceToDepth Split SplitToSequence Sqrt Squeeze StringConcat StringNormalizer StringSplit Sub Sum
    Swish Tan Tanh TensorScatter TfIdfVectorizer ThresholdedRelu Tile TopK Transpose Trilu Unique Unsqueeze
    Upsample Where Xor""".split()  # noqa: SIM905
)


def has_no_product(node: onnx.NodeProto) -> bool:
    is_known = node.op_type in _NAMES or _VARIANT.sub("", node.op_type) in _NAMES
    return is_known and (is_standard(node) or is_of_runtime(node))
