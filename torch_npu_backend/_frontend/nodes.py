"""Questions about the nodes of an ATen graph."""

import functools
import operator
import re
from pathlib import PurePath
from typing import Any

import torch
from torch import fx

from npu_codegen.ir.dtypes import DType
from npu_codegen.ir.graph import Origin
from torch_npu_backend._base.torch_private import OpOverload

DTYPES = {
    torch.bool: DType.bool,
    torch.uint8: DType.u8,
    torch.int8: DType.i8,
    torch.int16: DType.i16,
    torch.int32: DType.i32,
    torch.int64: DType.i64,
    torch.float16: DType.f16,
    torch.bfloat16: DType.bf16,
    torch.float32: DType.f32,
    torch.float64: DType.f64,
    torch.complex64: DType.c64,
    torch.complex128: DType.c128,
}
TORCH_DTYPES = {ours: theirs for theirs, ours in DTYPES.items()}

ROLE, NAME = "npu_role", "npu_name"  # in the meta of an input: its Role, and the user's name for it
IS_STATE = "npu_state"  # in that of an op which keeps state exact, off a float16 device
BY_ROWS = "npu_rows"  # in that of each op of an update that changes only some rows of an input
MODULE, IS_LISTED = "npu_module", "npu_listed"  # an op's module, and whether cpu_modules has that
# In a stored trace, these hold the answers that would be read from PyTorch's own meta.
SOURCE, CALLED, STACK = "npu_source", "npu_called", "npu_stack"

# The tracer's key and path for each module, the outermost first.
Stack = tuple[tuple[str, str], ...]

# Tracing has already checked what this asserts.
NO_OP = torch.ops.aten._assert_tensor_metadata.default
ATTENTION = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default

_CHECKING = ("aten.linalg_", "aten._linalg_", "aten.cholesky", "aten.bincount.", "aten.hist")
_DIVIDING = ("aten.div.", "aten.floor_divide.", "aten.remainder.", "aten.fmod.")
_INDICES = ("index", "indices", "repeats", "target")  # as the schemas name them

# Dynamo spells a module as the way to it from a local variable: L['self'].encoder.layer.0
_MODULE_NOISE = re.compile(r"^[LG]\['(self|fn)'\]\.?|^[LG]\['|'\]|_modules\['")
_FRAME = re.compile(r'File "(.*)", line (\d+)')
_CALLED = re.compile(r"(?:<[\w -]*?(?:function|method) |aten\.)?(\w+)(?: |>|\.default$|$)")
TORCH_FOLDER = str(PurePath(torch.__file__).parent / "_")[:-1]
_QUANTIZED_LAYERS = str(PurePath(__file__).parents[1] / "_api" / "quantization" / "layers.py")


def value_of(node: fx.Node) -> Any:
    """The fake tensor, symbolic number, or tuple of them that tracing recorded."""
    return node.meta.get("val")


def tensors_of(node: fx.Node) -> list[torch.Tensor]:
    value = value_of(node)
    values = value if isinstance(value, tuple | list) else [value]
    return [item for item in values if isinstance(item, torch.Tensor)]


def has_floats(node: fx.Node) -> bool:
    return any(tensor.is_floating_point() for tensor in tensors_of(node))


def is_item(node: fx.Node) -> bool:
    return node.target is operator.getitem


def is_view(node: fx.Node) -> bool:
    target = node.target
    # Functional graphs spell the view of a fresh copy as _unsafe_view.
    return isinstance(target, OpOverload) and (
        target.is_view or target is torch.ops.aten._unsafe_view.default
    )


def is_view_or_part(node: fx.Node) -> bool:
    """A split is one view, and each of its parts is an item of that."""
    return is_view(node) or (is_item(node) and is_view(node.all_input_nodes[0]))


def base_of(node: fx.Node) -> fx.Node:
    """What `node` is a view of, or else `node`."""
    while is_view_or_part(node):
        node = node.all_input_nodes[0]
    return node


def with_views(node: fx.Node) -> list[fx.Node]:
    """`node`, and then all that views it."""
    family = [node]
    for member in family:  # it grows as it is walked
        family += [user for user in member.users if is_view(user) or is_item(user)]
    return family


def attribute_of(node: fx.Node) -> Any:
    """The constant tensor or the subgraph that a `get_attr` node names."""
    return operator.attrgetter(str(node.target))(node.graph.owning_module)


