"""The standard ONNX operators that TensorRT's parser lacks. A test asks the parser itself."""

UNPARSED = frozenset(
    {
        *("AffineGrid", "Bernoulli", "BitCast", "BitShift", "BitwiseAnd", "BitwiseNot", "BitwiseOr", "BitwiseXor"),
        *("CenterCropPad", "Col2Im", "Compress", "ConcatFromSequence", "ConvInteger", "CumProd", "DFT"),
        *("DequantizePacked", "Det", "DynamicQuantizeLinear", "Expm1", "GeGLU", "GroupedMatMul", "ImageDecoder"),
        *("Log1p", "LogCumSumExp", "MatMulInteger", "MaxRoiPool", "MaxUnpool", "MelWeightMatrix", "Multinomial"),
        *("NegativeLogLikelihoodLoss", "Optional", "OptionalGetElement", "OptionalHasElement", "Pack", "QLinearConv"),
        *("QLinearMatMul", "RegexFullMatch", "SequenceAt", "SequenceConstruct", "SequenceEmpty", "SequenceErase"),
        *("SequenceInsert", "SequenceLength", "SequenceMap", "SoftmaxCrossEntropyLoss", "SplitToSequence"),
        *("StringConcat", "StringNormalizer", "StringSplit", "SwiGLU", "TfIdfVectorizer", "Unique", "Unpack"),
    }
)
# The parser hands these to a plugin, which TensorRT-RTX does not have.
BY_PLUGIN = frozenset({"CausalConvWithState", "DeformConv"})
