"""A method's inputs and outputs, as the C interface lists them."""

import math
from dataclasses import dataclass, replace

import torch

from npu_codegen.formats.cpp import braces, string_literal
from torch_npu_backend._deploy.steps import arguments_of, is_output
from torch_npu_backend._deploy.values import number_type, require_rank, type_code
from torch_npu_backend._run import structure
from torch_npu_backend._run.arguments import Signature
from torch_npu_backend._run.expressions import Call, Expr, Ref, function_name
from torch_npu_backend._run.manifest import Method, Trace
from torch_npu_backend._run.plan import Launch, Plan, Size


@dataclass(frozen=True)
class Port:
    name: str
    dtype: torch.dtype
    shape: list[Expr]  # with None for an output's size that depends on the call in an unknown way
    written: bool = False
    rank_varies: bool = False

    def info_code(self) -> str:
        require_rank(len(self.shape))
        shape = [size if isinstance(size, int) else -1 for size in self.shape]
        rank = -1 if self.rank_varies else len(shape)
        nbytes = -1 if -1 in (rank, *shape) else math.prod(shape) * self.dtype.itemsize
        fields = type_code(self.dtype), rank, braces(*shape), nbytes, self.written
        return braces(string_literal(self.name), *fields)


def input_ports(signature: Signature) -> dict[int, Port]:
    """By position in the signature, and in the order of the model's parameters. A dynamic int is a
    tensor of no axes. Other arguments keep the example's values, and are left out."""
    order = list(dict.fromkeys([*signature.positional, *signature.arguments]))
    trees = signature.arguments.items()
    ranks = [order.index(name) for name, tree in trees for _ in structure.leaf_names(tree, name)]
    ports = {}
    for position in sorted(range(len(ranks)), key=ranks.__getitem__):
        entry = signature.inputs[position]
        if spec := entry.tensor:
            ports[position] = Port(entry.label, spec.dtype, spec.shape, entry.written)
        elif entry.is_size:
            ports[position] = Port(entry.label, torch.int64, [])
    return ports


def output_ports(method: Method) -> list[Port]:
    general = method.general
    traces = [v.trace for v in method.variants if v.trace and has_same_outputs(general, v.trace)]
    found = (_outputs(b.plan, t.signature) for t in (general, *traces) for b in t.buckets)
    return [_merged(*ports) for ports in zip(*found, strict=True)]


def has_same_outputs(*traces: Trace) -> bool:
    found = (_outputs(trace.buckets[0].plan, trace.signature) for trace in traces)
    return len({tuple(port.dtype for port in ports) for ports in found}) == 1


def _merged(first: Port, *others: Port) -> Port:
    """One output, as each plan gives it."""
    if any(port.rank_varies or len(port.shape) != len(first.shape) for port in (first, *others)):
        return replace(first, shape=[], rank_varies=True)
    shape = [
        None
        if isinstance(size, int) and any(other.shape[axis] != size for other in others)
        else size
        for axis, size in enumerate(first.shape)
    ]
    return replace(first, shape=shape)


def _outputs(plan: Plan, signature: Signature) -> list[Port]:
    known: dict[str, tuple[torch.dtype, list[Expr] | None]]  # with no shape if the rank varies
    known = {name: (weight.dtype, weight.shape) for name, weight in plan.weights.items()}
    for entry in signature.inputs:
        spec = entry.tensor
        known[entry.name] = (spec.dtype, spec.shape) if spec else (number_type(entry.value), [])
    known |= {name: (torch.int64, []) for name in signature.symbols}
    for step in plan.steps:
        if isinstance(step, Launch):
            known |= {name: (spec.dtype, spec.shape) for name, spec in step.outputs.items()}
        elif isinstance(step, Size):
            known[step.name] = number_type(step.value), []
        elif "self" in (given := arguments_of(step.value)):
            dtype, shape = known[given["self"].name]
            known[step.name] = dtype, None if shape is None else _shape_after(step.value, [*shape])
        else:
            known[step.name] = given["dtype"] or torch.float32, []
    ports = []
    names = structure.leaf_names(signature.result, "result")
    for name, result in zip(names, plan.results, strict=True):
        if is_output(result):
            dtype, shape = (
                known[result.name] if isinstance(result, Ref) else (number_type(result), [])
            )
            ports.append(Port(name, dtype, shape or [], False, shape is None))
    return ports


def _shape_after(call: Call, shape: list[Expr]) -> list[Expr] | None:
    """Of a view or a copy. A size that would take arithmetic on symbols is None."""
    given = arguments_of(call)
    match str(function_name(call.function)).split(".")[1]:
        case "view" | "_unsafe_view":
            sizes = given["size"]
            is_fixed = all(isinstance(size, int) for size in (*shape, *sizes)) and 0 not in sizes
            rest = math.prod(shape) // -math.prod(sizes) if is_fixed else None
            return [rest if size == -1 else size for size in sizes]
        case "expand":
            sizes = given["size"]
            return [shape[at - len(sizes)] if n == -1 else n for at, n in enumerate(sizes)]
        case "permute":
            return [shape[axis] for axis in given["dims"]]
        case "t":
            return shape[::-1]
        case "transpose" if shape:
            first, second = given["dim0"], given["dim1"]
            shape[first], shape[second] = shape[second], shape[first]
        case "squeeze" if shape:
            listed = given["dim"] if isinstance(given["dim"], list) else [given["dim"]]
            axes = [axis % len(shape) for axis in listed]
            if not all(isinstance(shape[axis], int) for axis in axes):
                return None
            return [size for axis, size in enumerate(shape) if size != 1 or axis not in axes]
        case "unsqueeze":
            shape.insert(given["dim"] % (len(shape) + 1), 1)
        case "select":
            del shape[given["dim"]]
        case "diagonal":
            axes = [given[name] % len(shape) for name in ("dim1", "dim2")]
            return [*(size for axis, size in enumerate(shape) if axis not in axes), None]
        case "unfold":
            if shape:
                shape[given["dimension"]] = None
            shape.append(given["size"])
        case "slice":
            size, ends = shape[given["dim"]], [given[name] for name in ("start", "end", "step")]
            is_fixed = isinstance(size, int) and all(isinstance(end, int | None) for end in ends)
            shape[given["dim"]] = len(range(size)[slice(*ends)]) if is_fixed else None
    return shape
