"""What the tests on the double and those on real hardware share: helpers, and families of ops."""

import copy
import math

import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves

import torch_npu_backend as npu
from support import compiled, placed
from torch_npu_backend._base.quantized_ops import DEQUANTIZE

# What is never one of our own kernels.
LIBRARY_OPS = {"aclnnMatmul", "aclnnConvolution", "aclnnMaxPool", "aclnnAvgPool2d"}
LIBRARY_OPS |= {
    "aclnnFlashAttentionScore",
    "aclnnFusedInferAttentionScoreV2",
    "aclnnIndexSelect",
    "aclnnIndexCopy",
    "aclnnInplaceCopy",
    "aclnnInplaceIndexCopy",
    "aclnnInplaceScatterUpdate",
    "aclnnWeightQuantBatchMatmulV2",
}


def on_ascend(function, dynamic=None, **options):
    return torch.no_grad()(compiled(function, dynamic, device="ascend", **options))


def launched():
    return {kernel["name"] for kernel in npu.report().kernels}


def fused():
    return {name for name in launched() if name.startswith("fused_")}


def assert_on_ascend(function, *args, **options):
    """Eager's results and writes, from one region with nothing on the CPU."""
    ours, eagers = copy.deepcopy(args), copy.deepcopy(args)
    with torch.no_grad():
        want = function(*eagers)
    got = on_ascend(function, fallback=False, **options)(*ours)
    pairs = zip(tree_leaves([got, ours]), tree_leaves([want, eagers]), strict=True)
    for position, (actual, expected) in enumerate(pairs):
        torch.testing.assert_close(
            actual,
            expected,
            equal_nan=True,
            check_stride=True,
            msg=lambda message, position=position: f"result {position}: {message}",
        )
    report = npu.report()
    assert (report.device, report.regions, set(placed())) == ("ascend", 1, {"aicore"})


def arithmetic(x, row, column):
    chain = (x * row - column).abs().sqrt() / (row * row + 1)
    clipped = torch.maximum(x, column).clamp(max=0.5) + (x * 3).floor() - x.ceil() + (x * 2).trunc()
    return chain, clipped, x.t() * 2 + x[::2, 1].sum(), -x[1:, ::3]


def functions(x, row, column):
    size = x.abs() + 0.1
    activations = F.gelu(x) + F.gelu(x, approximate="tanh") * torch.sigmoid(x)
    logarithms = size.log() + size.log2() + size.log10() + size.log1p() + x.exp()
    return activations, logarithms, x.sin() * 2 + x.cos(), size**row + x.exp2() + x.expm1()


def special_values(x, y):
    extremes = torch.maximum(x, y), torch.where(x != x, y, x / y)
    return *extremes, x.tanh(), x.erf(), x.sigmoid(), x.log1p(), x.amax(0)


def rows(x, weight, bias):
    norms = F.layer_norm(x, [37], weight, bias), F.rms_norm(x, [37], weight)
    reduced = x.mean((0, 2)), x.amax(-1) - x.amin(-1), x.sum()
    return *norms, x.softmax(-1), x.log_softmax(1), *reduced


def integers(a, b, flags, pixels):
    numbers = (a * b - 3).abs().clamp(min=-5, max=40000), b.amax(1), (a.float() / 7).int()
    logic = (a >= b) & flags | (a == 0) ^ ~flags, flags.any(1), flags.sum(), a.bool()
    return *numbers, *logic, torch.where(flags, a, 7), pixels / 255, a.int() + b


def halves(x, y, weight):
    return (
        F.silu(x) * x + 0.3,
        (y * y + 0.3).softmax(-1),
        x @ weight,
        x.to(y.dtype),
        y.float().half(),
    )


def products(a, b, c, bias):
    return F.linear(a, b, bias).relu(), a @ c, a[0].t() @ a[1], a[0] @ b[0]


def quantized(x):
    """Whole numbers and powers of two, so that every sum is exact in float16."""
    steps = (torch.arange(8 * 64).view(8, 64) * 7 % 16 - 8).to(torch.int8)
    scale = 2.0 ** -(torch.arange(16).view(8, 2) % 3)
    by_row = DEQUANTIZE(steps, scale[:, :1], None, -128, 127, False, x.dtype)
    by_group = DEQUANTIZE(steps, scale, steps[:, :2], -8, 7, False, x.dtype)
    return F.linear(x, by_row), F.linear(x, by_group), F.linear(x * 2, by_row).abs()


def windows(image, weight, bias):
    grouped = F.conv2d(image, weight[:, :2], None, 1, (0, 2), 2, groups=2)
    line = F.conv1d(image[:, :, 0], weight[:, :, 0], stride=2)
    volume = F.conv3d(image[:, None], weight[:1, None])
    largest = F.max_pool2d(image, 3, 2, 1), F.max_pool2d(image, 2, ceil_mode=True)
    means = F.avg_pool2d(image, 3, 2, (1, 0), True, False), F.adaptive_avg_pool2d(image, 1)
    return F.conv2d(image, weight, bias, 2, 1), grouped, line, volume, *largest, *means


def attention(query, key, value, mask):
    def attend(**settings):
        return F.scaled_dot_product_attention(query, key, value, enable_gqa=True, **settings)

    return attend(), attend(is_causal=True, scale=0.3), attend(attn_mask=mask)


def movement(x, index, cache):
    cache.index_copy_(1, index, x[:, :3])
    x[0].add_(1)
    gathered = x[index], x[:, index - 4, index], x.gather(2, index.expand(5, 6, 3))
    return *gathered, x.flip(0, 2), torch.cat([x, -x[:, :2]], 1), F.pad(x, (1, 2), value=3.0)


def rankings(x):
    return x.topk(3, 1), x.topk(2, 0, largest=False)


def _normal(*shapes):
    return lambda: tuple(map(torch.randn, shapes))


def _specials():
    values = torch.tensor(
        [0.0, -0.0, 1.5, -2.0, 1e-30, 200.0, -200.0, math.inf, -math.inf, math.nan]
    )
    return values.repeat(10, 1), values[:, None].repeat(1, 10)


def _integers():
    a, b = torch.randint(-300, 300, (6, 9)), torch.randint(-300, 300, (6, 9), dtype=torch.int32)
    return a, b, torch.rand(6, 9) > 0.7, torch.randint(0, 256, (6, 9), dtype=torch.uint8)


def _halves():
    return torch.randn(6, 40).half(), torch.randn(6, 40).bfloat16(), torch.randn(40, 8).half()


def _heads():
    mask = torch.rand(2, 1, 5, 7) > 0.4
    mask[0, 0, 2] = False
    return *_normal((2, 4, 5, 16), (2, 2, 7, 16), (2, 2, 7, 16))(), mask


FAMILIES = {
    arithmetic: _normal((6, 37), (37,), (6, 1)),
    functions: _normal((6, 37), (37,), (6, 1)),
    special_values: _specials,
    rows: _normal((3, 5, 37), (37,), (37,)),
    integers: _integers,
    halves: _halves,
    products: _normal((2, 5, 8), (6, 8), (2, 8, 3), (6,)),
    quantized: lambda: (torch.randint(-1, 2, (3, 64)).half(),),
    windows: _normal((2, 4, 9, 10), (6, 4, 3, 3), (6,)),
    attention: _heads,
    rankings: _normal((5, 9, 4)),
    movement: lambda: (torch.randn(5, 6, 7), torch.tensor([4, 0, 2]), torch.randn(5, 8, 7)),
}
