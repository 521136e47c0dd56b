"""Which float nodes hold only whole numbers."""

import numpy as np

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
            if _has_fractions(compact(value_of(last))):
                return None
        elif last.op in SELECTIONS or last.op in ("add", "sub", "mul", "neg", "abs"):
            pending += last.inputs
        else:
            return None
    return found


def _has_fractions(values: np.ndarray) -> bool:
    """An infinity counts as one. A few numbers of a large weight mostly tell."""
    with np.errstate(invalid="ignore"):
        return bool((values.flat[:: values.size // 64 + 1] % 1).any() or (values % 1).any())


def is_whole(node: Node) -> bool:
    return inputs_to_be_whole(node) == set()
