"""Which values are worth storing, because inlining them would compute them more than once."""

from npu_codegen.ir.graph import Graph, Node, users_of
from npu_codegen.ir.ops import POINTWISE, VIEWS


def shared_nodes(graph: Graph) -> set[Node]:
    """Nodes that several kernels would read, or that one would read repeatedly.

    A value used twice within one chain of pointwise ops, as in x * sigmoid(x), is not shared.
    """
    users, results = users_of(graph), set(graph.results)
    shared: set[Node] = set()
    reader: dict[Node, Node | None] = {}  # the end of the pointwise chain; None is the caller
    for node in reversed(graph.nodes):
        readers = {
            reader[user] if user.op in POINTWISE and user not in shared else user
            for user in users[node]
        }
        if node in results:
            readers.add(None)
        if len(readers) > 1 or any(_repeats(user, node, shared) for user in users[node]):
            shared.add(node)
        else:
            reader[node] = next(iter(readers), None)
    return shared


def _repeats(user: Node, node: Node, shared: set[Node]) -> bool:
    if user.op in VIEWS and user in shared:
        return True
    # What is broadcast along the last axis is computed outside the innermost loop, which is cheap.
    return user.op == "expand" and node.shape[-1] == user.shape[-1]
