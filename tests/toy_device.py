"""A whole-graph device that knows only the contract. Its vendor's runtime is NumPy."""

import dataclasses
import functools
import io
import json
import math

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view

from npu_codegen.analysis.constants import NUMPY_TYPES, find_constants, value_of
from npu_codegen.ir.dtypes import DType
from npu_codegen.ir.graph import rewrite
from npu_codegen.ir.opset import OpSet
from npu_codegen.passes.legalize.attention import split_attention
from npu_codegen.passes.legalize.formulas import spell_out
from npu_codegen.passes.legalize.indices import clamp_indices
from npu_codegen.targets.target import Target
from torch_npu_backend._base.artifact import Artifact
from torch_npu_backend._devices.contract import Device, DeviceInfo, Fault

NUMBERS = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "where": np.where}
NUMBERS |= {"maximum": np.maximum, "minimum": np.minimum, "cast": np.asarray}
NUMBERS |= {"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal}
FLOATS = {"div": np.divide, "exp": np.exp, "sqrt": np.sqrt, "tanh": np.tanh, "matmul": np.matmul}
FLOATS["log"] = np.log
BOOLEANS = {"and": np.logical_and, "or": np.logical_or}
REDUCTIONS = {"sum": np.sum, "maximum": np.max, "minimum": np.min}


def windows(x, shape, fill, kernel, stride, padding, dilation):
    """[batch, channels, *places, *kernel]"""
    spans = [(size - 1) * gap + 1 for size, gap in zip(kernel, dilation, strict=True)]
    pads = [(0, 0), (0, 0), *zip(padding, np.add(spans, padding) + stride, strict=True)]
    view = sliding_window_view(np.pad(x, pads, constant_values=fill), spans, range(2, x.ndim))
    places = (slice(0, count * step, step) for count, step in zip(shape[2:], stride, strict=True))
    return view[(..., *places, *(slice(None, None, gap) for gap in dilation))]


def convolution(shape, x, weight, window, groups):
    patches = windows(x, shape, 0, **window)
    patches = patches.reshape(shape[0], groups, weight.shape[1], math.prod(shape[2:]), -1)
    filters = weight.reshape(groups, shape[1] // groups, weight.shape[1], -1)
    return np.einsum("bgcpk,gfck->bgfp", patches, filters).reshape(shape)


def pool(shape, x, kind, window):
    patches = windows(x, shape, 0 if kind == "sum" else -np.inf, **window)
    return REDUCTIONS[kind](patches.reshape(*shape, -1), -1)


def softmax(shape, x, axes):
    powers = np.exp(x - x.max(tuple(axes), keepdims=True))
    return powers / powers.sum(tuple(axes), keepdims=True)


def layer_norm(shape, x, weight, bias, axes, eps):
    mean, variance = (f(x, tuple(axes), keepdims=True) for f in (np.mean, np.var))
    return (x - mean) / np.sqrt(variance + eps) * weight + bias


def log_softmax(shape, x, axes):
    return np.log(softmax(shape, x, axes))


def scatter(shape, x, values, *indices, axis, add):
    x = x.copy()
    x[(*[slice(None)] * axis, *indices)] = values
    return x


def unfold(shape, x, axis, step):
    return sliding_window_view(x, shape[-1], axis).take(step * np.r_[: shape[axis]], axis)


# These take the result's shape, then the operands, and then the node's attributes.
MOVES = {
    "reshape": lambda shape, x: x.reshape(shape),
    "expand": lambda shape, x: np.broadcast_to(x, shape),
    "permute": lambda shape, x, order: x.transpose(order),
    "slice": lambda shape, x, axis, start, step: x.take(start + step * np.r_[: shape[axis]], axis),
    "concat": lambda shape, *parts, axis: np.concatenate(parts, axis),
    "gather": lambda shape, x, *indices, axis: x[(*[slice(None)] * axis, *indices)],
    "scatter": scatter,
    "unfold": unfold,
}
LAYERS = {f.__name__: f for f in (convolution, pool, softmax, log_softmax, layer_norm)}
LAYERS["reduce"] = lambda shape, x, kind, axes: REDUCTIONS[kind](x, tuple(axes), keepdims=True)

OPS = OpSet(
    dtypes={DType.bool, DType.i32, DType.i64, DType.f16, DType.f32},
    on_all={*MOVES, "input", "check_index", "attention", "result"},
    on_floats={*NUMBERS, *FLOATS, *LAYERS},
    on_integers=set(NUMBERS),
    on_booleans=set(BOOLEANS),
)


class ToyDevice(Device):
    target = Target(
        ops=OPS,
        fixed_sizes=True,
        bakes_weights=True,
        inference_only=True,
        few_regions=True,
        needs_trial=True,
    )
    needs_selftest = True

    def info(self):
        return DeviceInfo("toy", True, "emulator")

    def identity(self):
        return f"toy {np.__version__}"

    def build(self, graph, dump):
        wanted = len(graph.outputs)
        graph = rewrite(graph, lambda n: split_attention(n.inputs[0]) if n.op == "result" else n)
        graph = rewrite(clamp_indices(graph, DType.f32), functools.partial(spell_out, opset=OPS))
        names, constants = {n: str(at) for at, n in enumerate(graph.nodes)}, find_constants(graph)
        computed = [n for n in graph.nodes if n not in constants and n.op != "input"]
        read = constants & {*graph.results, *(source for n in computed for source in n.inputs)}
        np.savez(weights := io.BytesIO(), **{names[n]: value_of(n) for n in read})
        steps = [
            (names[n], n.op, [names[source] for source in n.inputs], n.dtype, n.shape, n.attrs)
            for n in computed
        ]
        manifest = {
            "inputs": [names[node] for node in graph.inputs],
            "outputs": [names[output.value] for output in graph.outputs[:wanted]],
            "flags": [names[output.value] for output in graph.outputs[wanted:]],
            "updates": graph.updated,
            "updated": [names[update.value] for update in graph.updates],
            "kernels": [{"name": "toy_graph", "kind": "aicore", "launches": 1}],
            "peak_live_bytes": None,
        }
        program = json.dumps(steps, default=dataclasses.asdict).encode()
        return Artifact(manifest, {"program": program, "weights": weights.getvalue()})

    def load(self, artifact):
        return ToyExecutable(artifact)


class ToyExecutable:
    def __init__(self, artifact):
        self.manifest, self.steps = artifact.manifest, json.loads(bytes(artifact.files["program"]))
        self.weights = dict(np.load(io.BytesIO(artifact.files["weights"])))

    def workspace_bytes(self, sizes):
        return 0

    @np.errstate(all="ignore")
    def __call__(self, inputs, outputs, sizes):
        arrays = (tensor.detach().numpy().copy() for tensor in inputs)
        values = self.weights | dict(zip(self.manifest["inputs"], arrays, strict=True))
        plain, shaped = NUMBERS | FLOATS | BOOLEANS, MOVES | LAYERS
        for name, op, sources, dtype, shape, attrs in self.steps:
            operands = [values[source] for source in sources]
            value = plain[op](*operands) if op in plain else shaped[op](shape, *operands, **attrs)
            values[name] = np.asarray(value, NUMPY_TYPES[dtype])
        if any(values[name].any() for name in self.manifest["flags"]):
            raise Fault("an index is out of range", IndexError)
        targets = [*outputs, *(inputs[position] for position in self.manifest["updates"])]
        names = self.manifest["outputs"] + self.manifest["updated"]
        for tensor, name in zip(targets, names, strict=True):
            tensor.detach().copy_(torch.from_numpy(values[name].copy()))
