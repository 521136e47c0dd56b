"""A loaded package."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from torch_npu_backend._base.errors import DeviceError
from torch_npu_backend._base.notices import warn_once
from torch_npu_backend._base.options import Options
from torch_npu_backend._base.registry import DEFAULT
from torch_npu_backend._base.report import Fallback, GraphRecord, ProgramRecord
from torch_npu_backend._base.resetting import add_record
from torch_npu_backend._devices.contract import Device, Executable
from torch_npu_backend._run import files, settings, structure
from torch_npu_backend._run.arguments import Signature
from torch_npu_backend._run.expressions import Json
from torch_npu_backend._run.padding import Padded
from torch_npu_backend._run.replay import tried_here
from torch_npu_backend._run.steps import Launcher, Plan

TOO_MANY = "export it with a larger max_programs, which limits the traces for sizes of 1"
NO_VARIANTS = (
    "an earlier version wrote this package, and at a size of 1 it takes the path that the model "
    "takes at larger ones; export it again"
)


class Package:
    """A loaded model. Threads may call it at the same time, unless it writes to its buffers."""

    def __init__(self, contents: files.Contents, options: Options) -> None:
        manifest = contents.manifest
        names = {manifest["device"], *(entry["device"] for entry in manifest["programs"])}
        devices = {name: settings.open_for_use(name, options) for name in names}
        settings.warn_of_ignored_options(manifest["device"], devices[manifest["device"]])
        self._mapped = contents.mapped
        executables = _load_programs(contents, devices)

        def launcher(step: Json) -> Executable | None:
            return executables[step["program"]]

        self._general = Variant(manifest, contents.weights, launcher)
        self._small: dict[frozenset[tuple[str, int]], Variant | str] = {
            frozenset(entry["fixed"].items()): entry.get("refusal")
            or Variant(entry, contents.weights, launcher)
            for entry in manifest.get("variants", ())
        }
        self._padded = _padded_variant(contents, executables)
        self._record = _record(manifest, devices[manifest["device"]], executables)
        self._reported: set[Plan] = set()
        add_record(self._record)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            leaves = self._general.signature.leaves(args, kwargs)
            variant, sizes = self._choose(leaves)
            values, copies = variant.signature.bind(leaves, sizes)
            plan = variant.plans.get(None) or variant.plans[tuple(sizes.values())]
            if plan not in self._reported:
                self._reported.add(plan)
                self._record.add_fallbacks(plan.fallbacks)
            self._require_unchanged()
            results = plan.run(values)
            self._require_unchanged()
            for argument, copy in copies:
                argument.copy_(copy)
        return structure.unflatten(variant.result, iter(results))

    def _choose(self, leaves: Sequence[Any]) -> tuple["Variant", dict[str, int]]:
        """The trace that holds for this call, and the values of its symbols."""
        signature = self._general.signature
        sizes = signature.sizes(leaves)
        if self._padded and signature.has_size_one(sizes):
            warn_once("package size 1", NO_VARIANTS)
            return self._padded, sizes
        if not (small := signature.too_small(sizes)):
            return self._general, sizes
        variant = self._small.get(frozenset(small.items()), TOO_MANY)
        if isinstance(variant, str):
            raise ValueError(
                f"the package takes no call in which {signature.describe(small)}: {variant}"
            )
        return variant, variant.signature.sizes(leaves)

    def _require_unchanged(self) -> None:
        for file in self._mapped:
            file.require_unchanged()


class Variant:
    """One trace of the model."""

    def __init__(self, data: Json, parts: dict[str, torch.Tensor], launcher: Launcher) -> None:
        self.signature, self.result = Signature(data["signature"]), data["signature"]["result"]
        self.plans: dict[tuple[int, ...] | None, Plan] = {}
        for entry in data["plans"]:
            sizes = None if entry["sizes"] is None else tuple(entry["sizes"])
            self.plans[sizes] = Plan(entry, self.signature.names, parts, launcher)


def _load_programs(
    contents: files.Contents, devices: Mapping[str, Device]
) -> list[Executable | None]:
    """None for a CPU program that needs a compiler which is missing, if PyTorch can stand in."""
    manifest = contents.manifest
    plans = [
        p for entry in (manifest, *manifest.get("variants", ())) for p in entry.get("plans", ())
    ]
    needed = {s.get("program") for plan in plans for s in plan["steps"] if "in_pytorch" not in s}
    executables: list[Executable | None] = []
    for number, entry in enumerate(manifest["programs"]):
        device = devices[entry["device"]]
        try:
            executables.append(tried_here(device, contents.programs[number]))
        except DeviceError:
            if number in needed or entry["device"] != DEFAULT or device.info().available:
                raise
            executables.append(None)
    return executables


def _padded_variant(
    contents: files.Contents, executables: Sequence[Executable | None]
) -> Variant | None:
    """For a package that lets a size of 1 reach programs which were built for larger ones."""
    manifest = contents.manifest
    if "variants" in manifest or not manifest["signature"]["symbols"]:
        return None
    stored = {name for plan in manifest["plans"] for name in plan["weights"]}

    def launcher(step: Json) -> Executable | None:
        executable, program = executables[step["program"]], manifest["programs"][step["program"]]
        if executable is None or program["device"] != DEFAULT:
            return executable  # an NPU gets a copy of each tensor
        names = [port["value"].get("value") for port in step["inputs"]]
        varying = [position for position, name in enumerate(names) if name not in stored]
        return Padded(executable, varying, program["manifest"].get("updated", ()))

    return Variant(manifest, contents.weights, launcher)


def _record(
    manifest: Json, device: Device, executables: Sequence[Executable | None]
) -> GraphRecord:
    name, plan = manifest["device"], manifest["plans"][0]
    mode = "cpu" if name == DEFAULT else device.info().mode  # asking would try the C++ compiler
    record = GraphRecord(name, mode, plan["regions"], Counter(plan["ops"]))
    record.add_fallbacks([Fallback(**fallback) for fallback in plan["fallbacks"]])
    for entry, executable in zip(manifest["programs"], executables, strict=True):
        if executable is None:
            continue
        kernels, peak = entry["manifest"]["kernels"], entry["manifest"]["peak_live_bytes"] or 0
        workspace = executable.workspace_bytes(entry["example_sizes"])
        listed = record.programs if entry["device"] == name else record.helper_programs
        memory = entry["manifest"].get("memory", [])
        listed.append(ProgramRecord(files.KEY, "package", kernels, workspace, peak, memory))
    return record
