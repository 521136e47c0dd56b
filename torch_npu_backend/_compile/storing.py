"""From a bundle's programs to what a package holds of them, with nothing in it twice."""

import hashlib

from torch_npu_backend._base.artifact import CONSTANTS, Artifact, Data
from torch_npu_backend._compile.job import Job
from torch_npu_backend._compile.planning import Bundle
from torch_npu_backend._compile.programs import Program
from torch_npu_backend._devices import open_device
from torch_npu_backend._run.manifest import StoredProgram

LEAST_WEIGHT_BYTES = 1024  # a smaller constant stays with its program


def store_programs(job: Job, bundle: Bundle) -> tuple[list[StoredProgram], dict[str, Data]]:
    """The manifest's programs, and the archive's members. Constants join the bundle's weights."""
    artifacts, programs = _for_package(job, bundle.programs), []
    members: dict[str, Data] = {}
    by_digest: dict[bytes, str] = {}
    for number, program in enumerate(bundle.programs):
        artifact, files, constants = artifacts[program], {}, {}
        for name, data in artifact.files.items():
            if name.startswith(CONSTANTS) and len(data) >= LEAST_WEIGHT_BYTES:
                constants[name] = bundle.store.add_bytes(data)
            else:
                member = f"programs/{number}/{name}"
                files[name] = by_digest.setdefault(hashlib.sha256(data).digest(), member)
                members[files[name]] = data
        sizes = program.example_sizes
        programs.append(StoredProgram(program.device, sizes, files, constants, artifact.manifest))
    return programs, members


def _for_package(job: Job, programs: list[Program]) -> dict[Program, Artifact]:
    artifacts: dict[Program, Artifact] = {}
    for name in dict.fromkeys(program.device for program in programs):
        helps = name != job.record.device
        device = open_device(name, job.options) if helps else job.device
        own = [program for program in programs if program.device == name]
        built = [(program.graph, program.artifact) for program in own if program.graph]
        artifacts.update(zip(own, device.for_package(built, helps), strict=True))
    return artifacts
