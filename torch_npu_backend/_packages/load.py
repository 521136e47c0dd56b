"""`npu.load`: from a package to a callable."""

import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from torch_npu_backend._backend import add_record
from torch_npu_backend._devices import DEFAULT, device_names, open_device
from torch_npu_backend._devices.contract import Declined, Device, Executable, Fault
from torch_npu_backend._errors import DeviceError, PackageError
from torch_npu_backend._options import Options, read_options
from torch_npu_backend._packages import files, settings, structure, weights
from torch_npu_backend._packages.arguments import Signature, TensorSpec
from torch_npu_backend._packages.expressions import Json, decode
from torch_npu_backend._report import Fallback, GraphRecord, ProgramRecord

Step = Callable[[dict[str, Any]], None]


def load(path: str | os.PathLike[str], *, options: Mapping[str, Any] | None = None) -> Any:
    """A callable with the inputs and outputs of the exported model, or of a vendor's compiled one.

    A package holds native code, so load only those that you would run as programs. `options` are
    for what is decided on this machine, such as `power` and `cache_dir`.
    """
    path = Path(path).expanduser()
    # First, so that a bad option isn't taken for a bad file.
    settings.warn_of_build_options(read_options(options, environment={}))
    with files.reading(path):
        if not files.is_archive(path):
            return _load_foreign(path, read_options(options))
        contents = files.read(path)
        return Package(contents, settings.package_options(contents.manifest, options or {}))


def _load_foreign(path: Path, options: Options) -> Any:
    for name in device_names():
        device = open_device(name, options)
        if model := device.load_foreign(path):
            settings.warn_of_ignored_options(device)
            return model
    raise PackageError("it is not a package that npu.export wrote, nor a model that a device knows")


class Package:
    """A loaded model. Threads may call it at the same time, unless it writes to its buffers."""

    def __init__(self, contents: files.Contents, options: Options) -> None:
        manifest = contents.manifest
        signature = manifest["signature"]
        self._signature, self._result = Signature(signature), signature["result"]
        self._symbols = list(signature["symbols"])
        names = {manifest["device"], *(entry["device"] for entry in manifest["programs"])}
        devices = {name: settings.open_for_use(name, options) for name in names}
        settings.warn_of_ignored_options(devices[manifest["device"]])
        self._mapped = contents.mapped
        executables = [
            devices[entry["device"]].load(artifact)
            for entry, artifact in zip(manifest["programs"], contents.programs, strict=True)
        ]
        self._plans: dict[tuple[int, ...] | None, Plan] = {}
        for entry in manifest["plans"]:
            sizes = None if entry["sizes"] is None else tuple(entry["sizes"])
            self._plans[sizes] = Plan(entry, self._signature.names, contents.weights, executables)
        add_record(_record(manifest, devices[manifest["device"]], executables))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            values, copies = self._signature.bind(args, kwargs)
            plan = self._plans.get(None) or self._plans[tuple(values[s] for s in self._symbols)]
            self._require_unchanged()
            results = plan.run(values)
            self._require_unchanged()
            for argument, copy in copies:
                argument.copy_(copy)
        return structure.unflatten(self._result, iter(results))

    def _require_unchanged(self) -> None:
        for file in self._mapped:
            file.require_unchanged()


class Plan:
    def __init__(
        self,
        data: Json,
        given: Sequence[str],
        parts: dict[str, torch.Tensor],
        executables: Sequence[Executable],
    ) -> None:
        self._weights = {name: weights.view(e, parts) for name, e in data["weights"].items()}
        defined, steps = {*given, *self._weights}, []
        for entry in data["steps"]:
            reads: set[str] = set()
            if "program" in entry:
                step = _launch(entry, executables, reads)
                made = [port["name"] for port in entry["outputs"]]
            else:
                step, made = _compute(entry, reads), [entry["name"]]
            _require_defined(reads, defined)
            defined.update(made)
            steps.append((step, {*reads, *made}))
        needed = set(given)
        self._results = decode(data["results"], needed)
        _require_defined(needed, defined)
        # Each step with the values that it is the last to need, so their memory is freed early.
        needed |= self._weights.keys()
        self._steps: list[tuple[Step, set[str]]] = []
        for step, used in reversed(steps):
            self._steps.append((step, used - needed))
            needed |= used
        self._steps.reverse()

    def run(self, values: dict[str, Any]) -> list[Any]:
        values |= self._weights
        for step, finished in self._steps:
            step(values)
            for name in finished:
                del values[name]
        return self._results(values)


def _require_defined(reads: set[str], defined: set[str]) -> None:
    if unknown := reads - defined:
        raise PackageError(f"it reads the value {min(unknown)!r}, which nothing defines")


def _compute(entry: Json, reads: set[str]) -> Step:
    name, evaluate = entry["name"], decode(entry["compute"], reads)

    def compute(values: dict[str, Any]) -> None:
        values[name] = evaluate(values)

    return compute


def _launch(entry: Json, executables: Sequence[Executable], reads: set[str]) -> Step:
    executable = None if entry["program"] is None else executables[entry["program"]]
    sizes, source = decode(entry["sizes"], reads), entry["source"]
    arguments = decode([port["value"] for port in entry["inputs"]], reads)
    # Weights are as they were traced. What PyTorch computes may have other strides.
    unsure = [(at, TensorSpec.read(p)) for at, p in enumerate(entry["inputs"]) if "dtype" in p]
    results = {port["name"]: TensorSpec.read(port) for port in entry["outputs"]}

    def launch(values: dict[str, Any]) -> None:
        inputs = arguments(values)
        for position, spec in unsure:
            layout, tensor = spec.layout(values), inputs[position]
            if (tensor.shape, tensor.dtype) != (layout.shape, layout.dtype):
                raise DeviceError(
                    f"the region at {source} was built for {layout.dtype}{list(layout.shape)}, "
                    f"but PyTorch computed {tensor.dtype}{list(tensor.shape)} for it"
                )
            inputs[position] = layout.conform(tensor)
        outputs = [spec.layout(values).allocate() for spec in results.values()]
        try:
            if executable:
                executable(inputs, outputs, sizes(values))
        except Fault as fault:
            raise fault.eager_type(f"{fault}, in the region that starts at {source}") from None
        except Declined as declined:
            raise DeviceError(
                f"the region that starts at {source} can't run this call: {declined}. "
                "A package has no copy of its regions for the CPU to take over"
            ) from None
        values.update(zip(results, outputs, strict=True))

    return launch


def _record(manifest: Json, device: Device, executables: Sequence[Executable]) -> GraphRecord:
    name, plan = manifest["device"], manifest["plans"][0]
    mode = "cpu" if name == DEFAULT else device.info().mode  # asking would try the C++ compiler
    record = GraphRecord(name, mode, plan["regions"], Counter(plan["ops"]))
    record.add_fallbacks([Fallback(**fallback) for fallback in plan["fallbacks"]])
    for entry, executable in zip(manifest["programs"], executables, strict=True):
        kernels, peak = entry["manifest"]["kernels"], entry["manifest"]["peak_live_bytes"] or 0
        workspace = executable.workspace_bytes(entry["example_sizes"])
        listed = record.programs if entry["device"] == name else record.helper_programs
        memory = entry["manifest"].get("memory", [])
        listed.append(ProgramRecord(files.KEY, "package", kernels, workspace, peak, memory))
    return record
