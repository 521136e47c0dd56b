"""Each op that the NPU takes, against eager and with fallback off. A family shares one build."""

import pytest
import torch
import torch.nn.functional as F

import torch_npu_backend as npu
from hexagon_support import TOLERANCE, V75, V81, assert_near, assert_on_npu, on_npu
from support import placed


def rounded(*shape):
    """Values that float16 holds, so that comparisons and roundings have one right answer."""
    return torch.randn(shape).half().float()


def call(name, *rest):
    return lambda x, *_: getattr(torch, name)(x, *rest)


def apply(name):
    return lambda x, *_: getattr(F, name)(x)


def of_two(name):
    return lambda x, y, *_: getattr(torch, name)(x, y)


def matrices():
    return rounded(6, 8), rounded(6, 8)


def positives():
    return rounded(6, 8).abs() + 0.25, rounded(6, 8).abs() + 0.25


def integers():
    return torch.randint(-300, 300, (6, 8)), torch.randint(-300, 300, (6, 8), dtype=torch.int32)


def booleans():
    return torch.rand(6, 8) > 0.5, torch.rand(6, 8) > 0.8, torch.randint(0, 6, (4,))


def images():
    return rounded(2, 4, 9, 10), rounded(6, 4, 3, 3), rounded(6)


def indexed():
    return rounded(5, 6, 7), torch.tensor([4, 0, 2]), torch.randint(0, 5, (5, 6, 3))


def heads():
    return rounded(2, 4, 5, 8), rounded(2, 4, 7, 8), rounded(2, 4, 7, 8), rounded(2, 1, 5, 7)


def high_rank():
    return rounded(2, 3, 2, 3, 2, 3, 2), rounded(2, 1, 2, 1, 2, 1, 2)


