"""The `ascend` device's side of the contract.

Loading a package needs no compiler of ours, so only `build` and `deploy` import it.
"""

import ctypes
import functools
import shlex
import threading
from collections.abc import Sequence
from pathlib import Path

from npu_codegen.ir.graph import Graph, Node
from npu_codegen.targets.ascend.target import TARGET
from torch_npu_backend._base.artifact import Artifact
from torch_npu_backend._base.dump import Dump
from torch_npu_backend._base.errors import DeviceError, OptionError
from torch_npu_backend._base.keys import cache_key
from torch_npu_backend._base.options import Options, nearest
from torch_npu_backend._devices.ascend import finish
from torch_npu_backend._devices.ascend.cann import CHIPS, Cann, find_cann, open_session
from torch_npu_backend._devices.ascend.executable import AscendExecutable
from torch_npu_backend._devices.ascend.kernels import NO_COMPILER, find_kernel_compiler
from torch_npu_backend._devices.contract import Deployment, Device, DeviceInfo
from torch_npu_backend._devices.toolchain import find_compiler, open_library, why_no_compiler

DRIVER_VERSION = Path("/usr/local/Ascend/driver/version.info")

# Loaded once for each CANN, so that programs share its memory and take turns.
_drivers: dict[Cann, ctypes.CDLL] = {}
_loading = threading.Lock()


class AscendDevice(Device):
    target = TARGET
    needs_selftest = True

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._cann = find_cann()
        self._kernel_compiler = find_kernel_compiler(self._cann)

    @functools.cached_property
    def _reason(self) -> str | None:
        try:
            open_session()
        except DeviceError as error:
            return str(error)
        return self.why_no_build() or (
            None if find_compiler(self.options.cache) else why_no_compiler()
        )

    @functools.cached_property
    def _chip(self) -> str:
        soc, known = self.options.soc, ", ".join(CHIPS)
        if soc is None:
            if self._reason:
                raise OptionError(f"name the chip with the option 'soc' ({known}): {self._reason}")
            return open_session().chip
        for chip in CHIPS:
            if "".join(soc.lower().split()).removeprefix("ascend") == chip[6:].lower():
                return chip
        raise OptionError(
            f"bad value {soc!r} for option 'soc': did you mean {nearest(soc, CHIPS)!r}? "
            f"Choose from {known}"
        )

    def info(self) -> DeviceInfo:
        return DeviceInfo("ascend", self._reason is None, "hardware", self._reason)

    def why_no_build(self) -> str | None:
        return None if self._kernel_compiler else NO_COMPILER

    def check_options(self) -> list[str]:
        self.identity()  # it raises for a bad `soc`
        in_turn = self.options.changed("streams") if self.options.check_overflow else []
        return super().check_options() + in_turn

    def identity(self) -> str:
        compiler = self._kernel_compiler and self._kernel_compiler.identity()
        return f"ascend {self._chip} {compiler} {self.options.check_overflow}"

    def refusal(self, node: Node) -> str | None:
        if node.op == "pool" and node.attrs["window"].dilation != (1, 1):
            return "the NPU pools only over two axes, without dilation"
        return super().refusal(node)

    def build(self, graph: Graph, dump: Dump) -> Artifact:
        from torch_npu_backend._devices.ascend import build

        assert self._kernel_compiler
        return build.build(graph, self.options, self._kernel_compiler, self._chip, dump)

    def load(self, artifact: Artifact) -> AscendExecutable:
        """Finishes the build, for this machine's chip and CANN."""
        session, cann, cache = open_session(), self._cann, self.options.cache
        assert cann and self._kernel_compiler  # the device is available
        binaries = finish.build_binaries(artifact, self._kernel_compiler, session.chip, cache)
        with _loading:
            if cann not in _drivers:
                _drivers[cann] = open_library(finish.build_driver(cann, cache))
        tasks = open_library(finish.build_tasks(artifact, cann, cache))
        return AscendExecutable(artifact, session, _drivers[cann], tasks, binaries)

    def deploy(self, programs: Sequence[Artifact], name: str) -> Deployment:
        from torch_npu_backend._devices.ascend.deploy import deployment

        return deployment(programs)

    def note_selftest(self, passed: bool) -> None:
        assert self._cann
        record = Artifact({"passed_on": open_session().chip if passed else None}, {})
        self.options.cache.put(_selftest_key(self._cann), record)

    def has_passed_selftest(self) -> bool:
        """Loads none of CANN's libraries unless it has."""
        record = self._cann and self.options.cache.get(_selftest_key(self._cann))
        chip = record and record.manifest["passed_on"]
        return bool(chip) and self._reason is None and chip == open_session().chip

    def details(self) -> dict[str, str]:
        compiler = find_compiler(self.options.cache)
        assert self._cann and self._kernel_compiler and compiler  # the device is available
        try:
            driver = DRIVER_VERSION.read_text(errors="replace").partition("\n")[0]
        except OSError:
            driver = "unknown"
        return {
            "ascend chip": open_session().chip,
            "ascend driver": driver,
            "CANN": f"{self._cann.version()} in {self._cann.root}",
            "kernel compiler": f"{self._kernel_compiler.path}: {self._kernel_compiler.version()}",
            "C++ compiler": shlex.join(compiler.command),
        }


def _selftest_key(cann: Cann) -> str:
    return cache_key("ascend selftest", cann.identity())
