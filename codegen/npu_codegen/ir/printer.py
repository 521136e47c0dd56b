"""A Graph as text."""

from npu_codegen.ir.graph import Graph


def format_graph(graph: Graph, origins: bool = False) -> str:
    """`origins` adds names and source lines. The cache keys on the text without them."""
    names = {node: f"%{index}" for index, node in enumerate(graph.nodes)}
    lines = [f"graph({', '.join(names[node] for node in graph.inputs)}) sizes {graph.symbols}"]
    for node in graph.nodes:
        operands = [names[source] for source in node.inputs]
        operands += [f"{name}={value!r}" for name, value in node.attrs.items()]
        held = f" in {node.compute_type}" if node.compute_type is not node.dtype else ""
        line = f"  {names[node]}: {node.type}{held} = {node.op}({', '.join(operands)})"
        if origins and node.name:
            line += f"  # {node.name}"
        elif origins and node.origin:
            line += f"  # {node.origin.op} at {node.origin.source}"
        lines.append(line)
    lines += [f"  output {names[out.value]} strides={out.strides}" for out in graph.outputs]
    lines += [f"  update {names[up.target]} = {names[up.value]}" for up in graph.updates]
    return "\n".join(lines) + "\n"
