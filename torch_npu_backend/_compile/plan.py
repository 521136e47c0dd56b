"""A divided graph as data: what `_frontend/stitch.py` makes into a Python function."""

from dataclasses import asdict, dataclass, field

import torch
from torch import fx

from npu_codegen.errors import Unsupported
from torch_npu_backend._base.errors import UnsupportedError
from torch_npu_backend._base.report import PLACES
from torch_npu_backend._compile.keeping import Built, Kept
from torch_npu_backend._compile.pipeline import Division
from torch_npu_backend._frontend import nodes
from torch_npu_backend._frontend.lower import SCALAR_DTYPES, WRITE_INPUT
from torch_npu_backend._frontend.nodes import TORCH_DTYPES, origin_of, value_of
from torch_npu_backend._frontend.partition import Region
from torch_npu_backend._frontend.placement import ON_DEVICE, Place
from torch_npu_backend._frontend.trace import Traced, describe_tensor, input_name
from torch_npu_backend._run.expressions import Json, call, encode, function_name
from torch_npu_backend._run.weights import Store


@dataclass
class Parts:
    """What the plans of a package share."""

    store: Store = field(default_factory=Store)
    programs: dict[Kept, list[int]] = field(default_factory=dict)  # with the example's sizes

    def number(self, built: Built) -> int | None:
        if built.program is None:
            return None
        self.programs.setdefault(built.program, built.example_sizes)
        return list(self.programs).index(built.program)


def describe_plan(division: Division[Built], traced: Traced, parts: Parts) -> Json:
    placement = division.placement
    graph = placement.module.graph
    positions = {node: at for at, node in enumerate(graph.find_nodes(op="placeholder"))}
    known: dict[fx.Node, Json] = {}
    weights: dict[str, Json] = {}
    steps: list[Json] = []

    def outside(node: fx.Node) -> Json:
        """Views and weights are made where they are first needed, so unused ones aren't saved."""
        if node not in known:
            try:
                known[node] = define(node)
            except Unsupported as unsupported:
                origin = origin_of(node)
                raise UnsupportedError(
                    f"{origin.op} at {origin.source} can't be exported: {unsupported}"
                ) from None
        return known[node]

    def define(node: fx.Node) -> Json:
        name = _name(node)
        if placement.places.get(node) is Place.size:
            return encode(value_of(node))
        if node in positions and positions[node] not in traced.weights:
            name = input_name(positions[node])
        elif node in positions:
            return weight(name, *traced.weights[positions[node]])
        elif node.op == "get_attr":
            if not isinstance(constant := nodes.attribute_of(node), torch.Tensor):
                raise Unsupported("it is not a tensor")
            return weight(name, str(node.target), constant)
        elif function := function_name(node.target):
            kwargs = {key: encode(item, outside) for key, item in node.kwargs.items()}
            computed = call(function, *encode(node.args, outside), **kwargs)
            steps.append({"name": name, "compute": computed})
        else:
            raise Unsupported(_why_not(node, placement.reasons.get(node)))
        return {"value": name}

    def weight(name: str, label: str, tensor: torch.Tensor) -> Json:
        """A file holds memory, and a tensor may show the conjugate or the negative of that."""
        value = {"value": name}
        if tensor.is_conj():
            tensor, value = tensor.conj(), call("aten._conj.default", value)
        if tensor.is_neg():
            tensor, value = torch._neg_view(tensor), call("aten._neg_view.default", value)
        weights[name] = parts.store.add(label, tensor)
        return value

    def region_input(node: fx.Node) -> Json:
        value = value_of(node)
        if dtype := SCALAR_DTYPES.get(type(value)):
            kind = {"dtype": encode(TORCH_DTYPES[dtype]), "device": encode(torch.device("cpu"))}
            return {"value": call("aten.scalar_tensor.default", outside(node), **kind)}
        trusted = node in positions or placement.places.get(node) in ON_DEVICE
        return {"value": outside(node)} | ({} if trusted else describe_tensor(value))

    def in_pytorch(region: Region) -> Json:
        """The region as steps, for a machine that can't build its program."""
        outer, first = dict(known), len(steps)
        try:
            for node in region.nodes:
                outside(node)
            return {"in_pytorch": steps[first:]}
        except UnsupportedError:  # it holds a custom kernel or control flow
            return {}
        finally:
            del steps[first:]
            known.clear()
            known.update(outer)

    for step in division.steps:
        if isinstance(step, fx.Node):
            outside(step)
            continue
        launch = {
            "program": parts.number(division.built[step]),
            "source": _source(step),
            "sizes": encode(division.built[step].sizes),
            "inputs": list(map(region_input, step.inputs)),
            "outputs": [{"name": _name(n), **describe_tensor(value_of(n))} for n in step.outputs],
        }
        is_cpu_part = not any(placement.places.get(node) in ON_DEVICE for node in step.nodes)
        steps.append(launch | (in_pytorch(step) if is_cpu_part else {}))
        known |= {node: {"value": _name(node)} for node in step.outputs}
        known |= {n: known[n.all_input_nodes[0]] for n in step.nodes if n.target is WRITE_INPUT}
    results, counts = encode(graph.output_node().args[0], outside), placement.counts()
    return {
        "weights": weights,
        "steps": steps,
        "results": results,
        "regions": division.regions,
        "ops": {place: counts[place] for place in PLACES},
        "fallbacks": list(map(asdict, division.fallbacks)),
    }


def _name(node: fx.Node) -> str:
    return f"%{node.name}"  # apart from the inputs and the symbols


def _source(region: Region) -> str:
    sources = (origin_of(node).source for node in region.nodes)
    return next((source for source in sources if source != "unknown"), "unknown")


def _why_not(node: fx.Node, reason: str | None) -> str:
    left = f"it leaves the device ({reason}), and " if reason else ""
    remedy = (
        ". Give it a kernel with npu.custom_kernel"
        if isinstance(node.target, torch._ops.OpOverload)
        else ""
    )
    return f"{left}a package can call only ATen's ops between its programs{remedy}"
