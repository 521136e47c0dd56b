"""The NPU's own GELU and softmax, which cost a fraction of the careful forms and err more.

Each is used only where it pays, and only until a program's trial or watch speaks against it.
"""

from npu_codegen.analysis.constants import is_constant
from npu_codegen.ir.graph import Graph, Node, rebuild, users_of
from npu_codegen.ir.integer_weights import weight_read_by
from npu_codegen.targets.hexagon.form import GELU, SHORTCUTS, SOFTMAX

# The watch bounds what the softmax loses. GELU's errors add up from layer to layer, so a program
# that has it must pass its trial within this share of the usual tolerance.
GELU_STRICTNESS = 0.3


def take_softmaxes(graph: Graph) -> Graph:
    """Marks those of attention. The NPU's own rounds its arguments once more, which matters little
    where a product has just rounded them."""
    scores: set[Node] = set()

    def mark(old: Node, copy: Node, _: object) -> Node:
        if old.op == "matmul" and not any(map(is_constant, old.inputs)):
            scores.add(old)
        elif old.op == "softmax":
            return _marked(copy, SOFTMAX) if old.inputs[0] in scores else copy
        elif old.op != "matmul" and not scores.isdisjoint(old.inputs):
            scores.add(old)
        return copy

    return rebuild(graph, mark)


def take_gelus(graph: Graph) -> Graph:
    """Marks those that the matrix unit applies for free, as it writes a layer's result. It can't
    if anything else reads that result, as the watch does where a GELU's tail matters. Only a
    layer may read the GELU, so that each error is one term of a long sum."""
    users, results = users_of(graph), set(graph.results)

    def ends_layer(node: Node) -> bool:
        if len(users[node]) > 1 or node in results:
            return False
        if node.op in ("reshape", "permute", "cast"):
            return ends_layer(node.inputs[0])
        is_linear = node.op == "matmul" and node.rank == 2 and not weight_read_by(node)
        return (is_linear or node.op == "convolution") and is_constant(node.inputs[1])

    def feeds_layers(node: Node) -> bool:
        return node not in results and all(
            user.op in ("matmul", "convolution", "reduce")
            or (user.op in ("reshape", "permute", "cast", "mul", "abs") and feeds_layers(user))
            for user in users[node]
        )

    def mark(old: Node, copy: Node, _: object) -> Node:
        is_free = old.op in ("gelu", "gelu_tanh") and ends_layer(old.inputs[0])
        return _marked(copy, GELU) if is_free and feeds_layers(old) else copy

    return rebuild(graph, mark)


def taken(graph: Graph) -> list[str]:
    found = {node.attrs.get("shortcut") for node in graph.nodes}
    return [name for name in SHORTCUTS if name in found]


def _marked(node: Node, name: str) -> Node:
    return Node(node.op, node.inputs, node.type, node.attrs | {"shortcut": name})
