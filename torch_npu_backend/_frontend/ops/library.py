"""Any functional ATen op as a call of ATen's own kernel, if the bridge can carry its arguments."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from npu_codegen.errors import Unsupported
from npu_codegen.ir.composites import Argument, library_call
from npu_codegen.ir.graph import Node, TensorType
from torch_npu_backend._base.torch_private import OpOverload
from torch_npu_backend._frontend.nodes import DTYPES, TORCH_DTYPES

# These say where and how to lay out a result, which is copied to its planned place anyway.
PLACEMENT_TYPES = ("Layout", "Device", "MemoryFormat")


def call_library(
    op: OpOverload,
    arguments: Sequence[Any],
    results: Sequence[TensorType | None],
    orders: Mapping[Node, tuple[int, ...] | None] | None = None,
) -> list[Node | None]:
    """`orders` gives inputs the layouts that they were traced with. Some kernels assume one, since
    their caller made it so, and random ones draw in the order of memory."""
    schema = op._schema
    if op.namespace != "aten":
        raise Unsupported("it is not an ATen op")
    if schema.is_mutable or op.is_view or "as_strided" in schema.name:
        raise Unsupported("it works on its argument's own memory")
    if not schema.returns or any(str(result.type) != "Tensor" for result in schema.returns):
        raise Unsupported("it has no lowering, and its results are not plain tensors")
    inputs: list[Node] = []

    def encode(type: Any, value: Any) -> Argument:
        name = str(type)
        if isinstance(type, torch.OptionalType):
            if value is None or str(type.getElementType()) in PLACEMENT_TYPES:
                return Argument("none")
            return Argument("some", encode(type.getElementType(), value))
        if isinstance(type, torch.ListType):
            items = value if isinstance(value, list | tuple) else [value]
            return Argument("list", tuple(encode(type.getElementType(), item) for item in items))
        if name == "Tensor" and isinstance(value, Node):
            inputs.append(value)
            return Argument("tensor", len(inputs) - 1)
        if name == "ScalarType" and isinstance(value, int):  # a schema's default, as its number
            return Argument("int", value)
        if name in ("int", "SymInt", "float", "bool") and not isinstance(value, Node):
            return Argument("int" if name == "SymInt" else name, value)
        if name == "str":
            return Argument("string", value)
        if name == "ScalarType" and value in DTYPES:
            return Argument("dtype", DTYPES[value])
        kind = "Scalar" if name in ("number", "Tensor") else name
        raise Unsupported(f"it has no lowering, and the ATen bridge can't pass a {kind} argument")

    pairs = zip(schema.arguments, arguments, strict=True)
    encoded = [encode(argument.real_type, value) for argument, value in pairs]
    if torch.Tag.pointwise in op.tags and inputs and all(0 in x.shape for x in inputs):
        _try_on_empty_tensors(op, arguments)
    random = torch.Tag.nondeterministic_seeded in op.tags
    laid = [(orders or {}).get(source) for source in inputs]
    return library_call(schema.name, schema.overload_name, encoded, inputs, laid, results, random)


def _try_on_empty_tensors(op: OpOverload, arguments: Sequence[Any]) -> None:
    """A call with an empty result may be simplified away, and with it ATen's check of dtypes."""
    given = {
        parameter.name: (
            torch.empty(0, dtype=TORCH_DTYPES[x.dtype], device="cpu") if isinstance(x, Node) else x
        )
        for parameter, x in zip(op._schema.arguments, arguments, strict=True)
    }
    try:
        op(**given)
    except (RuntimeError, TypeError) as error:
        raise Unsupported(f"eager refuses it: {error}") from None
