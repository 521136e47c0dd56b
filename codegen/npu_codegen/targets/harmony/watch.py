"""What a call's values must satisfy. One file serves the NPU, which computes in float16, and the
CPU, which computes in float32 and takes the calls that fail a check."""

import math
from dataclasses import dataclass, replace

from npu_codegen.analysis.constants import find_constants, scalar_of
from npu_codegen.analysis.intervals import Bounds, bounds_of, constant_bounds
from npu_codegen.ir import ops
from npu_codegen.ir.dtypes import FLOATS, INTEGERS, DType
from npu_codegen.ir.graph import Graph, Node, users_of
from npu_codegen.ir.half import LARGEST_HALF, LARGEST_WHOLE, SMALLEST_NORMAL
from npu_codegen.passes.cancellation import cancellation_demands
from npu_codegen.passes.legalize.integers import LARGEST_INT, overflowing
from npu_codegen.passes.underflow import underflow_demands

FOR_CPU, BAD_INDEX, DECLINED = 0, 4, 6  # the last two are of NpuStatus
WHOLE = LARGEST_WHOLE - 1  # float16 rounds 2,049 to 2,048
ALLOWED = 2**14  # for what is measured, so that a few sums of such values need no measuring
FINITE = 1e37  # the runtime's exponential stops short of infinity
OUT_OF_RANGE = "a value is too large or too small for float16"
PASSING = ops.VIEWS | {"add", "where", "cast", "concat"}
SCALING = {"mul", "div", "matmul", "convolution"}


@dataclass(frozen=True)
class Check:
    node: Node
    low: float
    high: float
    reason: str
    status: int = FOR_CPU
    floor: float = 0  # for its largest magnitude
    zero_passes: bool = True  # whether a tensor of zeros is spared the floor


def masks_of(graph: Graph) -> set[Node]:
    """The values that only meet larger ones, in a softmax or a maximum, so that -65,504 will do."""
    users, results, masks = users_of(graph), set(graph.results), set[Node]()
    for node in (node for node in reversed(graph.nodes) if node not in results):
        if all(_hides(user, masks) for user in users[node]):
            masks.add(node)
    return masks


def _hides(node: Node, masks: set[Node]) -> bool:
    is_last = node.op == "softmax" or node.attrs.get("kind") == "maximum"
    return is_last or (node.op in PASSING and node in masks)


def refusals(graph: Graph) -> dict[Node, str]:
    constants, masks, found = find_constants(graph), masks_of(graph), {}
    for node in (node for node in graph.nodes if node not in constants):
        for source in constants.intersection(node.inputs):
            bounds = constant_bounds(source)
            is_mask = _hides(node, masks) and bounds.high <= ALLOWED
            is_limit = node.op in {*ops.COMPARISONS, "maximum", "minimum"}
            if source.dtype not in FLOATS:
                if bounds.largest > LARGEST_INT:
                    found[node] = "a constant is beyond int32's range"
            elif not (bounds.largest <= LARGEST_HALF or is_mask or is_limit):
                found[node] = "a weight or constant is beyond float16's range"
            elif 0 < bounds.largest < SMALLEST_NORMAL and node.op in SCALING:
                found[node] = "a weight or constant is too small for float16"
    return found or dict.fromkeys(overflowing(graph), "its integers may overflow")


def watch(graph: Graph) -> list[Check]:
    """An NPU may hide an overflow, so all is measured that bounds from the weights can't prove."""
    constants, masks, users = find_constants(graph), masks_of(graph), users_of(graph)
    bounds = {x: Bounds(0, 1) if x.dtype is DType.bool else Bounds() for x in graph.nodes}
    read = {x for node in graph.nodes if node not in constants for x in node.inputs}
    bounds |= {x: constant_bounds(x) for x in read & constants}
    checks: list[Check] = []

    def require(x: Node, low: float, high: float, reason: str, status: int = FOR_CPU) -> None:
        known = bounds.get(x, bounds[node.inputs[0]] if x.op == "reduce" else Bounds())
        if not low <= known.low <= known.high <= high:
            x.origin = x.origin or node.origin
            checks.append(Check(x, low, high, reason, status))

    for node in (n for n in graph.nodes if n not in constants and n.dtype in FLOATS):
        is_known = node.inputs and "integers" not in node.attrs
        own = bounds_of(node, [bounds[x] for x in node.inputs]) if is_known else Bounds()
        is_whole_power = node.op == "pow" and (scalar_of(node.inputs[1]) or 0.5) % 1 == 0
        match node.op, node.inputs:
            case "softmax" | "log_softmax", (x,):
                peaks = ops.reduce(x, "maximum", node.attrs["axes"])
                require(peaks, -512, 512, "a softmax has a row that is masked whole, or far from 0")
            case "div", (_, x) if bounds[x].smallest < SMALLEST_NORMAL:
                size = ops.pointwise("abs", ops.unexpanded(x))
                require(size, SMALLEST_NORMAL, math.inf, "a divisor is too small for float16")
                require(size, 1 / FINITE, math.inf, "a divisor is 0", DECLINED)
            case "log" | "log2" | "log10" | "sqrt" | "pow", (x, *_) if not is_whole_power:
                require(x, SMALLEST_NORMAL, math.inf, "an operand is too small for float16")
                require(x, 0, math.inf, "a root or a logarithm has a negative operand", DECLINED)
            case "log1p", (x,):
                require(x, -0.9, math.inf, "an operand is too near -1 for float16")
            case "sin" | "cos", (x,):
                require(x, -32, 32, "float16 can't resolve large angles")
            case "layer_norm" | "rms_norm", (x, *_):
                checks.append(Check(x, -ALLOWED, ALLOWED, OUT_OF_RANGE, floor=SMALLEST_NORMAL))
            case "cast", (x,) if x.dtype in INTEGERS:
                require(node, -WHOLE, WHOLE, "float16 would round an integer")
                own = Bounds(-WHOLE, WHOLE)
        low = -math.inf if node in masks else -ALLOWED
        if not (own.high <= LARGEST_HALF and (own.low >= -LARGEST_HALF or node in masks)):
            is_tested = {user.op for user in users[node]} == {"eq"}  # for rows that are all -inf
            lowest = -math.inf if node in masks or is_tested else -FINITE
            checks.append(Check(node, low, ALLOWED, OUT_OF_RANGE, floor=SMALLEST_NORMAL))
            checks.append(Check(node, lowest, FINITE, "a value is NaN or infinite", DECLINED))
            own = replace(own, low=max(own.low, low), high=min(own.high, ALLOWED))
        bounds[node] = own
    for d in underflow_demands(graph, strict=True).demands + cancellation_demands(graph, True):
        d.node.origin = d.node.origin or d.origin
        zero_passes = d.zero_with is None or d.node in masks
        checks.append(Check(d.node, d.low, d.high, d.reason, FOR_CPU, d.floor, zero_passes))
    return checks
