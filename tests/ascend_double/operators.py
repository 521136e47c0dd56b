"""The `aclnn` ops, in PyTorch, as Huawei's reference pages describe them.

Their parameters are written out again here, apart from the product's table, and their annotations
give the C types. Each returns the values of its `Out` tensors, in order.
"""

from typing import NewType

import torch
from torch.nn import functional

from ascend_double.instructions import Violation

In, Out = NewType("In", torch.Tensor), NewType("Out", torch.Tensor)
InList = NewType("InList", torch.Tensor)  # a list of one tensor
Ints, Scalar = NewType("Ints", list), NewType("Scalar", float)
Int8, DataType = NewType("Int8", int), NewType("DataType", torch.dtype)
Int32 = NewType("Int32", int)

C_TYPES = {In: "void*", Out: "void*", Ints: "void*", Scalar: "void*", str: "char*", bool: "bool"}
C_TYPES |= {int: "int64_t", Int8: "int8_t", Int32: "int", float: "double", DataType: "aclDataType"}
C_TYPES[InList] = "void*"
SPATIAL = {"aclnnConvolution", "aclnnMaxPool", "aclnnAvgPool2d"}


def require(condition, message):
    if not condition:
        raise Violation(message)


def _unary(function):
    def op(self: In, out: Out):
        return function(self)

    return op


def _binary(function):
    def op(self: In, other: In, out: Out):
        require(self.dtype == other.dtype, "the operands' types differ")
        return function(self, other)

    return op


def _scaled(function):
    def op(self: In, other: In, alpha: Scalar, out: Out):
        require(self.dtype == other.dtype, "the operands' types differ")
        return function(self, other, alpha=alpha)

    return op


def _extreme(function):
    def op(self: In, dim: Ints, keep: bool, out: Out):
        return function(self, dim, keep)

    return op


def _for_cube(math_type, *operands):
    require(math_type in (0, 2), "an unexpected cubeMathType")
    return [x.half().to(x.dtype) if math_type else x for x in operands]


def copy(target: Out, source: In):
    require(0 not in target.stride(), "the target repeats elements")
    return source.to(target.dtype).expand(target.shape)


def cast(self: In, dtype: DataType, out: Out):
    return self.to(dtype)


def where(condition: In, self: In, other: In, out: Out):
    return torch.where(condition, self, other)


def reduce_sum(self: In, dims: Ints, keep: bool, dtype: DataType, out: Out):
    return self.sum(dims, keep, dtype=dtype)


def index_select(self: In, dim: int, index: In, out: Out):
    return self.index_select(dim, index)


def top_k(self: In, k: int, dim: int, largest: bool, is_sorted: bool, values: Out, indices: Out):
    require(is_sorted and 0 <= k <= self.shape[dim], "a bad k, or unsorted results")
    # The reference promises no order of equal elements, so here the last comes first.
    found, places = self.flip(dim).sort(dim=dim, descending=largest, stable=True)
    return found.narrow(dim, 0, k), self.shape[dim] - 1 - places.narrow(dim, 0, k)


def index_copy(self: In, dim: int, index: In, source: In, out: Out):
    return self.index_copy(dim, index, source)


def index_copy_in_place(self: Out, dim: int, index: In, source: In):
    require(index.dim() <= 1 and source.dtype == self.dtype, "a bad index or source")
    # Of two writes to one row either may win, so here the first does, unlike in PyTorch.
    return self.index_copy(dim, index.flip(0), source.flip(dim))


def scatter_update(data: Out, indices: In, updates: In, axis: int):
    types = (torch.int8, torch.int32, torch.float16, torch.bfloat16, torch.float32)
    require(data.dtype == updates.dtype and data.dtype in types, "an unexpected type")
    require(data.dim() == updates.dim() == 4 and axis in (-1, -2), "an unexpected rank or axis")
    require(indices.shape == updates.shape[:1], "each item of the batch needs one position")
    result = data.clone()
    for item, start in enumerate(indices.tolist()):
        part = result[item].narrow(axis, start, updates.shape[axis])
        require(start >= 0 and part.shape == updates.shape[1:], "the update doesn't fit")
        part.copy_(updates[item])
    return result


def matmul(self: In, mat2: In, out: Out, cube: Int8):
    return torch.matmul(*_for_cube(cube, self, mat2))


