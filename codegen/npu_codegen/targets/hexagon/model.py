"""A legalized Graph as an ONNX file, and how to call it."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from npu_codegen.analysis.constants import NUMPY_TYPES, compact, find_constants, value_of
from npu_codegen.formats.onnx import Port, Writer
from npu_codegen.ir.graph import Graph, Node, Origin
from npu_codegen.ir.integer_weights import weight_read_by
from npu_codegen.targets.hexagon import operators, qdq, weight_only
from npu_codegen.targets.hexagon.builder import (
    Builder,
    Narrow,
    Value,
    constant,
    storable,
)
from npu_codegen.targets.hexagon.form import PLAIN, Form
from npu_codegen.targets.hexagon.guarded import GuardedBuilder
from npu_codegen.targets.hexagon.tiles import CHANNELS


@dataclass(frozen=True)
class Rendered:
    inputs: list[Port | None]  # for each of the Graph's; None if nothing reads it
    results: list[Port]  # the Graph's outputs, then its updates
    constants: list[
        str
    ]  # the file of each large one. A tied weight's is listed for each form of it
    origins: dict[str, Origin | None]  # by the name of each ONNX node


def _narrow(array: np.ndarray) -> np.ndarray:
    return array.astype(np.float16)


def render(graph: Graph, path: Path, narrow: Narrow = _narrow, form: Form = PLAIN) -> Rendered:
    """Write the model to `path`, and its weights to files beside it."""
    inputs = [_port(f"input_{index}", node) for index, node in enumerate(graph.inputs)]
    results = [_result(f"result_{index}", node) for index, node in enumerate(graph.results)]
    writer, halves = Writer(path), {port.name for port in inputs if port.dtype == "float16"}
    builder = (
        GuardedBuilder(writer, narrow, halves)
        if form.guarded
        else Builder(writer, narrow, form.tiled)
    )
    for port, value in zip(results, _emit(builder, writer, graph, inputs), strict=True):
        writer.output(builder.name(value.reshape(port.shape)), port)
    read = [port if port.name in writer.read else None for port in inputs]
    writer.save([port for port in read if port], results)
    return Rendered(read, results, writer.files, writer.origins)


def _emit(builder: Builder, writer: Writer, graph: Graph, inputs: list[Port]) -> list[Value]:
    constants = find_constants(graph)
    has_integer_layers = any(node.op == "integer_layer" for node in graph.nodes)
    values = {
        node: Value(port.name, port.shape, node.shape)
        for node, port in zip(graph.inputs, inputs, strict=True)
    }

    def read(node: Node) -> Value:
        if node not in values:
            values[node] = constant(compact(value_of(node)), NUMPY_TYPES[node.compute_type])
        return values[node]

    def read_dense(node: Node) -> Value:
        return operators.dense(builder, read(node), node.shape)

    for node in graph.nodes:
        if node in constants or node.op == "input":
            continue
        writer.origin = node.origin
        if weight := weight_read_by(node):
            values[node] = weight_only.emit(builder, node, weight, read_dense, has_integer_layers)
        elif node.op in qdq.OPERATORS:
            values[node] = qdq.OPERATORS[node.op](builder, node, read_dense(node.inputs[0]))
        elif node.op in operators.BROADCASTING:
            values[node] = operators.BROADCASTING[node.op](builder, node, *map(read, node.inputs))
        else:
            values[node] = operators.DENSE[node.op](builder, node, *map(read_dense, node.inputs))
    return [read_dense(node) for node in graph.results]


def _port(name: str, node: Node) -> Port:
    return Port(name, np.dtype(NUMPY_TYPES[node.compute_type]).name, storable(node.shape))


def _result(name: str, node: Node) -> Port:
    """The NPU hands over each row by itself, so a tensor of short rows leaves it as one."""
    port = _port(name, node)
    return replace(port, shape=(node.numel,)) if port.shape[-1] < CHANNELS else port
