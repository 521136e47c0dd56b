"""What this target's passes add to the IR."""

from collections.abc import Mapping
from typing import Any

from npu_codegen.ir.graph import Node
from npu_codegen.ir.schemas import Types, require, schema
from npu_codegen.targets.ascend.signatures import SIGNATURES


@schema("aclnn")
def _aclnn(
    node: Node, *inputs: Node, name: str, settings: Mapping[str, Any], types: Types
) -> Types:
    """A call of Huawei's library."""
    require(name in SIGNATURES, f"the library has no {name}")
    parameters = list(SIGNATURES[name].parameters)
    fits = len(inputs) + len(types) + len(settings) == len(parameters)
    require(fits and settings.keys() <= set(parameters), f"{name} takes {parameters}")
    return types