def weight_only_matmul(
    x: In,
    weight: In,
    scale: In,
    offset: In,
    output_scale: In,
    output_offset: In,
    bias: In,
    group: Int32,
    y: Out,
):
    def is_transposed(matrix):
        return matrix.t().is_contiguous()

    require(
        all(t is None for t in (output_scale, output_offset, bias)), "it is not a plain product"
    )
    require(x.dtype in (torch.float16, torch.bfloat16), "x is not of halves")
    require(weight.dtype is torch.int8, "the weight is neither int8 nor int4")
    require(x.dim() == weight.dim() == 2 and x.shape[1] == weight.shape[0], "the matrices differ")
    (k, n), grids = weight.shape, [scale] if offset is None else [scale, offset]
    require(0 < k < 2**16 and 0 < n < 2**16, "k or n is beyond 65535")
    require(x.is_contiguous() and y.is_contiguous(), "x or y is strided")
    require(weight.is_contiguous() or is_transposed(weight), "the weight is strided")
    require(group == 0 or (32 <= group < k and group % 32 == 0), "a bad group size")
    shapes = [(-(-k // group), n)] if group else [(1,), (1, 1), (n,), (1, n)]
    for grid in grids:
        require(grid.dtype is x.dtype, "a scale or an offset is not of x's type")
        require(grid.shape == scale.shape and grid.shape in shapes, "a bad shape of scales")
        follows = is_transposed(grid) if group and is_transposed(weight) else grid.is_contiguous()
        require(follows, "the scales are not laid out as the weight is")
    scale, *offset = (grid.repeat_interleave(group, 0)[:k] if group else grid for grid in grids)
    return (x.float() @ ((weight.to(x.dtype) + sum(offset)) * scale).float()).to(x.dtype)


def convolution(
    x: In,
    weight: In,
    bias: In,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    output_padding: Ints,
    groups: int,
    output: Out,
    cube: Int8,
):
    require(max(*x.shape, *weight.shape) <= 10**6, "an axis is too long")
    require(groups < 2**16 and max(padding[-2:]) < 256, "too many groups, or too much padding")
    if x.dim() == 5:
        fits = max(stride[1:]) < 64 and max(dilation[1:]) < 256 and max(weight.shape[3:]) < 512
        require(fits, "the window of a volume is too large")
    window = stride, padding, dilation, transposed, output_padding, groups
    return torch.convolution(*_for_cube(cube, x, weight), bias, *window)


def max_pool(
    self: In,
    kernel: Ints,
    strides: Ints,
    auto_pad: int,
    pads: Ints,
    dilations: Ints,
    ceil_mode: int,
    out: Out,
):
    require(auto_pad == 0 and set(dilations) == {1}, "the library has neither")
    require(pads[:2] == pads[2:], "pads are top, left, bottom, right")
    return functional.max_pool2d(self, kernel, strides, pads[:2], 1, bool(ceil_mode))


def average_pool(
    self: In,
    kernel: Ints,
    strides: Ints,
    paddings: Ints,
    ceil_mode: bool,
    count_padding: bool,
    divisor: int,
    cube: Int8,
    out: Out,
):
    window = kernel, strides, paddings, ceil_mode, count_padding, divisor or None
    return functional.avg_pool2d(*_for_cube(cube, self), *window)


def flash_attention(
    query: In,
    key: In,
    value: In,
    real_shift: In,
    drop_mask: In,
    padding_mask: In,
    hidden: In,
    prefix: Ints,
    scale: float,
    keep: float,
    before: int,
    after: int,
    heads: int,
    layout: str,
    precision: int,
    sparse_mode: int,
    largest: Out,
    total: Out,
    reserved: Out,
    out: Out,
):
    unused = (real_shift, drop_mask, padding_mask, prefix, reserved)
    require(all(x is None for x in unused) and keep == 1, "it is not plain attention")
    require((layout, heads, sparse_mode) == ("BNSD", query.shape[1], 0), "an unexpected layout")
    require(before >= query.shape[2] and after >= key.shape[2], "the band hides keys")
    require(hidden is None or hidden.dtype == torch.bool, "the mask is not boolean")
    statistic = torch.full((*query.shape[:3], 8), torch.nan)
    visible = None if hidden is None else ~hidden
    result = functional.scaled_dot_product_attention(
        query, key, value, visible, scale=scale, enable_gqa=True
    )
    return statistic, statistic, result


def fused_attention(
    query: In, key: InList, value: InList, shift: In, hidden: In, lengths: Ints, key_lengths: Ints,
    dequantize_1: In, quantize_1: In, dequantize_2: In, quantize_2: In, offset_2: In,
    cache_scale: In, cache_offset: In, blocks: In, query_padding: In, key_padding: In,
    key_scale: In, key_offset: In, value_scale: In, value_offset: In,
    key_prefix: In, value_prefix: In, prefix_length: Ints,
    heads: int, scale: float, before: int, after: int, layout: str, key_heads: int,
    sparse_mode: int, precision: int, block_size: int, cache_mode: int, gives_sums: bool,
    key_mode: int, value_mode: int, out: Out, sums: Out,
):  # fmt: skip
    given = {name for name, x in locals().items() if isinstance(x, torch.Tensor | list)}
    require(given <= {"query", "key", "value", "hidden", "out"}, "it is not plain attention")
    modes = (sparse_mode, block_size, cache_mode, gives_sums, key_mode, value_mode)
    require(not any(modes) and precision in (0, 1), "an unexpected mode")
    batch, _, length, depth = query.shape
    require(query.dtype in (torch.float16, torch.bfloat16), "it takes only halves")
    require((layout, heads, key_heads) == ("BNSD", query.shape[1], key.shape[1]), "a bad layout")
    require(key.shape == value.shape and depth % 16 == 0 and depth <= 512, "a bad depth")
    require(heads <= min(256, 64 * key_heads) and heads % key_heads == 0, "too many heads")
    require(before >= length and after >= key.shape[2], "the band hides keys")
    dense = (x.is_contiguous() for x in (query, key, value, hidden, out) if x is not None)
    require(all(dense), "a tensor is not contiguous")
    if hidden is not None:
        fits = (hidden.dtype, hidden.shape) == (torch.bool, (batch, 1, length, key.shape[2]))
        require(fits and not hidden.all(-1).any(), "a bad mask, or a row that is all hidden")
    visible = None if hidden is None else ~hidden
    return functional.scaled_dot_product_attention(
        query, key, value, visible, scale=scale, enable_gqa=True
    )


_FUNCTIONS = ("abs", "floor", "sqrt", "exp", "expm1", "log", "erf", "tanh", "sin", "cos")
OPERATORS = {
    **{f"aclnn{name.title()}": _unary(getattr(torch, name)) for name in _FUNCTIONS},
    **{
        f"aclnn{n.title()}": _binary(getattr(torch, n))
        for n in ("mul", "div", "maximum", "minimum")
    },
    **{f"aclnn{n.title()}Tensor": _binary(getattr(torch, n)) for n in ("eq", "ne", "lt", "le")},
    "aclnnAdd": _scaled(torch.add),
    "aclnnSub": _scaled(torch.sub),
    "aclnnPowTensorTensor": _binary(torch.pow),
    "aclnnLogicalAnd": _binary(torch.logical_and),
    "aclnnLogicalOr": _binary(torch.logical_or),
    "aclnnAmax": _extreme(torch.amax),
    "aclnnAmin": _extreme(torch.amin),
    "aclnnReduceSum": reduce_sum,
    "aclnnInplaceCopy": copy,
    "aclnnCast": cast,
    "aclnnSWhere": where,
    "aclnnIndexSelect": index_select,
    "aclnnIndexCopy": index_copy,
    "aclnnInplaceIndexCopy": index_copy_in_place,
    "aclnnInplaceScatterUpdate": scatter_update,
    "aclnnTopk": top_k,
    "aclnnMatmul": matmul,
    "aclnnWeightQuantBatchMatmulV2": weight_only_matmul,
    "aclnnConvolution": convolution,
    "aclnnMaxPool": max_pool,
    "aclnnAvgPool2d": average_pool,
    "aclnnFlashAttentionScore": flash_attention,
    "aclnnFusedInferAttentionScoreV2": fused_attention,
}


def parameters_of(name):
    return list(OPERATORS[name].__annotations__.values())
