"""Small models to quantize, and a look at the Graph that a device is given for them."""

import contextlib
import copy
import re
from unittest import mock

import torch
from torch import nn

import torch_npu_backend as npu
import zoo
from npu_codegen.passes.quantized import is_requantized
from support import compiled, placed
from torch_npu_backend._base.cache import Cache
from torch_npu_backend._base.quantized_ops import DEQUANTIZE, pack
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


class Stored(nn.Module):
    """Random integers in any format, read both as a linear layer and as an embedding."""

    def __init__(self, outputs, inputs, group, low, high, asymmetric=False, size=1.0):
        super().__init__()
        dtype, grid = torch.uint8 if high > 127 else torch.int8, (outputs, inputs // group)
        integers = torch.randint(low, high + 1, (outputs, inputs), dtype=dtype)
        packed = (low, high) == (-8, 7) and group % 2 == 0
        self.register_buffer("integers", pack(integers, group, low) if packed else integers)
        self.register_buffer("scale", (torch.rand(grid) + 1) * size / (high - low))
        self.register_buffer("zero", torch.randint(low, high + 1, grid) if asymmetric else None)
        self.format = low, high, packed

    def forward(self, x, ids):
        weight = DEQUANTIZE(self.integers, self.scale, self.zero, *self.format, x.dtype)
        product = nn.functional.linear(x[..., : weight.shape[1]], weight)
        return product, nn.functional.embedding(ids, weight)


class Formats(nn.ModuleList):
    """Widths that fill no word, one output, zero points, and scales that float16 can't hold."""

    def __init__(self):
        super().__init__(
            [
                Stored(40, 96, 96, -128, 127),
                Stored(33, 96, 32, -8, 7),
                Stored(1, 64, 64, -128, 127),
                Stored(2, 21, 21, -64, 63),
                Stored(5, 18, 6, -8, 7),
                Stored(7, 15, 15, -8, 7),
                Stored(9, 96, 32, -8, 7, asymmetric=True),
                Stored(9, 64, 32, 0, 255, asymmetric=True),
                Stored(6, 64, 64, 0, 15, asymmetric=True),
                Stored(8, 64, 64, -128, 127, size=5e-4),
            ]
        )

    def forward(self, x, ids):
        return [layer(x, ids.clamp(max=len(layer.integers) - 1)) for layer in self]


def tiny_llama(scheme, dtype=torch.float32, **sizes):
    """Its head is tied to its embedding."""
    transformers = zoo.hugging_face()
    sizes = {"vocab_size": 90, "hidden_size": 64, "intermediate_size": 96} | sizes
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(
        **sizes, **heads, tie_word_embeddings=True, pad_token_id=0, initializer_range=0.1
    )
    return npu.quantize(transformers.LlamaForCausalLM(config).to(dtype), scheme=scheme)


@torch.no_grad()
def assert_generates(model, **options):
    """Eager's logits within 3%, with every matmul and the embedding on the device."""
    settings = {"cache_implementation": "static", "disable_compile": True, "do_sample": False}
    settings |= {"min_new_tokens": 3, "max_new_tokens": 3, "return_dict_in_generate": True}
    fast = copy.copy(model)
    fast.forward = compiled(model.forward, **options)
    got = fast.generate(torch.tensor([[5, 9, 4, 7]]), output_logits=True, **settings)
    logits, want = torch.stack(got.logits, 1), model(got.sequences[:, :-1]).logits[:, -3:].float()
    assert (logits - want).abs().max() < 0.03 * want.abs().max()
    on_cpu = " ".join(fallback.op for fallback in npu.report().fallbacks)
    assert not re.search("mm|attention|embedding|dequantize", on_cpu), npu.report()
    assert placed()["aicore"] > 50
