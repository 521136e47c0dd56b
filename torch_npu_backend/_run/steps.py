"""Runs the steps of a plan that `plan.py` described."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from torch_npu_backend._base.errors import DeviceError, PackageError
from torch_npu_backend._base.float_status import note_overflow
from torch_npu_backend._base.report import Fallback
from torch_npu_backend._devices.contract import Declined, Executable, Fault
from torch_npu_backend._run import weights
from torch_npu_backend._run.arguments import TensorSpec
from torch_npu_backend._run.expressions import Json, decode

Step = Callable[[dict[str, Any]], None]
# The executable for a step that launches a program, or None if this machine can't run that.
Launcher = Callable[[Json], Executable | None]


class Plan:
    def __init__(
        self,
        data: Json,
        given: Sequence[str],
        parts: dict[str, torch.Tensor],
        launcher: Launcher,
    ) -> None:
        self.fallbacks = [Fallback(**fallback) for fallback in data["fallbacks"]]
        self._weights = {name: weights.view(e, parts) for name, e in data["weights"].items()}
        defined, steps = {*given, *self._weights}, []
        for entry, executable in _runnable(data["steps"], launcher):
            reads: set[str] = set()
            if "program" in entry:
                step = _launch(entry, executable, reads)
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


def _runnable(steps: Json, launcher: Launcher) -> Iterator[tuple[Json, Executable | None]]:
    for entry in steps:
        if entry.get("program") is None:
            yield entry, None
        elif executable := launcher(entry):
            yield entry, executable
        else:
            yield from ((step, None) for step in entry["in_pytorch"])


def _require_defined(reads: set[str], defined: set[str]) -> None:
    if unknown := reads - defined:
        raise PackageError(f"it reads the value {min(unknown)!r}, which nothing defines")


def _compute(entry: Json, reads: set[str]) -> Step:
    name, evaluate = entry["name"], decode(entry["compute"], reads)

    def compute(values: dict[str, Any]) -> None:
        values[name] = evaluate(values)

    return compute


def _launch(entry: Json, executable: Executable | None, reads: set[str]) -> Step:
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
            if declined.origin:
                note_overflow(declined.origin)
            raise DeviceError(
                f"the region that starts at {source} can't run this call: {declined}. "
                "A package has no copy of its regions for the CPU to take over"
            ) from None
        values.update(zip(results, outputs, strict=True))

    return launch
