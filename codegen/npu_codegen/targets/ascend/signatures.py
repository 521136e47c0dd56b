"""The `aclnn` library ops that we call. No package that a test can install declares them.

Each has two functions. `NAMEGetWorkspaceSize` takes the parameters below, then `uint64_t*` and
`aclOpExecutor**`. `NAME` takes a workspace, its size, the executor and a stream.

The sources are Huawei's headers and reference pages, from the repositories of CANN's operators:
ops-math, ops-nn and ops-transformer. CANN installs the same headers in `include/aclnnop`, and a
hardware test compares this table with those.
"""

from dataclasses import dataclass

IN, OUT = "const aclTensor*", "aclTensor*"
LIST = "const aclTensorList*"  # of one tensor
INTS, SCALAR, DTYPE = "const aclIntArray*", "const aclScalar*", "aclDataType"
BOOL, INT8, INT, INT64, DOUBLE, TEXT = "bool", "int8_t", "int", "int64_t", "double", "char*"


@dataclass(frozen=True)
class Signature:
    source: str
    parameters: dict[str, str]  # `OUT` marks what is written, whatever the header's `const` says
    spatial: bool = False  # whether its tensors must be labelled NCL, NCHW or NCDHW, and not ND
    dense: int = 0  # how many of its first tensors must be contiguous
    nibbles: bool = False  # whether a uint8 tensor is a transposed matrix of int4, two to a byte


UNARY = {"self": IN, "out": OUT}
BINARY = {"self": IN, "other": IN, "out": OUT}
SCALED = {"self": IN, "other": IN, "alpha": SCALAR, "out": OUT}
EXTREME = {"self": IN, "dim": INTS, "keepDim": BOOL, "out": OUT}
# For quantized and paged caches, sequences of several lengths, and a shared prefix.
UNUSED_BY_FUSED_ATTENTION = (
    {"actualSeqLengths": INTS, "actualSeqLengthsKv": INTS}
    | dict.fromkeys(["deqScale1", "quantScale1", "deqScale2", "quantScale2", "quantOffset2"], IN)
    | dict.fromkeys(["antiquantScale", "antiquantOffset", "blockTable"], IN)
    | dict.fromkeys(["queryPaddingSize", "kvPaddingSize"], IN)
    | dict.fromkeys(["keyAntiquantScale", "keyAntiquantOffset"], IN)
    | dict.fromkeys(["valueAntiquantScale", "valueAntiquantOffset"], IN)
    | {"keySharedPrefix": IN, "valueSharedPrefix": IN, "actualSharedPrefixLen": INTS}
)