def is_subgraph(node: fx.Node) -> bool:
    return node.op == "get_attr" and isinstance(attribute_of(node), fx.GraphModule)


def subgraphs_of(node: fx.Node) -> list[fx.GraphModule]:
    return [attribute_of(source) for source in node.all_input_nodes if is_subgraph(source)]


def is_control(node: fx.Node) -> bool:
    return node.target in (torch.ops.higher_order.cond, torch.ops.higher_order.while_loop)


def mutates(node: fx.Node) -> bool:
    return isinstance(node.target, OpOverload) and node.target._schema.is_mutable


def written_in(graph: fx.Graph) -> list[fx.Node]:
    return [node.all_input_nodes[0] for node in graph.nodes if mutates(node)]


def touches_complex(node: fx.Node) -> bool:
    return any(x.is_complex() for part in (node, *node.all_input_nodes) for x in tensors_of(part))


def may_raise(node: fx.Node) -> bool:
    """Whether some values of the right shapes and types could make the op raise an error."""
    if is_item(node):
        return False
    if not isinstance(node.target, OpOverload) or node.target.namespace != "aten":
        return True
    name, results = op_name(node), tensors_of(node)
    if not results or is_random(node) or name.startswith(_CHECKING):
        return True
    if name.startswith(_DIVIDING):
        return not results[0].is_floating_point()
    arguments = node.target._schema.arguments
    return any(x.name in _INDICES and "Tensor" in str(x.type) for x in arguments)


def is_random(node: fx.Node) -> bool:
    if node.target is ATTENTION:  # only its dropout draws
        return bool(node.args[3] if node.args[3:] else node.kwargs.get("dropout_p"))
    return is_tagged_random(node)


def is_tagged_random(node: fx.Node) -> bool:
    """As PyTorch's own passes see it."""
    target = node.target
    if is_control(node):
        return any(is_random(inner) for sub in subgraphs_of(node) for inner in sub.graph.nodes)
    return isinstance(target, OpOverload) and torch.Tag.nondeterministic_seeded in target.tags


def op_name(node: fx.Node) -> str:
    target = node.target
    return (
        str(target) if isinstance(target, OpOverload) else getattr(target, "__name__", str(target))
    )


def short_name(node: fx.Node) -> str:
    """Without its overload: aten.add.Tensor is "add"."""
    return op_name(node).removeprefix("aten.").partition(".")[0]


def called_as(node: fx.Node) -> str:
    """The op that the user called, which tracing may have replaced: aten.linear for aten.addmm."""
    if CALLED in node.meta:
        return str(node.meta[CALLED])
    sources = node.meta.get("from_node")
    called = _CALLED.match(sources[0].target) if sources else None
    return f"aten.{called[1]}.default" if called else op_name(node)


def origin_of(node: fx.Node) -> Origin:
    if (module := node.meta.get(MODULE)) is None:
        module = next((plain_path(path) for _, path in reversed(module_stack(node))), "")
    return Origin(op_name(node), source_of(node), node.name, module)


def source_of(node: fx.Node) -> str:
    """The innermost line outside PyTorch itself that led to the op."""
    return node.meta.get(SOURCE) or _innermost_line(node.meta.get("stack_trace") or "")


@functools.lru_cache(maxsize=512)  # all layers of a model have the same few
def _innermost_line(stack_trace: str) -> str:
    frames = _FRAME.findall(stack_trace)
    own = [f for f in frames if not f[0].startswith((TORCH_FOLDER, _QUANTIZED_LAYERS))] or frames
    return f"{PurePath(own[-1][0]).name}:{own[-1][1]}" if own else "unknown"


def module_stack(node: fx.Node) -> Stack:
    """The modules that were being called."""
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack") or {}
    return node.meta.get(STACK) or tuple((key, path) for key, (path, _) in stack.items())


def plain_path(path: str) -> str:
    return _MODULE_NOISE.sub("", path)


def why_not_plain(tensor: torch.Tensor) -> str | None:
    """Why `tensor` is more than numbers in the CPU's memory, if it is."""
    if tensor.device.type != "cpu":
        return f"a tensor is on the {tensor.device.type} device"
    if tensor.dtype not in DTYPES:
        return f"{tensor.dtype} is not supported"
    if tensor.layout != torch.strided or tensor.is_nested:
        return "sparse and nested tensors are not supported"
    if tensor.is_neg() or tensor.is_conj() or tensor._is_zerotensor():
        return "a tensor's values are not in its memory"
    return None