COMPARISONS = {name: of_two(name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
UNARY = "neg abs exp exp2 expm1 tanh atan sigmoid erf erfc floor ceil round trunc frac sign square"
ACTIVATIONS = "relu relu6 leaky_relu elu celu selu gelu silu mish softplus hardtanh hardsigmoid"
attend = F.scaled_dot_product_attention

FAMILIES = {
    "unary": (matrices, {name: call(name) for name in UNARY.split()}),
    "activations": (
        matrices,
        {name: apply(name) for name in [*ACTIVATIONS.split(), "hardswish"]}
        | {
            "gelu_tanh": lambda x, y: F.gelu(x, approximate="tanh"),
            "prelu": lambda x, y: F.prelu(x, y[0]),
            "threshold": lambda x, y: F.threshold(x, 0.5, -2),
            "large softplus": lambda x, y: F.softplus(x * 8),
        },
    ),
    "positive": (
        positives,
        {n: call(n) for n in ("sqrt", "rsqrt", "reciprocal", "log", "log2", "log10", "log1p")}
        | {"div": of_two("div"), "pow": of_two("pow"), "pow 1.5": call("pow", 1.5)},
    ),
    "binary": (
        matrices,
        COMPARISONS
        | {name: of_two(name) for name in ("add", "sub", "mul", "maximum", "minimum")}
        | {
            "broadcast": lambda x, y: x[:, :1] * y[0] + 2,
            "scalar": lambda x, y: x[0, 0] - y[1, 1],
            "rsub": lambda x, y: 1 - x,
            "clamp": call("clamp", -0.5, 0.75),
            "lerp": lambda x, y: torch.lerp(x, y, 0.25),
            "addcmul": lambda x, y: torch.addcmul(x, x, y, value=2),
            "where": lambda x, y: torch.where(x > 0, x, y),
            "masked_fill": lambda x, y: x.masked_fill(y < 0, 3),
            "tril": call("tril"),
            "to int": lambda x, y: (x * 4).long(),
            "to bool": lambda x, y: x.relu().bool(),
            "to half": lambda x, y: x.half() + 1,
        },
    ),
    "integers": (
        integers,
        COMPARISONS
        | {name: of_two(name) for name in ("add", "sub", "mul", "maximum", "minimum")}
        | {name: call(name) for name in ("neg", "abs", "sum", "amax", "amin")}
        | {
            "where": lambda x, y: torch.where(x > 0, x, y),
            "to float": lambda x, y: x.float(),
            "to bool": lambda x, y: x.clamp(-1, 1).bool(),
        },
    ),
    "booleans": (
        booleans,
        COMPARISONS
        | {name: of_two(f"logical_{name}") for name in ("and", "or", "xor")}
        | {name: of_two(name) for name in ("add", "mul")}
        | {
            "not": lambda a, b, i: ~a,
            "where": lambda a, b, i: torch.where(a, b, ~b),
            "any": lambda a, b, i: b.any(0),
            "all": lambda a, b, i: a[:2].all(0),
            "count": lambda a, b, i: a.sum(1),
            "index": lambda a, b, i: a[i, i],
            "cat": lambda a, b, i: torch.cat([a.T, b.T]),
            "write": lambda a, b, i: a.index_fill(0, i, True),
            "to float": lambda a, b, i: a.float(),
        },
    ),
    "reductions": (
        images,
        {
            "sum": call("sum", (1, 3)),
            "mean": call("mean", -1),
            "amax": call("amax", 0),
            "amin": call("amin", (2, 3)),
            "max": call("max"),
            "length": lambda x, *_: x.norm(dim=1),
            "normalize": lambda x, *_: F.normalize(x, dim=-1),
            "softmax": call("softmax", -1),
            "softmax of channels": call("softmax", 1),
            "log_softmax": call("log_softmax", 2),
        },
    ),
    "norms": (
        images,
        {
            "layer": lambda x, w, b: F.layer_norm(x, (10,), x[0, 0, 0], x[0, 0, 1]),
            "layer of two axes": lambda x, w, b: F.layer_norm(x, (9, 10)),
            "layer of a vector": lambda x, w, b: F.layer_norm(b, (6,)),
            "rms": lambda x, w, b: F.rms_norm(x, (10,), x[0, 0, 0], 1e-5),
            "group": lambda x, w, b: F.group_norm(x, 2, b[:4], b[2:]),
            "batch": lambda x, w, b: F.batch_norm(x, b[:4], b[2:].abs() + 1, b[1:5], b[:4]),
        },
    ),
    "views": (
        images,
        {
            "permute": lambda x, *_: x.permute(3, 0, 2, 1).contiguous(),
            "slice": lambda x, *_: x[:, 1:, ::2, 3] + 1,
            "flip": call("flip", (1, 3)),
            "roll": call("roll", (1, -3), (1, 3)),
            "cat with nothing": lambda x, *_: torch.cat([torch.tensor([]), x, x[:, :0]], 1),
            "expand": lambda x, *_: x[:, :1].expand(2, 3, 9, 10).contiguous(),
            "repeat": lambda x, *_: x.repeat(2, 1, 2, 3),
            "cat": lambda x, *_: torch.cat(x.split(3, 2)[::-1], 3),
            "stack": lambda x, *_: torch.stack(x.unbind(1), -1),
            "pad": lambda x, *_: F.pad(x, (1, 2, -1, 3), value=0.5),
            "diagonal": lambda x, *_: x.diagonal(1, 2, 3) * 2,
            "clone": call("clone"),
        },
    ),
    "indexing": (
        indexed,
        {
            "embedding": lambda x, i, j: F.embedding(j, x[:, 0]),
            "index_select": lambda x, i, j: x.index_select(1, i),
            "gather": lambda x, i, j: x.gather(2, j),
            "negative index": lambda x, i, j: x[:, :, i - 4],
            "two indices": lambda x, i, j: x[i, :, i],
            "index_copy": lambda x, i, j: x.index_copy(1, i, -x[:, :3]),
            "index_put": lambda x, i, j: x.index_put((i, i), x[0, 0]),
            "scatter": lambda x, i, j: x.scatter(2, j, 9.0),
            "slice_scatter": lambda x, i, j: x.slice_scatter(-x[:, :, :3], 2, 1, 7, 2),
        },
    ),
    "products": (
        matrices,
        {
            "mm": lambda x, y: x @ y.T,
            "addmm": lambda x, y: torch.addmm(x[0, :6], x, y.T, beta=2, alpha=0.5),
            "bmm": lambda x, y: x.view(2, 3, 8) @ y.view(2, 8, 3),
            "mv": lambda x, y: x @ y[0],
            "dot": lambda x, y: x[0] @ x[0],
        },
    ),
    "windows": (
        images,
        {
            "conv2d": lambda x, w, b: F.conv2d(x, w, b, padding=1),
            "strided": lambda x, w, b: F.conv2d(x, w, stride=(2, 3), padding=(1, 0)),
            "dilated": lambda x, w, b: F.conv2d(x, w, dilation=2),
            "grouped": lambda x, w, b: F.conv2d(x, w[:, :2], b, groups=2),
            "depthwise": lambda x, w, b: F.conv2d(x, w[:4, :1], groups=4),
            "conv1d": lambda x, w, b: F.conv1d(x[:, :, 0], w[:, :, 0], b, stride=2, padding=1),
            "conv3d": lambda x, w, b: F.conv3d(x[:, None], w[:, None, :2], padding=1),
            "max_pool2d": lambda x, w, b: F.max_pool2d(x - 9, 3, 2, 1),
            "ceil_mode": lambda x, w, b: F.max_pool2d(x, 2, ceil_mode=True),
            "avg_pool2d": lambda x, w, b: F.avg_pool2d(x, 3, 2, 1),
            "uncounted padding": lambda x, w, b: F.avg_pool2d(x, 3, 2, 1, True, False),
            "adaptive": lambda x, w, b: F.adaptive_avg_pool2d(x, (3, 5)),
        },
    ),
    "attention": (
        heads,
        {
            "plain": lambda q, k, v, m: attend(q, k, v),
            "causal": lambda q, k, v, m: attend(q, k, v, is_causal=True, scale=0.5),
            "bias": lambda q, k, v, m: attend(q, k, v, m),
            "boolean mask": lambda q, k, v, m: attend(q, k, v, m > 0.5),
            "grouped": lambda q, k, v, m: attend(q, k[:, :2], v[:, :2], m, enable_gqa=True),
            "three axes": lambda q, k, v, m: attend(q[0], k[0], v[0], m[0] > 1),
        },
    ),
    "rank 7": (
        high_rank,
        {
            "broadcast": lambda x, y: x * y,
            "permute": lambda x, y: x.permute(6, 4, 2, 0, 5, 3, 1).contiguous(),
            "sum": lambda x, y: x.sum((1, 4)),
            "slice and cat": lambda x, y: torch.cat([x[:, :, :, 1:], x], 3),
            "softmax": lambda x, y: x.softmax(3),
            "layer_norm": lambda x, y: F.layer_norm(x, (2, 3, 2)),
        },
    ),
}


@pytest.mark.parametrize("soc", [V75, V81])
@pytest.mark.parametrize("family", FAMILIES)
def test_ops_match_eager(family, soc):
    make_inputs, cases = FAMILIES[family]
    inputs, functions = make_inputs(), tuple(cases.values())

    def run_all(*args):
        return [function(*args) for function in functions]

    results = on_npu(run_all, fallback=False, soc=soc)(*inputs)

    for name, got, want in zip(cases, results, run_all(*inputs), strict=True):
        assert_near(got, want, label=name)
    assert (npu.report().regions, set(placed())) == (1, {"aicore"})


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_callers_keep_their_halves(dtype):
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.GELU()).to(dtype)
    # Eager's own bfloat16 roundings are eight times coarser than the NPU's.
    tolerance = TOLERANCE + torch.finfo(dtype).eps
    assert_on_npu(model, torch.randn(3, 8, dtype=dtype), tolerance=tolerance)


def test_bytes_and_channels_last_cross_the_boundary():
    image = torch.randint(0, 256, (1, 3, 6, 6), dtype=torch.uint8)
    image = image.contiguous(memory_format=torch.channels_last)
    assert_on_npu(lambda x: (x / 255, x.flip(3)), image)


def test_an_input_is_updated_in_place():
    def append(cache, position, value):
        return cache.index_copy_(1, position, value).sum(1)

    cache, position, value = rounded(2, 5, 4), torch.tensor([3]), rounded(2, 1, 4)
    want = cache.index_copy(1, position, value)
    assert_on_npu(append, cache, position, value)
    assert torch.equal(cache, want)
