"""What this target's passes add to the IR."""

from collections.abc import Mapping
from typing import Any

from npu_codegen.ir.graph import Node, TensorType
from npu_codegen.ir.schemas import Types, require, schema
from npu_codegen.targets.ascend.signatures import SIGNATURES


@schema("aclnn")
def _aclnn(
    node: Node,
    *inputs: Node,
    name: str,
    settings: Mapping[str, Any],
    types: Types,
    orders: Any = None,
) -> Types:
    """A call of Huawei's library."""
    require(name in SIGNATURES, f"the library has no {name}")
    parameters = list(SIGNATURES[name].parameters)
    fits = len(inputs) + len(types) + len(settings) == len(parameters)
    require(fits and settings.keys() <= set(parameters), f"{name} takes {parameters}")
    return types


@schema("aclnn_in_place")
def _in_place(
    node: Node, target: Node, *operands: Node, name: str, settings: Mapping[str, Any]
) -> TensorType:
    """A call that writes into `target`, a view of an input that nothing else reads."""
    _aclnn(node, *operands, name=name, settings=settings, types=(target.type,))
    return target.type
