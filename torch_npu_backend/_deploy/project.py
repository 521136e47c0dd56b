"""The steps from a package to a project."""

import operator
import re
import unicodedata
from collections.abc import Iterator, Mapping
from pathlib import Path

from npu_codegen.errors import Unsupported
from npu_codegen.ir.graph import Origin
from torch_npu_backend._base.errors import OptionError, PackageError, UnsupportedError
from torch_npu_backend._deploy.folder import Files, is_inside, write_project
from torch_npu_backend._deploy.model import render_model
from torch_npu_backend._deploy.readme import render_example, render_readme
from torch_npu_backend._deploy.templates import filled, runtime_files
from torch_npu_backend._deploy.views import with_plain_views
from torch_npu_backend._devices.contract import Deployment, Device
from torch_npu_backend._run import files, settings
from torch_npu_backend._run.expressions import function_name
from torch_npu_backend._run.manifest import FORMAT, FORWARD
from torch_npu_backend._run.plan import Aten, Launch

NAME = re.compile(r"[A-Za-z0-9]+(_[A-Za-z0-9]+)*")


def deploy(
    package: Path, folder: Path, name: str | None = None, libraries: Path | None = None
) -> str:
    """Returns the name that the library and its function have. `libraries` is a folder that has
    the vendor's, in place of those that are installed."""
    if name is not None and not NAME.fullmatch(name):
        raise OptionError(f"bad name {name!r}: use letters and digits, with single _ between them")
    name = name or _name_from(package.stem)
    with files.reading(package):
        contents = files.read(package)
    try:
        project = _project(contents, name, libraries)
    except Unsupported as unsupported:
        raise UnsupportedError(f"can't deploy {package}: {unsupported}") from None
    try:  # a project holds all that its package does, so it is no less private
        write_project(folder, project, package.stat().st_mode & 0o666 | 0o600)
    except OSError as error:
        raise PackageError(f"can't deploy to {folder}: {error}") from error
    return name


def _name_from(stem: str) -> str:
    unaccented = unicodedata.normalize("NFKD", stem).encode("ascii", "ignore").decode()
    return "_".join(re.findall(r"[A-Za-z0-9]+", unaccented))[:64].rstrip("_") or "model"


def _project(contents: files.Contents, name: str, libraries: Path | None) -> Files:
    manifest = contents.manifest
    if contents.format != FORMAT:
        raise Unsupported(
            "an earlier version wrote it, so it has no trace for a size of 1 and no trial of its "
            "NPU programs, and only npu.load can make up for that. Export the model again"
        )
    options = settings.package_options(manifest, {})
    names = dict.fromkeys(program.device for program in manifest.programs)
    devices = {device: settings.open_installed(device, options) for device in names}
    for plan in manifest.plans():
        plan.steps[:] = list(with_plain_views(plan.steps))
    _require_no_pytorch(contents, devices)
    deployments = {device: _deployment(contents, device, devices[device], name) for device in names}
    copied = {
        f"{d}/{p}": data for d in names for p, data in devices[d].libraries(libraries).items()
    }
    if libraries and not copied:
        raise Unsupported("it takes no vendor's libraries along, so leave out --libraries")
    model, weights = render_model(contents, deployments, name)
    example, runtime = render_example(manifest.methods[FORWARD], name), runtime_files()
    interface = runtime["runtime/npu.h"].decode()
    written = {
        "CMakeLists.txt": filled("CMakeLists.txt", name=name, devices=" ".join(devices)),
        "README.md": render_readme(
            manifest, name, example, (d.notes for d in deployments.values())
        ),
        "example.cpp": example,
        f"include/npu_{name}.h": filled("model.h", name=name, interface=interface),
        "model.cpp": model,
        **runtime,
        **copied,
        **{f"{d}/{path}": data for d in names for path, data in deployments[d].files.items()},
    }
    if outside := [path for path in written if not is_inside(path)]:
        raise Unsupported(f"it names the path {outside[0]!r}, which leaves the project")
    return {path: [data] for path, data in written.items()} | {f"{name}.weights": weights.pieces()}


def _deployment(contents: files.Contents, called: str, device: Device, name: str) -> Deployment:
    pairs = zip(contents.manifest.programs, contents.programs, strict=True)
    own = [artifact for stored, artifact in pairs if stored.device == called]
    if not NAME.fullmatch(called) or (deployment := device.deploy(own, name)) is None:
        raise Unsupported(f"the {called} device has no driver for programs without Python")
    return deployment


def _require_no_pytorch(contents: files.Contents, devices: Mapping[str, Device]) -> None:
    lines = dict.fromkeys(
        f"\n  {origin.op}{f' in {origin.module}' if origin.module else ''} at {origin.source}"
        for origin in _needing_pytorch(contents, devices)
    )
    if lines:
        raise Unsupported(
            f"these ops need PyTorch's own kernels, which a deployed model lacks:{''.join(lines)}\n"
            "Write them with other ops, or as custom ops that have a npu.custom_kernel"
        )


def _needing_pytorch(contents: files.Contents, devices: Mapping[str, Device]) -> Iterator[Origin]:
    manifest = contents.manifest
    for plan in manifest.plans():
        near = "the model's inputs"  # for a view, which has no origin
        for step in plan.steps:
            near = f"the region from {step.source}" if isinstance(step, Launch) else near
            if isinstance(step, Aten) and step.value.function is not operator.getitem:
                op = str(function_name(step.value.function))
                yield step.fallback or Origin(op, f"a step after {near}")
    for stored, artifact in zip(manifest.programs, contents.programs, strict=True):
        yield from devices[stored.device].needing_pytorch(artifact)
