"""A loaded context binary, and the checks of what it has computed."""

import functools
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch

from npu_codegen.ir.graph import Origin
from npu_codegen.ir.half import LARGEST_HALF
from npu_codegen.targets.hexagon.checks import LARGE_RESULT, RangeCheck
from torch_npu_backend._base import tracing
from torch_npu_backend._base.artifact import Artifact
from torch_npu_backend._devices.contract import MAY_RESCALE, Declined, Fault, declining
from torch_npu_backend._devices.hexagon.boundary import Input, extremes
from torch_npu_backend._devices.hexagon.state import bring_up_to_date, write_rows
from torch_npu_backend._devices.hexagon.timing import OpTimer
from torch_npu_backend._devices.mirrors import Mirror, mark_current_after_writes, mirrors_of
from torch_npu_backend._devices.rows import RowWriter

# Takes the names of the outputs and the inputs by name.
Run = Callable[[Sequence[str], Mapping[str, np.ndarray]], list[np.ndarray]]


class HexagonExecutable:
    def __init__(
        self, artifact: Artifact, run: Run, mode: str, timer: OpTimer | None = None
    ) -> None:
        manifest = artifact.manifest
        self._run, self._origins = run, manifest["origins"]
        self._inputs = [port and Input.read(port) for port in manifest["inputs"]]
        self._results, self._updates = manifest["results"], manifest["updates"]
        self._writer = RowWriter(manifest)
        self._mirrored, self._mirrors = manifest["mirrored"], mirrors_of("hexagon")
        self._index_flags = manifest["checks"]  # each is not zero if an index was out of range
        self._measurements = manifest["measurements"]
        self._watched = manifest["watched"]
        self._watch = [RangeCheck(**check) for check in manifest["watch"]]
        self._may_rescale = manifest[MAY_RESCALE]
        self._timer = timer
        self._span = functools.partial(
            tracing.span, "aicore", "qnn_graph", manifest["origins"], mode=mode
        )

    def workspace_bytes(self, sizes: Sequence[int]) -> int:
        return 0  # the vendor's runtime plans its own, and doesn't say how much

    def __call__(
        self, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor], sizes: Sequence[int]
    ) -> None:
        watched = self._watched and declining.get()
        with tracing.span("copy", "inputs", bytes_moved=sum(x.nbytes for x in inputs)):
            mirrors = {at: self._mirrors.of(inputs[at]) for at in self._mirrored}
            # A program that only writes to a tensor keeps up the copy that another has made.
            mirrors = {at: m for at, m in mirrors.items() if self._inputs[at] or m.is_current}
            feeds, measured = self._feeds(inputs, mirrors, watched)
        arrays = iter(self._launch(self._results + self._measurements + self._index_flags, feeds))
        results = [torch.from_numpy(next(arrays)) for _ in self._results]
        inner = [end for _ in self._measurements for end in next(arrays).tolist()]
        returned, whole = self._writer.allocate(), [inputs[at] for at in self._writer.whole]
        targets = [*outputs, *returned, *whole]
        with tracing.span("copy", "outputs", bytes_moved=sum(x.nbytes for x in targets)):
            if watched:  # first, since an overflow can make a bad index
                self._check(measured, results, inner)
            if any(flag.any() for flag in arrays):
                raise Fault("an index is out of range", IndexError)
            fresh = len(targets) - len(whole)
            _fill(targets[:fresh], results[:fresh])
            write_rows(self._writer.rows(inputs, returned), inputs, mirrors)
            _fill(whole, results[fresh:])
            mark_current_after_writes(mirrors, inputs, self._updates)

    def _launch(self, names: Sequence[str], feeds: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        if self._timer and (arrays := self._timer.run(names, feeds)) is not None:
            return arrays
        with self._span():
            return self._run(names, feeds)

    def _feeds(
        self, inputs: Sequence[torch.Tensor], mirrors: Mapping[int, Mirror], watched: bool
    ) -> tuple[dict[str, np.ndarray], list[float]]:
        feeds, measured = {}, []
        for position, (port, given) in enumerate(zip(self._inputs, inputs, strict=True)):
            ends = [0.0, 0.0]
            if port and position in mirrors:
                narrowed = bring_up_to_date(mirrors[position], given)
                ends, feeds[port.name] = narrowed.ends, port.narrowed(narrowed.values)
                if watched:
                    port.admit(given.detach(), max(ends[1], -ends[0]))
            elif port:
                tensor = port.clamped(given)
                port.check_indices(tensor)
                if watched or (declining.get() and not tensor.is_floating_point()):
                    ends = extremes(tensor)
                    port.admit(tensor, max(ends[1], -ends[0]))
                feeds[port.name] = port.narrowed(tensor)
            measured += ends
        return feeds, measured

    def _check(
        self, of_inputs: list[float], results: Sequence[torch.Tensor], inner: list[float]
    ) -> None:
        ends = [extremes(x) if x.is_floating_point() else [0, 0] for x in results]
        measured = [*of_inputs, *(end for pair in ends for end in pair), *inner]
        failed = [check for check in self._watch if not check.passes(measured)]
        # Giving up a shortcut is no use if the call fails another check too.
        if check := min(failed, key=lambda check: bool(check.shortcut), default=None):
            origins = (Origin(**self._origins[number]) for number in check.origins)
            rescalable = check.rescalable and self._may_rescale
            raise Declined(check.reason, next(origins, None), rescalable, check.shortcut)
        # The bounds rule this out, unless the NPU has a fault of its own.
        if not all(-LARGEST_HALF < least <= most < LARGEST_HALF for least, most in ends):
            last = Origin(**self._origins[-1]) if self._origins else None
            raise Declined(LARGE_RESULT, last)


def _fill(targets: Sequence[torch.Tensor], results: Sequence[torch.Tensor]) -> None:
    for target, result in zip(targets, results, strict=True):
        target.detach().copy_(result.view(target.shape))
