"""The key of a trace: Dynamo's graph, and all else that AOTAutograd's result depends on.

What a key can't describe makes the graph `Unstorable`. That is above all Python which Dynamo didn't
look into, and whose body may have changed since.
"""

import json
import sys
import types
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import fx

from torch_npu_backend._base import torch_private
from torch_npu_backend._base.keys import cache_key
from torch_npu_backend._base.quantized_ops import QUANTIZE
from torch_npu_backend._frontend.nodes import TORCH_FOLDER, module_stack, source_of, why_not_plain
from torch_npu_backend._frontend.stored.assumptions import Assumptions
from torch_npu_backend._frontend.stored.values import Unstorable, to_plain, to_tree
from torch_npu_backend._run.expressions import Json

NAMESPACES = ("aten", "prims", QUANTIZE.namespace)  # of the ops that the versions in a key pin down
# The dispatch keys whose kernels run in tracing, and so shape the graph.
TRACED_KERNELS = ("Composite", "Autograd", "Autocast", "Functionalize")


def trace_key(module: fx.GraphModule, inputs: Sequence[Any], assumptions: Assumptions) -> str:
    if not hasattr(module, "_param_name_to_source"):
        raise Unstorable("it doesn't come straight from Dynamo")
    _require_plain_pytorch()
    calls = {(n.op, n.target) for n in module.graph.nodes if n.op not in ("placeholder", "output")}
    replaced = _replaced_names()
    names = {call: _function_name(*call, replaced) for call in calls}
    numbers = {key: number for number, key in enumerate(module_keys(module))}
    nodes = [
        [
            node.name,
            names.get((node.op, node.target), node.target),
            to_plain(node.args),
            to_plain(node.kwargs),
            source_of(node),
            [(numbers[key], path) for key, path in module_stack(node)],
        ]
        for node in module.graph.nodes
    ]
    parts = [nodes, list(_inputs(module, inputs)), assumptions.known(), _settings()]
    return cache_key("trace", json.dumps(parts))


def module_keys(module: fx.GraphModule) -> list[str]:
    """Dynamo's keys are the modules' ids, so another process knows them only by their order."""
    return list(dict.fromkeys(key for node in module.graph.nodes for key, _ in module_stack(node)))


def storage_numbers(inputs: Sequence[Any]) -> list[int | None]:
    """For each tensor, the position of the first that has the same memory."""
    first: dict[int, int] = {}
    return [
        first.setdefault(torch_private.storage_address(x) or -1 - at, at)
        if isinstance(x, torch.Tensor)
        else None
        for at, x in enumerate(inputs)
    ]


def _inputs(module: fx.GraphModule, inputs: Sequence[Any]) -> Iterator[Json]:
    for node, given in zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True):
        if isinstance(given, torch.SymInt):
            yield _size(given)
            continue
        if type(given) not in (torch.Tensor, torch.nn.Parameter):
            raise Unstorable(f"it has an input of type {type(given).__name__}")
        if reason := why_not_plain(given):
            raise Unstorable(reason)
        layout = _layout(node.meta["example_value"])
        # Dynamo's example has the symbols, but shows the layout as the graph leaves it.
        if [size if isinstance(size, int) else size.node.hint for size in layout] != _layout(given):
            raise Unstorable("it changes the layout of an input")
        yield [
            [type(given).__name__, str(given.dtype), given.requires_grad, given.is_leaf],
            [given.is_inference(), given._base is None],
            node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type"),
            list(map(_size, layout)),
        ]
    yield storage_numbers(inputs)


def _layout(tensor: torch.Tensor) -> list[Any]:
    return [*tensor.shape, *tensor.stride(), tensor.storage_offset()]


def _size(size: int | torch.SymInt) -> Json:
    return size if isinstance(size, int) else to_tree(size.node.expr)


