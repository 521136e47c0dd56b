"""Why a Target can't run a node, in words for the user."""

from npu_codegen.ir.graph import Node, ancestors
from npu_codegen.ir.opset import OpSet, op_of
from npu_codegen.passes.legalize.formulas import is_lacking, spell_out
from npu_codegen.targets.target import Target

REASONS = {
    "library": "the NPU has no such op",
    "custom": "its kernel is for the CPU",
    "cond": "the NPU has no control flow",
    "while": "the NPU has no control flow",
    "product": "the NPU has no product over an axis",
    "scatter_add": "the NPU can't accumulate at repeated indices",
    "dilated_pool": "the NPU has no dilated pooling",
    "later_result": "the NPU can't give one of its results",
}


def refusal(target: Target, node: Node) -> str | None:
    if target.max_rank and node.rank > target.max_rank:
        return f"the NPU has no tensors of over {target.max_rank} axes"
    for limit in target.limits:
        if node.op == limit.op and any(value > limit.most for value in limit.values(node)):
            return f"the NPU's {limit.op} takes no {limit.setting} over {limit.most:,}"
    return _op_refusal(target.ops, node) if target.ops else None


def _op_refusal(opset: OpSet, node: Node) -> str | None:
    if 0 in node.shape:
        return "a tensor is empty"
    parts = ancestors([spell_out(node, opset)], node.inputs)
    if not any(is_lacking(part, opset) for part in parts):
        return None
    op, dtype = op_of(node)
    if op in REASONS:
        return REASONS[op]
    if op == "cast" or dtype not in opset.dtypes:
        return f"the NPU has no {dtype}"
    return f"the NPU has no {op} of {dtype}"
