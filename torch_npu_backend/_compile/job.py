"""What a graph is compiled for, and what all of its compilations share."""

from collections.abc import Container
from dataclasses import dataclass
from enum import Enum, auto

from torch import fx

from torch_npu_backend._base.dump import Dump
from torch_npu_backend._base.options import Options
from torch_npu_backend._base.report import GraphRecord
from torch_npu_backend._devices.contract import Device
from torch_npu_backend._frontend.freeze import freezable


class Purpose(Enum):
    run = auto()
    compare = auto()  # an NPU's programs have no trial, so that their faults show
    export = auto()
    estimate = auto()  # nothing is tried or loaded, and what an NPU leaves is not compiled


@dataclass(frozen=True)
class Job:
    device: Device
    purpose: Purpose
    record: GraphRecord
    dump: Dump
    guarded_inputs: bool  # whether the inputs are sure to have their traced layouts

    @staticmethod
    def start(device: Device, purpose: Purpose, folder: str, guarded_inputs: bool = True) -> "Job":
        """`folder` names its part of `dump_dir`."""
        info, dump = device.info(), Dump(device.options.dump_dir).part(folder)
        return Job(device, purpose, GraphRecord(info.name, info.mode), dump, guarded_inputs)

    @property
    def options(self) -> Options:
        return self.device.options

    @property
    def exports(self) -> bool:
        """Whether its programs are stored, and not loaded."""
        return self.purpose in (Purpose.export, Purpose.estimate)

    @property
    def needs_trial(self) -> bool:
        return self.device.target.needs_trial and self.purpose in (Purpose.run, Purpose.export)

    def dump_graph(self, module: fx.GraphModule) -> None:
        self.dump.write("aten.txt", lambda: module.print_readable(False, include_stride=True))

    def baked_weights(self, module: fx.GraphModule, weights: Container[int]) -> list[int]:
        """The positions of those of `weights` that become constants of the device's programs."""
        bakes = self.device.target.bakes_weights and self.options.freeze is not False
        return freezable(module, weights) if bakes else []