def _function_name(kind: str, target: Any, replaced: set[str]) -> str:
    if kind == "call_method":
        name, function = f"Tensor.{target}", getattr(torch.Tensor, target, None)
        known = function is not None or hasattr(torch.Size, target) or hasattr(int, target)
    elif kind != "call_function":
        raise Unstorable(f"it holds {target}, which is a constant, a module or control flow")
    elif isinstance(target, torch_private.OpOverload | torch_private.OpOverloadPacket):
        name, function = f"ops.{target!r}", None
        known = str(target).partition(".")[0] in NAMESPACES
    else:
        owner, own = getattr(target, "__module__", None), getattr(target, "__name__", "")
        name, function = f"{owner}.{own}", target
        known = (
            (owner in torch_private.PLAIN_MODULES or name in torch_private.PLAIN_FUNCTIONS)
            and isinstance(target, types.FunctionType | types.BuiltinFunctionType | type)
            and getattr(sys.modules[owner or ""], own, None) is target
        )
    if not known or _is_foreign(function) or not replaced.isdisjoint(_names_in(function, set())):
        raise Unstorable(f"it calls {name}, whose code may change")
    return name


def _is_foreign(function: Any) -> bool:
    is_python = isinstance(function, types.FunctionType)
    return is_python and not function.__code__.co_filename.startswith(TORCH_FOLDER)


def _replaced_names() -> set[str]:
    """Of the functions and methods that somebody has patched into PyTorch."""
    owners = (torch, torch.functional, torch.nn.functional, torch.Tensor)
    names = {name for owner in owners for name, x in vars(owner).items() if _is_foreign(x)}
    if operators := [name for name in names & vars(torch.Tensor).keys() if name.endswith("__")]:
        raise Unstorable(f"Tensor.{min(operators)} has been replaced")
    return names


def _names_in(function: Any, seen: set[Any]) -> set[str]:
    """That one of PyTorch's Python functions looks up, or those of its module that it calls."""
    if not isinstance(function, types.FunctionType) or function in seen:
        return set()
    seen.add(function)
    names = set(function.__code__.co_names)
    inner = [function.__globals__.get(name) for name in names]
    inner += [cell.cell_contents for cell in function.__closure__ or ()]
    module = function.__module__
    return names.union(
        *(_names_in(x, seen) for x in inner if getattr(x, "__module__", 0) == module)
    )


def _require_plain_pytorch() -> None:
    if (
        torch_private.function_modes()
        or torch_private.dispatch_modes()
        or torch_private.functorch_transform() is not None
        or torch_private.forward_ad._current_level >= 0
    ):
        raise Unstorable("it is traced under a mode or a transform")
    for kernel in torch_private.library_kernels:  # such as "aten/add.Tensor/CPU"
        namespace, _, key = kernel.rpartition("/")
        if namespace.startswith("aten/") and key.startswith(TRACED_KERNELS):
            raise Unstorable(f"the kernel {kernel} has been replaced")


def _settings() -> Json:
    backends, cuda = torch.backends, torch.backends.cuda
    configs = (torch_private.aot_config, torch_private.dynamo_config, torch_private.shapes_config)
    return [
        torch.version.git_version,
        # Gradients, autocast, determinism, the default dtype, and the threads, by which a
        # convolution chooses its kernel and so its layout.
        torch_private.GlobalState().__getstate__(),
        [torch.is_inference_mode_enabled(), torch_private.fills_empty_tensors()],
        [torch.get_float32_matmul_precision(), backends.cpu.get_cpu_capability()],
        [backends.mkldnn.enabled, torch_private.nnpack_enabled()],
        [backends.opt_einsum.is_available(), backends.opt_einsum.enabled],
        [backends.opt_einsum.strategy, backends.mha.get_fastpath_enabled()],
        # These choose the CPU's attention too.
        [cuda.flash_sdp_enabled(), cuda.math_sdp_enabled(), torch_private.attention_priorities()],
        cuda.fp16_bf16_reduction_math_sdp_allowed(),
        sorted(torch_private.TensorifyState.force_specializations),
        [sorted(_switches(config)) for config in configs],
    ]


def _switches(config: Any) -> Iterator[tuple[str, Any]]:
    """Its numbers and words. Paths, and callables for training, say nothing of an inference."""
    for name, value in config.get_config_copy().items():
        if isinstance(value, int | float) or (isinstance(value, str) and value.isidentifier()):
            yield name, value
