"""`npu.export`: from a model to a package."""

import dataclasses
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from npu_codegen.errors import Unsupported
from torch_npu_backend._base.errors import OptionError, PackageError, UnsupportedError
from torch_npu_backend._base.notices import warn_once
from torch_npu_backend._base.options import nearest, one_of, read_options
from torch_npu_backend._base.resetting import add_record
from torch_npu_backend._base.version import versions
from torch_npu_backend._compile.bundling import build_methods
from torch_npu_backend._compile.job import Job, Purpose
from torch_npu_backend._compile.storing import store_programs
from torch_npu_backend._devices import choose_device
from torch_npu_backend._frontend.example import Example
from torch_npu_backend._frontend.modules import as_module, method_as_module, unwrapped
from torch_npu_backend._run import files
from torch_npu_backend._run.manifest import FORWARD, Manifest
from torch_npu_backend._run.settings import KEPT_OPTIONS
from torch_npu_backend._run.staging import require_replaceable

METHOD_KEYS = ("args", "kwargs", "dynamic_shapes")


def export(
    model: Callable[..., Any],
    args: tuple[Any, ...],
    path: str | os.PathLike[str],
    *,
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    weights: str = "internal",
    options: Mapping[str, Any] | None = None,
    methods: Mapping[str, Mapping[str, Any]] | None = None,
) -> Path:
    """Compile `model(*args, **kwargs)` for inference, write it to `path`, and return that path.

    `dynamic_shapes` is as for `torch.export.export`. `weights` is "internal", "combined" (one file
    beside the package) or "individual" (a file each). `options` are those of `torch.compile`.
    `methods` names more of the model's methods to export, each with a dict of its own `args`,
    `kwargs` and `dynamic_shapes`. All share one copy of the weights and buffers.
    """
    path, mode = Path(path).expanduser(), _weights_mode(weights)
    if isinstance(model, torch.export.ExportedProgram):
        raise TypeError("model is an ExportedProgram: give its .module(), and dynamic_shapes again")
    if not callable(model):
        raise TypeError(f"model must be a module or a function, not {type(model).__name__}")
    if not isinstance(methods, Mapping | None):
        raise TypeError(f"methods must be a dict, not {type(methods).__name__}")
    examples = {FORWARD: _example("", as_module(model), args, kwargs, dynamic_shapes)}
    for name, call in (methods or {}).items():
        examples[name] = _method_example(unwrapped(model), name, call)
    require_replaceable(path)
    job = _job(options)

    built, bundle = build_methods(job, examples)
    kept = {name: getattr(job.options, name) for name in KEPT_OPTIONS}
    programs, members = store_programs(job, bundle)
    state, zeros = bundle.store.state, bundle.store.zeros()
    tensors = {name: tensor for name, tensor in bundle.store.tensors.items() if name not in zeros}
    manifest = Manifest(versions(), job.record.device, kept, built, programs, state, zeros, [])
    try:
        files.write(path, manifest, members, tensors, mode)
    except OSError as error:
        raise PackageError(f"can't write {path}: {error}") from error
    except Unsupported as error:
        raise UnsupportedError(f"the model can't be exported: {error}") from None
    job.record.regions, job.record.ops, _ = manifest.placement()
    add_record(job.record)
    return path


def _weights_mode(weights: Any) -> str:
    try:
        return one_of(weights, files.MODES)
    except ValueError as error:
        raise OptionError(f"bad value {weights!r} for weights: {error}") from None


def _example(
    where: str,
    module: torch.nn.Module,
    args: Any = (),
    kwargs: Any = None,
    dynamic_shapes: Any = None,
) -> Example:
    if not isinstance(args, tuple | list):
        raise TypeError(f"{where}args must be a tuple, such as (x,), not {type(args).__name__}")
    if not isinstance(kwargs, Mapping | None):
        raise TypeError(f"{where}kwargs must be a dict, not {type(kwargs).__name__}")
    return Example.of(module, args, kwargs or {}, dynamic_shapes)


def _method_example(model: Any, name: Any, call: Any) -> Example:
    where = f"in the method {name!r}: "
    if not isinstance(name, str):
        raise TypeError(f"the keys of methods must be names, not {type(name).__name__}")
    if name == FORWARD:
        raise OptionError("'forward' is always exported, with args: leave it out of methods")
    if name.startswith("_") or name == "reset_state":
        raise OptionError(f"{where}a loaded model keeps 'reset_state' and '_' names for itself")
    if not callable(method := getattr(model, name, None)):
        own = [
            known for known in dir(model) if known[0] != "_" and not hasattr(torch.nn.Module, known)
        ]
        hint = f"; did you mean {nearest(name, own)!r}?" if own else ""
        raise OptionError(f"the model has no method {name!r}{'' if name in own else hint}")
    if not isinstance(call, Mapping):
        raise TypeError(f"{where}give a dict, such as {{'args': (x,)}}, not {type(call).__name__}")
    if unknown := [str(key) for key in call if key not in METHOD_KEYS]:
        hint = nearest(unknown[0], METHOD_KEYS)
        raise OptionError(f"{where}unknown key {unknown[0]!r}; did you mean {hint!r}?")
    return _example(where, method_as_module(model, method), **call)


def _job(given: Mapping[str, Any] | None) -> Job:
    options = read_options(given)
    if options.check_overflow:
        warn_once("package check_overflow", "a package ignores the option 'check_overflow'")
        options = dataclasses.replace(options, check_overflow=False)
    return Job.start(choose_device(options, to_export=True), Purpose.export, "package")
