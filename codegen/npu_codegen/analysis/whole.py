"""Which float nodes hold only whole numbers."""

from npu_codegen.analysis.constants import compact, value_of
from npu_codegen.ir.dtypes import FLOATS
from npu_codegen.ir.graph import Node
from npu_codegen.ir.ops import SELECTIONS


def inputs_to_be_whole(node: Node) -> set[Node] | None:
    """`node` holds whole numbers if these float inputs do. None if that can't be shown."""
    found, seen, pending = set(), set(), [node]
    while pending:
        if (last := pending.pop()) in seen or last.dtype not in FLOATS:
            continue
        seen.add(last)
        if last.op == "input":
            found.add(last)
        elif last.op in ("constant", "full"):
            if (compact(value_of(last)) % 1).any():
                return None
        elif last.op in SELECTIONS or last.op in ("add", "sub", "mul", "neg", "abs"):
            pending += last.inputs
        else:
            return None
    return found


def is_whole(node: Node) -> bool:
    return inputs_to_be_whole(node) == set()