SIGNATURES = {
    "aclnnAbs": Signature("aclnn_abs.h", UNARY),
    "aclnnAdd": Signature("aclnn_add.h", SCALED),
    "aclnnAmax": Signature("aclnn_amax.h", EXTREME),
    "aclnnAmin": Signature("aclnn_amin.h", EXTREME),
    "aclnnAvgPool2d": Signature(
        "aclnnAvgPool2d.md",
        {"self": IN, "kernelSize": INTS, "strides": INTS, "paddings": INTS, "ceilMode": BOOL}
        | {"countIncludePad": BOOL, "divisorOverride": INT64, "cubeMathType": INT8, "out": OUT},
        spatial=True,
    ),
    "aclnnCast": Signature("aclnn_cast.h", {"self": IN, "dtype": DTYPE, "out": OUT}),
    "aclnnConvolution": Signature(
        "aclnn_convolution.h",
        {"input": IN, "weight": IN, "bias": IN, "stride": INTS, "padding": INTS, "dilation": INTS}
        | {"transposed": BOOL, "outputPadding": INTS, "groups": INT64, "output": OUT}
        | {"cubeMathType": INT8},
        spatial=True,
    ),
    "aclnnCos": Signature("aclnn_cos.h", UNARY),
    "aclnnDiv": Signature("aclnn_div.h", BINARY),
    "aclnnEqTensor": Signature("aclnn_eq_tensor.h", BINARY),
    "aclnnErf": Signature("aclnn_erf.h", UNARY),
    "aclnnExp": Signature("aclnn_exp.h", UNARY),
    "aclnnExpm1": Signature("aclnn_expm1.h", UNARY),
    "aclnnFlashAttentionScore": Signature(
        "aclnnFlashAttentionScore.md",
        {"query": IN, "key": IN, "value": IN, "realShift": IN, "dropMask": IN, "paddingMask": IN}
        | {"attenMask": IN, "prefix": INTS, "scaleValue": DOUBLE, "keepProb": DOUBLE}
        | {"preTokens": INT64, "nextTokens": INT64, "headNum": INT64, "inputLayout": TEXT}
        | {"innerPrecise": INT64, "sparseMode": INT64}
        | {"softmaxMax": OUT, "softmaxSum": OUT, "softmaxOut": OUT, "attentionOut": OUT},
    ),
    "aclnnFloor": Signature("aclnn_floor.h", UNARY),
    "aclnnFusedInferAttentionScoreV2": Signature(
        "aclnn_fused_infer_attention_score_v2.h",
        {"query": IN, "key": LIST, "value": LIST, "pseShift": IN, "attenMask": IN}
        | UNUSED_BY_FUSED_ATTENTION
        | {"numHeads": INT64, "scaleValue": DOUBLE, "preTokens": INT64, "nextTokens": INT64}
        | {"inputLayout": TEXT, "numKeyValueHeads": INT64, "sparseMode": INT64}
        | {"innerPrecise": INT64, "blockSize": INT64, "antiquantMode": INT64}
        | {"softmaxLseFlag": BOOL, "keyAntiquantMode": INT64, "valueAntiquantMode": INT64}
        | {"attentionOut": OUT, "softmaxLse": OUT},
        dense=4,
    ),
    "aclnnIndexCopy": Signature(
        "aclnn_index_copy.h", {"self": IN, "dim": INT64, "index": IN, "source": IN, "out": OUT}
    ),
    "aclnnIndexSelect": Signature(
        "aclnn_index_select.h", {"self": IN, "dim": INT64, "index": IN, "out": OUT}
    ),
    "aclnnInplaceCopy": Signature("aclnn_copy.h", {"selfRef": OUT, "src": IN}),
    "aclnnInplaceIndexCopy": Signature(
        "aclnn_index_copy.h", {"selfRef": OUT, "dim": INT64, "index": IN, "source": IN}
    ),
    "aclnnInplaceScatterUpdate": Signature(
        "aclnn_scatter_update.h", {"data": OUT, "indices": IN, "updates": IN, "axis": INT64}
    ),
    "aclnnLeTensor": Signature("aclnn_le_tensor.h", BINARY),
    "aclnnLog": Signature("aclnn_log.h", UNARY),
    "aclnnLogicalAnd": Signature("aclnn_logical_and.h", BINARY),
    "aclnnLogicalOr": Signature("aclnn_logical_or.h", BINARY),
    "aclnnLtTensor": Signature("aclnn_lt_tensor.h", BINARY),
    "aclnnMatmul": Signature(
        "aclnn_matmul.h", {"self": IN, "mat2": IN, "out": OUT, "cubeMathType": INT8}
    ),
    "aclnnMaxPool": Signature(
        "aclnnMaxPool.md",
        {"self": IN, "kernelShape": INTS, "strides": INTS, "autoPad": INT64, "pads": INTS}
        | {"dilations": INTS, "ceilMode": INT64, "out": OUT},
        spatial=True,
    ),
    "aclnnMaximum": Signature("aclnn_maximum.h", BINARY),
    "aclnnMinimum": Signature("aclnn_minimum.h", BINARY),
    "aclnnMul": Signature("aclnn_mul.h", BINARY),
    "aclnnNeTensor": Signature("aclnn_ne_tensor.h", BINARY),
    "aclnnPowTensorTensor": Signature("aclnn_pow_tensor_tensor.h", BINARY),
    "aclnnReduceSum": Signature(
        "aclnn_reduce_sum.h",
        {"self": IN, "dims": INTS, "keepDims": BOOL, "dtype": DTYPE, "out": OUT},
    ),
    "aclnnSWhere": Signature(
        "aclnn_s_where.h", {"condition": IN, "self": IN, "other": IN, "out": OUT}
    ),
    "aclnnSin": Signature("aclnn_sin.h", UNARY),
    "aclnnSqrt": Signature("aclnn_sqrt.h", UNARY),
    "aclnnSub": Signature("aclnn_sub.h", SCALED),
    "aclnnTanh": Signature("aclnn_tanh.h", UNARY),
    "aclnnTopk": Signature(
        "aclnn_topk.h",
        {"self": IN, "k": INT64, "dim": INT64, "largest": BOOL, "sorted": BOOL}
        | {"valuesOut": OUT, "indicesOut": OUT},
    ),
    "aclnnWeightQuantBatchMatmulV2": Signature(
        "aclnnWeightQuantBatchMatmulV2.md",
        {"x": IN, "weight": IN, "antiquantScale": IN, "antiquantOffset": IN, "quantScale": IN}
        | {"quantOffset": IN, "bias": IN, "antiquantGroupSize": INT, "y": OUT},
        dense=1,
        nibbles=True,
    ),
}

# `cubeMathType`: multiply in the operands' own type, or in float16. aclnnConvolution.md denies the
# first for float32, but `CheckCubeMathType` in cube_util.cpp takes it on our chips, and torch_npu
# passes it when HF32 is turned off. The other modes would round float32.
KEEP_DTYPE, USE_FP16 = 0, 2
