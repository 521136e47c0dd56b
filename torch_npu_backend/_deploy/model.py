"""A package as `model.cpp`, and the weight file that goes with it."""

from collections.abc import Mapping
from typing import Any

from npu_codegen.formats.cpp import Tables, braces, string_literal
from npu_codegen.ir.sizes import extent
from torch_npu_backend._base.errors import PackageError
from torch_npu_backend._deploy.methods import MethodWriter
from torch_npu_backend._deploy.programs import program_row
from torch_npu_backend._deploy.steps import weight_key
from torch_npu_backend._deploy.templates import filled
from torch_npu_backend._deploy.values import require_rank, type_code
from torch_npu_backend._deploy.weight_file import WeightFile
from torch_npu_backend._devices.contract import Deployment
from torch_npu_backend._run.files import Contents
from torch_npu_backend._run.plan import Weight


def render_model(
    contents: Contents, deployments: Mapping[str, Deployment], name: str
) -> tuple[bytes, WeightFile]:
    manifest, tables, file = contents.manifest, Tables(), WeightFile()
    weights = {weight_key(w): w for plan in manifest.plans() for w in plan.weights.values()}
    writer = MethodWriter(tables, {key: at for at, key in enumerate(weights)})
    infos = [writer.info(*each) for each in manifest.methods.items()]
    methods = list(map(writer.method, manifest.methods.values()))
    stored = _stored(contents, list(weights.values()), file, tables)

    devices, programs = [], []
    for device, deployment in deployments.items():
        blobs = (braces(file.add(blob), len(blob)) for blob in deployment.blobs)
        devices.append(braces(f"link_{device}", tables.add("Extent", blobs)))
    owners = [list(deployments).index(program.device) for program in manifest.programs]
    for at, (owner, program) in enumerate(zip(owners, manifest.programs, strict=True)):
        programs.append(program_row(tables, owner, owners[:at].count(owner), program.manifest))

    package = braces(
        *map(string_literal, (manifest.device, f"{name}.weights")),
        string_literal(file.header()),
        file.nbytes,
        f"{file.checksum}u",
        tables.add("NpuMethodInfo", infos),
        tables.add("Method", methods),
        tables.add("Device", devices),
        tables.add("StoredProgram", programs),
        *stored,
        writer.value_count,
    )
    functions = writer.functions.items()
    source = filled(
        "model.cpp",
        name=name,
        links="\n".join(f"Linked link_{device}();" for device in deployments),
        declarations="\n".join(f"void {function}(Run& run);" for _, function in functions),
        tables=tables.source(),
        functions="\n\n".join(f"void {f}(Run& run) {{\n{body}}}" for body, f in functions),
        package=package,
    )
    return source, file


def _stored(
    contents: Contents, weights: list[Weight], file: WeightFile, tables: Tables
) -> list[str]:
    """The tables of the state, the weights, and their layouts."""
    manifest, parts = contents.manifest, contents.weights
    starts = {
        name: -1 if name in manifest.zeros else file.add(parts[name].numpy().data)
        for name in dict.fromkeys([*(weight.tensor for weight in weights), *manifest.state])
    }
    state = {name: at for at, name in enumerate(manifest.state)}
    places: dict[Any, int] = {}
    layouts: list[int] = []
    rows = []
    for weight in weights:
        name, shape, strides = weight.tensor, weight.shape, weight.strides
        require_rank(len(shape))
        end = 0 if 0 in shape else weight.offset + extent(tuple(shape), tuple(strides))
        if end * weight.dtype.itemsize > len(parts[name]):
            raise PackageError(f"the weight {name!r} declares a size past the end of its bytes")
        if (layout := (weight.offset, len(shape), *shape, *strides)) not in places:
            places[layout] = len(layouts)
            layouts += layout
        rows.append(
            braces(starts[name], state.get(name, -1), places[layout], type_code(weight.dtype))
        )
    extents = (braces(starts[name], len(parts[name])) for name in state)
    return [tables.add("Extent", extents), tables.add("Weight", rows), tables.add("i64", layouts)]
