"""A loaded package."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from torch_npu_backend._base.errors import DeviceError
from torch_npu_backend._base.float_status import note_overflow
from torch_npu_backend._base.options import Options
from torch_npu_backend._base.registry import DEFAULT
from torch_npu_backend._base.report import GraphRecord, ProgramRecord
from torch_npu_backend._base.resetting import add_record
from torch_npu_backend._devices.contract import UNFINISHED, Declined, Device, Executable, Fault
from torch_npu_backend._run import files, settings, structure
from torch_npu_backend._run.finishing import Finisher, Unfinished
from torch_npu_backend._run.launch import MAX_BINDINGS, bind
from torch_npu_backend._run.manifest import FORWARD, Bucket, Manifest, Method, Trace
from torch_npu_backend._run.mapped import MappedFile
from torch_npu_backend._run.plan import Launch
from torch_npu_backend._run.replay import tried_here
from torch_npu_backend._run.runner import Compiled, Launcher, plan_function
from torch_npu_backend._run.weights import Weights

TOO_MANY = "export it with a larger max_programs, which limits the traces for sizes of 1"


class Package:
    """A loaded model. Threads may call it at the same time, unless it writes to its buffers."""

    def __init__(self, contents: files.Contents, options: Options) -> None:
        manifest = contents.manifest
        names = {manifest.device, *(program.device for program in manifest.programs)}
        devices = {name: settings.open_for_use(name, options) for name in names}
        settings.warn_of_ignored_options(manifest.device, devices[manifest.device])
        self._mapped, self._weights = contents.mapped, Weights(contents.weights, manifest.state)
        self._executables = _load_programs(contents, devices)
        self._record = _record(manifest, devices[manifest.device], self._executables)
        self._methods = {
            name: self._load(method, lambda _, program: self._executables[program])
            for name, method in manifest.methods.items()
        }
        self._forward = self._methods[FORWARD]
        add_record(self._record)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._forward(*args, **kwargs)

    def reset_state(self) -> None:
        """Give the buffers the values that they had at export."""
        _require_unchanged(self._mapped)
        self._weights.reset_state()

    def __getattr__(self, name: str) -> Callable[..., Any]:
        methods = vars(self).get("_methods", {})
        if name not in methods:
            raise AttributeError(f"the package has no method {name!r}, only {', '.join(methods)}")
        return methods[name]

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self._methods]

    def _load(
        self, method: Method, executable_of: Callable[[Launch, int], Executable | None]
    ) -> "LoadedMethod":
        def launcher_of(launch: Launch) -> Launcher | None:
            if launch.program is None:
                return _launcher(launch, None)
            executable = executable_of(launch, launch.program)
            return _launcher(launch, executable) if executable else None

        def function_of(bucket: Bucket) -> Compiled:
            weights = {name: self._weights.view(w) for name, w in bucket.plan.weights.items()}
            return plan_function(bucket.plan, weights, launcher_of)

        return LoadedMethod(method, function_of, self._record, self._mapped)


class LoadedTrace:
    def __init__(self, trace: Trace, function_of: Callable[[Bucket], Compiled]) -> None:
        self.signature = trace.signature
        self._buckets = [(bucket, function_of(bucket)) for bucket in trace.buckets]

    def bucket_for(self, sizes: Mapping[str, int]) -> tuple[Bucket, Compiled]:
        for bucket, function in self._buckets:
            ranges = zip(bucket.sizes or (), sizes.values(), strict=False)
            if all(least <= size <= most for (least, most), size in ranges):
                return bucket, function
        raise ValueError(f"the package has no bucket in which {self.signature.describe(sizes)}")


class LoadedMethod:
    """One entry point. It checks a call, and chooses the trace and the plan for its sizes."""

    def __init__(
        self,
        method: Method,
        function_of: Callable[[Bucket], Compiled],
        record: GraphRecord,
        mapped: Sequence[MappedFile],
    ) -> None:
        self._general = LoadedTrace(method.general, function_of)
        self._variants = {
            frozenset(v.fixed.items()): LoadedTrace(v.trace, function_of) if v.trace else v.refusal
            for v in method.variants
        }
        self._record, self._mapped = record, mapped
        self._reported: set[Compiled] = set()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            leaves = self._general.signature.leaves(args, kwargs)
            trace, sizes = self._choose(leaves)
            values, copies = trace.signature.bind(leaves, sizes)
            bucket, function = trace.bucket_for(sizes)
            if function not in self._reported:
                self._reported.add(function)
                self._record.add_fallbacks(bucket.fallbacks)
            _require_unchanged(self._mapped)
            results = function([values[name] for name in bucket.plan.inputs])
            _require_unchanged(self._mapped)
            for argument, copy in copies:
                argument.copy_(copy)
        return structure.unflatten(trace.signature.result, iter(results))

    def _choose(self, leaves: Sequence[Any]) -> tuple[LoadedTrace, dict[str, int]]:
        """The trace that holds for this call, and the values of its symbols."""
        signature = self._general.signature
        sizes = signature.sizes(leaves)
        if not (small := signature.too_small(sizes)):
            return self._general, sizes
        variant = self._variants.get(frozenset(small.items()), TOO_MANY)
        if not isinstance(variant, LoadedTrace):
            raise ValueError(
                f"the package takes no call in which {signature.describe(small)}: {variant}"
            )
        return variant, variant.signature.sizes(leaves)


def _require_unchanged(mapped: Sequence[MappedFile]) -> None:
    for file in mapped:
        file.require_unchanged()


def _launcher(launch: Launch, executable: Executable | None) -> Launcher:
    binding = functools.lru_cache(MAX_BINDINGS)(lambda s: bind(launch, s, executable, launch.sizes))
    region = f"the region that starts at {launch.source}"

    def run(symbols: tuple[int, ...], inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        try:
            return binding(symbols)(inputs)
        except Fault as fault:
            hint = launch.bad_index_hint if fault.eager_type is IndexError else ""
            raise fault.eager_type(f"{fault}, in {region}{hint and '. '}{hint}") from None
        except Declined as declined:
            if declined.origin:
                note_overflow(declined.origin)
            raise DeviceError(
                f"{region} can't run this call: {declined}. "
                "A package has no copy of its regions for the CPU to take over"
            ) from None

    return run


def _load_programs(
    contents: files.Contents, devices: Mapping[str, Device]
) -> list[Executable | None]:
    """None for a CPU program that needs a compiler which is missing, if PyTorch can stand in."""
    manifest = contents.manifest
    steps = (step for plan in manifest.plans() for step in plan.steps)
    needed = {s.program for s in steps if isinstance(s, Launch) and s.in_pytorch is None}
    unfinished = {n: a for n, a in enumerate(contents.programs) if UNFINISHED in a.manifest}
    finisher = Finisher(devices[manifest.device], unfinished)
    executables: list[Executable | None] = []
    for number, program in enumerate(manifest.programs):
        device = devices[program.device]
        if number in unfinished:
            executables.append(Unfinished(finisher, number))
            continue
        try:
            executables.append(tried_here(device, contents.programs[number]))
        except DeviceError:
            if number in needed or program.device != DEFAULT or device.info().available:
                raise
            executables.append(None)
    return executables


def _record(
    manifest: Manifest, device: Device, executables: Sequence[Executable | None]
) -> GraphRecord:
    name = manifest.device
    mode = "cpu" if name == DEFAULT else device.info().mode  # asking would try the C++ compiler
    record = GraphRecord(name, mode, *manifest.placement())
    for program, executable in zip(manifest.programs, executables, strict=True):
        if executable:
            workspace = executable.workspace_bytes(program.example_sizes)
            listed = record.programs if program.device == name else record.helper_programs
            listed.append(ProgramRecord.of(files.KEY, "package", program.manifest, workspace))
    return record
