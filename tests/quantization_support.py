"""Small models to quantize, and a look at the Graph that a device is given for them."""

import contextlib
from unittest import mock

import torch
from torch import nn

from npu_codegen.passes.quantized import is_requantized
from torch_npu_backend._base.cache import Cache
from torch_npu_backend._compile import programs


def mlp():
    return nn.Sequential(nn.Linear(64, 96), nn.GELU(), nn.Linear(96, 32, bias=False)).eval()


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(True))
        self.first = nn.Sequential(nn.Conv2d(8, 8, 1, bias=False), nn.BatchNorm2d(8), nn.ReLU())
        self.second, self.norm = nn.Conv2d(8, 8, 3, padding=1, groups=2), nn.BatchNorm2d(8)
        self.head = nn.Linear(8, 10)
        for norm in (self.stem[1], self.first[1], self.norm):
            for values in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
                nn.init.uniform_(values, 0.5, 1.5)
        self.eval()

    def forward(self, x):
        x = nn.functional.max_pool2d(self.stem(x), 2)
        return self.head((x + self.norm(self.second(self.first(x)))).relu().mean((2, 3)))


def examples(*shape):
    return [(torch.randn(shape),) for _ in range(3)]


def error(got, want):
    return ((got - want).float().norm() / want.float().norm()).item()


@contextlib.contextmanager
def layer_forms():
    """Gives a list that gets (the weight's range, the input's or None) for each layer compiled."""
    forms, simplify = [], programs.simplify

    def record(graph):
        graph = simplify(graph)
        for node in graph.nodes:
            if node.op in ("matmul", "convolution"):
                x, weight = node.inputs
                weight = weight.inputs[0] if weight.op == "permute" else weight
                held = weight.op == "dequantize" and weight.inputs[0].op in ("input", "constant")
                forms.append(
                    (bounds(weight) if held else None, bounds(x) if is_requantized(x) else None)
                )
        return graph

    # A program that is found in the cache is not simplified.
    with (
        mock.patch.object(programs, "simplify", record),
        mock.patch.object(Cache, "get", only_libraries(Cache.get)),
    ):
        yield forms


def only_libraries(get):
    def filtered(cache, key):
        artifact = get(cache, key)
        return None if artifact and "kernels" in artifact.manifest else artifact

    return filtered


def bounds(node):
    return node.attrs["low"], node.attrs["high"]


def with_pt2e(model, x, dynamic=False):
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
    from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

    config = x86.get_default_x86_inductor_quantization_config(is_dynamic=dynamic)
    quantizer = x86.X86InductorQuantizer().set_global(config)
    prepared = prepare_pt2e(torch.export.export(model, (x,)).module(), quantizer)
    prepared(x)
    return convert_pt2e(prepared)
