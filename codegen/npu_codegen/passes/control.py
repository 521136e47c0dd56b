"""Control flow as labels, jumps and switches around the kernels of its subgraphs."""

from collections.abc import Callable, Sequence

from npu_codegen.ir.dtypes import DType
from npu_codegen.ir.graph import Graph, Node, TensorType
from npu_codegen.ir.kernels import Kernel, View
from npu_codegen.ir.loops import load
from npu_codegen.passes.values import Values, temporary

LowerNodes = Callable[[Values, Graph], None]


def lower_control(values: Values, node: Node, results: list[Node], lower: LowerNodes) -> None:
    first, second = node.attrs["graphs"]
    start, end = 2 * node.serial, 2 * node.serial + 1  # labels
    # Stored now: a value first stored inside a branch would be missing when that is not taken.
    operands = [values.view(source) for source in node.inputs]
    joined = [temporary(value.type) for value in second.results]

    def control(op: str, label: int, *condition: View) -> None:
        origins = [node.origin] if node.origin else []
        kernel = Kernel(op, operands=list(condition), attrs={"label": label}, origins=origins)
        values.kernels.append(kernel)

    def switch(condition: Node, label: int) -> None:
        flag = temporary(TensorType(DType.bool, ()))
        values.write(condition, flag)
        control("switch", label, flag)

    def run(graph: Graph, arguments: Sequence[View]) -> None:
        for parameter, view in zip(graph.inputs, arguments, strict=True):
            values.define(parameter, load(view.buffer, view.address))
        lower(values, graph)

    if node.op == "cond":
        switch(node.inputs[0], start)
        run(first, operands[1:])
        values.overwrite(list(zip(first.results, joined, strict=True)))
        control("jump", end)
        control("label", start)
        run(second, operands[1:])
        values.overwrite(list(zip(second.results, joined, strict=True)))
    else:
        values.overwrite(list(zip(node.inputs, joined, strict=False)))
        carried = joined + operands[len(joined) :]
        control("label", start)
        run(first, carried)
        switch(first.results[0], end)
        run(second, carried)
        values.overwrite(list(zip(second.results, joined, strict=True)))
        control("jump", start)
    control("label", end)
    for result in results:
        view = joined[result.attrs["index"]]
        values.define(result, load(view.buffer, view.address))
