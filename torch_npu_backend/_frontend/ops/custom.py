"""Users' own kernels for their `torch.library` ops."""

import hashlib
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from npu_codegen.errors import Unsupported
from npu_codegen.ir import composites, ops
from npu_codegen.ir.dtypes import DType
from npu_codegen.ir.graph import Node
from torch_npu_backend._base.errors import OptionError, UnsupportedError
from torch_npu_backend._base.torch_private import CustomOpDef, OpOverload, OpOverloadPacket
from torch_npu_backend._frontend.nodes import is_random
from torch_npu_backend._frontend.ops.table import Call

SCALARS = {"int": DType.i64, "SymInt": DType.i64, "float": DType.f64, "bool": DType.bool}
KERNELS: dict[OpOverload, ops.Function] = {}


def custom_kernel(
    op: Any,
    *,
    symbol: str,
    source: str | os.PathLike[str] | None = None,
    library: str | os.PathLike[str] | None = None,
) -> None:
    """Run `op` as a task, in graphs compiled from now on.

    `source` is C++ text or a file of it, and `library` is a shared library. Either defines
    `extern "C" int symbol(const DLTensor* in, DLTensor* out)`, which returns 0 for success.
    """
    overload = _overload(op)
    schema = overload._schema
    if schema.is_mutable or overload.is_view or not schema.returns:
        raise UnsupportedError(f"{overload} must return new tensors, and write to no argument")
    unfit = {str(argument.real_type) for argument in schema.arguments} - {"Tensor", *SCALARS}
    unfit |= {str(result.real_type) for result in schema.returns} - {"Tensor"}
    if unfit:
        raise UnsupportedError(f"a custom kernel can't carry the {min(unfit)} of {schema}")
    if not re.fullmatch(r"[A-Za-z_]\w*", str(symbol), re.ASCII):
        raise OptionError(f"symbol must be the name of a C function, not {symbol!r}")
    given = library if source is None else source
    if given is None or not (source is None or library is None):
        raise OptionError("give a custom kernel either source= or library=")
    data = given.encode() if isinstance(given, str) and source and "{" in given else _read(given)
    digest = hashlib.sha256(data).hexdigest()
    KERNELS[overload] = ops.Function(f"{symbol}-{digest}", data, symbol, source is not None)


def _overload(op: Any) -> OpOverload:
    if isinstance(op, str):
        namespace, _, name = op.strip().replace("::", ".").partition(".")
        name, _, overload = name.partition(".")
        packet = getattr(getattr(torch.ops, namespace or "_"), name, None) if name else None
        op = getattr(packet, overload or "default", op)
    if isinstance(op, CustomOpDef):
        return op._opoverload
    if isinstance(op, OpOverloadPacket) and len(op.overloads()) == 1:
        return getattr(op, op.overloads()[0])
    if not isinstance(op, OpOverload):
        raise OptionError(f"{op!r} is not one overload of a torch.library op")
    return op


def _read(path: str | os.PathLike[str]) -> bytes:
    try:
        return Path(path).expanduser().read_bytes()
    except OSError as error:
        raise OptionError(f"can't read the custom kernel: {error}") from error


def call_custom(call: Call, arguments: Sequence[Any]) -> list[Node]:
    """Numbers are passed as tensors of no dimensions."""
    inputs = []
    for argument, value in zip(call.op._schema.arguments, arguments, strict=True):
        dtype = SCALARS.get(str(argument.real_type))
        if isinstance(value, Node):
            inputs.append(ops.cast(value, dtype or value.dtype))
        elif dtype:
            inputs.append(ops.full((), value, dtype))
        else:
            raise Unsupported(f"its argument {argument.name} is not a tensor")
    results = [type for type in call.results if type]
    return composites.custom_call(KERNELS[call.op], inputs, results, is_random(call.traced))
