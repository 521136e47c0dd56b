"""Device-independent rewrites of a Graph. None may change a NaN, an infinity or a signed zero."""

from collections.abc import Callable, Hashable

from npu_codegen.ir import composites, ops
from npu_codegen.ir.dtypes import FLOATS, Number
from npu_codegen.ir.graph import Graph, Node, rewrite
from npu_codegen.ir.sizes import product
from npu_codegen.ir.verifier import verify_wiring
from npu_codegen.passes import quantized


def simplify(graph: Graph) -> Graph:
    seen: dict[Hashable, Node] = {}

    def simplify_node(node: Node) -> Node:
        for rule in RULES:
            node = rule(node) or node
        if node.op == "input" or node.attrs.get("random"):
            return node
        # By repr, since 0.0 == -0.0 and 1 == True.
        key = node.op, node.inputs, node.type, node.computed_in, repr(node.attrs)
        return seen.setdefault(key, node)

    graph = rewrite(graph, simplify_node)
    verify_wiring(graph)
    return graph


def simplify_subgraphs(node: Node) -> Node | None:
    if "graphs" not in node.attrs:
        return None
    graphs = tuple(map(simplify, node.attrs["graphs"]))
    return Node(node.op, node.inputs, node.type, node.attrs | {"graphs": graphs})


def drop_empty(node: Node) -> Node | None:
    """No device is asked to compute, or to reduce, a tensor without elements."""
    if node.op == "result" and node.inputs[0].op == "library":
        return None  # ATen checks its arguments even then
    if 0 in node.shape and node.op not in ("input", "full"):
        return ops.full(node.shape, 0, node.dtype)
    if node.op == "reduce" and 0 in node.inputs[0].shape:
        return ops.full(node.shape, ops.identity_of(node.attrs["kind"], node.dtype), node.dtype)
    if node.op in ("matmul", "convolution") and 0 in node.inputs[0].shape:
        return ops.full(node.shape, 0, node.dtype)
    return None


def fold_view_of_full(node: Node) -> Node | None:
    if node.op in ops.VIEWS and node.inputs[0].op == "full":
        return Node("full", (), node.type, node.inputs[0].attrs)
    return None


def drop_identity(node: Node) -> Node | None:
    if node.op in ("mul", "div") and number_in(node.inputs[1]) == 1:
        return node.inputs[0]
    # Not for floats: -0.0 + 0.0 is 0.0.
    if node.op in ("add", "sub") and node.dtype not in FLOATS and number_in(node.inputs[1]) == 0:
        return node.inputs[0]
    return None


def find_rms_norm(node: Node) -> Node | None:
    """x * rsqrt(mean(x * x) + eps), as models spell it out."""
    if node.op != "mul":
        return None
    for x, scale in (node.inputs, node.inputs[::-1]):
        match _spine(scale, 7):
            case [expand, inverse, root, shifted, mean, total, square] if (
                [n.op for n in (expand, inverse, root, shifted, mean, total, square)]
                == ["expand", "div", "sqrt", "add", "div", "reduce", "mul"]
                and square.inputs == (x, x)
                and total.attrs["kind"] == "sum"
                and number_in(inverse.inputs[0]) == 1
                and mean.inputs[1].op == "full"
                and mean.inputs[1].attrs["value"]
                == product(x.shape[axis] for axis in total.attrs["axes"])
                and (eps := number_in(shifted.inputs[1])) is not None
            ):
                return composites.rms_norm(x, total.attrs["axes"], eps)
    return None


def share_repeated_heads(node: Node) -> Node | None:
    """Attention reads grouped keys and values in place, so models need not repeat them."""
    if node.op != "attention":
        return None
    query, key, value, *mask = node.inputs
    shared_key, shared_value = _before_repeat(key), _before_repeat(value)
    if shared_key and shared_value and shared_key.shape[1] == shared_value.shape[1]:
        return Node(node.op, (query, shared_key, shared_value, *mask), node.type, node.attrs)
    return None


def _before_repeat(heads: Node) -> Node | None:
    if heads.op == "cast":  # attention widens halves
        shared = _before_repeat(heads.inputs[0])
        return shared and ops.cast(shared, heads.dtype)
    if heads.op != "reshape" or heads.inputs[0].op != "expand" or heads.inputs[0].rank != 5:
        return None
    repeated = heads.inputs[0]
    batch, groups, repeats, *rest = repeated.shape
    if repeated.inputs[0].shape != (batch, groups, 1, *rest):
        return None
    if heads.shape != (batch, product((groups, repeats)), *rest):
        return None
    return ops.reshape(repeated.inputs[0], (batch, groups, *rest))


def _spine(node: Node, length: int) -> list[Node]:
    """`node`, its first input that is not a number, that one's, and so on."""
    spine = [node]
    while len(spine) < length and (sources := [x for x in spine[-1].inputs if x.op != "full"]):
        spine.append(sources[0])
    return spine


def number_in(node: Node) -> Number | None:
    value = node.attrs["value"] if node.op == "full" else None
    return value if isinstance(value, Number) else None


RULES: list[Callable[[Node], Node | None]] = [
    simplify_subgraphs,
    drop_empty,
    fold_view_of_full,
    drop_identity,
    find_rms_norm,
    share_repeated_heads,
    *quantized.RULES,
]
