"""PyTorch's private names, which any release may move. Check these first when raising the pin.

Each is looked up when it is first used, so one that has moved breaks only what needs it, and
loading a package never imports Dynamo. Private attributes of tensors and ops are used in place.
"""

import pkgutil
from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING:
    from torch._ops import OpOverload as OpOverload
    from torch._ops import OpOverloadPacket as OpOverloadPacket

# As "module:attribute".
PLACES = {
    # Ops
    "OpOverload": "torch._ops:OpOverload",
    "OpOverloadPacket": "torch._ops:OpOverloadPacket",
    "CustomOpDef": "torch._library.custom_ops:CustomOpDef",
    "DispatchKey": "torch._C:DispatchKey",
    "TorchDispatchMode": "torch.utils._python_dispatch:TorchDispatchMode",
    "all_op_names": "torch._C:_dispatch_get_all_op_names",
    # Tensors and their memory
    "no_dispatch_modes": "torch.utils._python_dispatch:_disable_current_modes",
    "empty_strided": "torch._C:_dynamo.guards._empty_strided_cpu",  # without the dispatcher
    "storage_address": "torch._C:_data_address",  # without making a storage object
    "storage_use_count": "torch._C:_storage_Use_Count",
    "storage_at": "torch._C:_construct_storage_from_data_pointer",
    "storage_from_weak_pointer": "torch:UntypedStorage._new_with_weak_ptr",
    "lazy_clone": "torch:_lazy_clone",
    "neg_view": "torch:_neg_view",
    "pytree": "torch.utils._pytree",
    # Modes
    "is_any_autocast_enabled": "torch._C:_is_any_autocast_enabled",
    "profiler_enabled": "torch.autograd:_profiler_enabled",
    # Tracing
    "fake_tensor": "torch._subclasses.fake_tensor",
    "TracingContext": "torch._guards:TracingContext",
    "eval_frame": "torch._dynamo.eval_frame",
    "aot_autograd": "torch._dynamo.backends.common:aot_autograd",
    "aot_config": "torch._functorch.config",
    "OutputType": "torch._functorch._aot_autograd.schemas:OutputType",
    "min_cut_partition": "torch._functorch.partitioners:min_cut_rematerialization_partition",
    "suggest_memory_format": "torch._prims_common:suggest_memory_format",
    "upsample_output_size": "torch._decomp.decompositions:upsample_compute_output_size",
    "ValueRanges": "torch.utils._sympy.value_ranges:ValueRanges",
    "bound_sympy": "torch.utils._sympy.value_ranges:bound_sympy",
    "dynamo_config": "torch._dynamo.config",
    "original_codes": "torch._dynamo.utils:orig_code_map",  # by the code that Dynamo made of each
    "convert_frame": "torch._dynamo.convert_frame",
    "compilation_metrics": "torch._dynamo.utils:get_compilation_metrics",
    "graph_break_reasons": "torch._dynamo.utils:graph_break_reasons",
    "guard_failures": "torch._dynamo.utils:guard_failures",
    # Stored traces
    "GlobalState": "torch._C:_dynamo.guards.GlobalStateGuard",
    "function_modes": "torch._C:_len_torch_function_stack",
    "dispatch_modes": "torch._C:_len_torch_dispatch_stack",
    "functorch_transform": "torch._C:_functorch.peek_interpreter_stack",
    "forward_ad": "torch.autograd.forward_ad",  # for its _current_level
    "library_kernels": "torch.library:_impls",
    "fills_empty_tensors": "torch._C:_get_deterministic_fill_uninitialized_memory",
    "nnpack_enabled": "torch._C:_get_nnpack_enabled",
    "attention_priorities": "torch._C:_get_sdp_priority_order",
    "shapes_config": "torch.fx.experimental._config",
    "TensorifyState": "torch._dynamo.symbolic_convert:TensorifyState",
    "RestartForFloats": "torch._dynamo.exc:TensorifyScalarRestartAnalysis",
    "sympy_functions": "torch.utils._sympy.functions",
    "int_oo": "torch.utils._sympy.numbers:int_oo",
    "ConstantSource": "torch._dynamo.source:ConstantSource",
    "LazyGraphModule": "torch.fx._lazy_graph_module:_LazyGraphModule",
    "DisableAutocast": "torch._C:_DisableAutocast",
    "mark_dynamic": "torch._functorch._aot_autograd.runtime_wrappers:"
    "mark_dynamo_propagated_dynamic_indices",
    # Precompiling
    "SerializableCallable": "torch._dynamo.aot_compile_types:SerializableCallable",
    "BackendCacheArtifact": "torch._dynamo.precompile_context:BackendCacheArtifact",
    "PrecompileContext": "torch._dynamo.precompile_context:PrecompileContext",
    "CacheArtifact": "torch.compiler._cache:CacheArtifact",
    "CacheArtifactFactory": "torch.compiler._cache:CacheArtifactFactory",
    "CacheArtifactManager": "torch.compiler._cache:CacheArtifactManager",
    # Exporting
    "composite_ops": "torch._export.utils:_collect_all_valid_cia_ops",
    "composite_decomposition": "torch._export.utils:_get_decomp_for_cia",
    "combine_args": "torch.export.dynamic_shapes:_combine_args",
    "map_dynamic_shapes": "torch.export.dynamic_shapes:_tree_map_with_path",
}

# What Dynamo's graph may call if its trace is to be cached: functions that compute from their
# arguments and the settings in the key, and take no callable.
PLAIN_MODULES = (
    *("torch", "torch.functional", "torch.nn.functional", "_operator", "math", "builtins"),
    *("torch._C._nn", "torch._C._fft", "torch._C._linalg", "torch._C._special"),
)
PLAIN_FUNCTIONS = (
    *("torch._C._log_api_usage_once", "torch._C._set_grad_enabled"),
    *("torch.amp.autocast_mode._enter_autocast", "torch.amp.autocast_mode._exit_autocast"),
)

# Whether eager lets a float such as 127.5 become an int8, or refuses all above 127.
CUTS_FRACTION_TO_FIT = torch.__version__ >= "2.14"


def __getattr__(name: str) -> Any:
    if name not in PLACES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module, _, attribute = PLACES[name].partition(":")
    return globals().setdefault(name, pkgutil.resolve_name(f"{module}:{attribute}"))
