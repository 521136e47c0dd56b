"""PyTorch's precompile, which stores Dynamo's work and asks the backend for its own part.

Ours is the trace, which suits any device and options. Programs come from the cache, or are built.
"""

import os
from collections.abc import Callable, Mapping
from typing import Any

from torch import fx

from torch_npu_backend._base import torch_private
from torch_npu_backend._base.artifact import Artifact, Damaged, pack, unpack
from torch_npu_backend._base.errors import PackageError, UnsupportedError
from torch_npu_backend._base.keys import cache_key
from torch_npu_backend._base.notices import warn_once
from torch_npu_backend._compile.first_call import from_trace
from torch_npu_backend._frontend.naming import call_site, frames, lasting_keys
from torch_npu_backend._frontend.stored.traces import Trace
from torch_npu_backend._frontend.stored.values import Unstorable

KEYS, SETTINGS = "module_keys", "settings"  # what a trace's manifest gains here


def is_wanted(module: fx.GraphModule) -> bool:
    return hasattr(module, "_backend_id")


def offered(
    module: fx.GraphModule,
    function: Callable[..., Any],
    trace: Trace | Unstorable,
    settings: Mapping[str, Any],
) -> Callable[..., Any]:
    """`function`, in the form that PyTorch can store. In place of a `trace` there may be the
    reason why there is none. `settings` are the backend's keywords."""
    stored = str(trace) if isinstance(trace, Unstorable) else _packed(trace, settings)
    if torch_private.aot_config.force_autograd_cache:  # as aot_compile sets it
        return Precompiled(function, stored)
    if isinstance(stored, str):
        warn_once(stored, f"a graph can't be precompiled, since {stored}")
    else:
        torch_private.PrecompileContext.record_artifact(_Entry(module._backend_id, stored))
    return function


class Precompiled(torch_private.SerializableCallable):
    """For `aot_compile`."""

    def __init__(self, function: Callable[..., Any], stored: bytes | str) -> None:
        self._function, self._stored = function, stored

    def __call__(self, *arguments: Any) -> Any:
        return self._function(*arguments)

    @classmethod
    def serialize_compile_artifacts(cls, fn: "Precompiled") -> bytes:
        if isinstance(fn._stored, str):
            raise UnsupportedError(f"the function can't be saved, since {fn._stored}")
        return fn._stored

    @classmethod
    def deserialize_compile_artifacts(cls, data: bytes) -> "Precompiled":
        return cls(_function(data), data)


class _Entry(torch_private.BackendCacheArtifact):
    """For `caching_precompile`."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        _unpacked(state["content"])  # PyTorch takes an error here, and no later, as a miss
        self.__dict__.update(state)

    def after_deserialization(self) -> Callable[..., Any]:
        return _function(self.content, _settings_being_compiled())


def _packed(trace: Trace, settings: Mapping[str, Any]) -> bytes:
    options = {str(name): _plain(x) for name, x in dict(settings.get("options") or {}).items()}
    more = {
        KEYS: lasting_keys(trace.module_keys, call_site()),
        SETTINGS: {**settings, "options": options},
    }
    return pack(Artifact(trace.artifact.manifest | more, trace.artifact.files), cache_key(KEYS))


def _plain(option: Any) -> Any:
    """Every option can be given as text."""
    if isinstance(option, list | tuple | set | frozenset | range):
        return list(map(_plain, option))
    if isinstance(option, os.PathLike):
        return os.fspath(option)
    return option if isinstance(option, int | None) else str(option)


def _unpacked(data: bytes) -> Artifact:
    try:
        return unpack(data, cache_key(KEYS))
    except Damaged:
        raise PackageError(
            "the precompiled graph is damaged, or was saved with another version of PyTorch or of "
            "torch-npu-backend. Compile and save it again"
        ) from None


def _function(data: bytes, settings: Mapping[str, Any] | None = None) -> Callable[..., Any]:
    artifact = _unpacked(data)
    trace = Trace(artifact, artifact.manifest[KEYS])
    settings = artifact.manifest[SETTINGS] if settings is None else settings
    return from_trace(trace, _refuse_overlap, settings)


def _refuse_overlap(*_: Any) -> Any:
    raise UnsupportedError(
        "a precompiled graph writes to an input that now overlaps another. Pass a clone of one"
    )


def _settings_being_compiled() -> Mapping[str, Any] | None:
    """PyTorch finds its entry by the function alone, whatever `torch.compile` is given now."""
    for frame in frames():
        if frame.f_code.co_name == "__call__" and frame.f_globals is vars(torch_private.eval_frame):
            wrapper = torch_private.eval_frame.innermost_backend(frame.f_locals["self"].callback)
            if getattr(wrapper, "compiler_name", None) == "npu":
                return dict(wrapper.kwargs)
    return None
