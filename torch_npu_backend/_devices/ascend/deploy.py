"""`ascend`'s part of a deployed project. Its kernels are finished when the project is built."""

import re
from collections.abc import Iterable, Mapping, Sequence
from string import Template

from npu_codegen.errors import Unsupported
from npu_codegen.formats.cpp import Tables, braces, string_literal
from torch_npu_backend._base.artifact import Artifact, Data
from torch_npu_backend._devices.ascend import cann, kernels
from torch_npu_backend._devices.ascend.description import describe
from torch_npu_backend._devices.ascend.finish import NATIVE, TASKS
from torch_npu_backend._devices.contract import Deployment

NOT_SHIPPED = ("library.cpp", "programs.cpp.in")
PROGRAM = 'namespace npu::ascend::program{0} {{\n#include "programs/{0}.inc"\n}}\n'
BINARY = 'const char {0}[] =\n#include "{0}.inc"\n    ;\n'
NOTES = """## Ascend

Building needs CANN: source its `set_env.sh`, or give CMake its folder as `-DNPU_CANN`. The kernels
are built for the {chip}, or for the chip that `-DNPU_SOC` names, by the `bishengir-compile`
that is in CANN, on `PATH`, or named by `-DNPU_KERNEL_COMPILER`. Running needs CANN too.

This code has run only on a stand-in for CANN, and never on hardware.
"""


def deployment(programs: Sequence[Artifact]) -> Deployment:
    if (chip := programs[0].manifest["chip"]) not in cann.CHIPS:
        raise Unsupported(f"its chip, {chip!r}, is not one of {', '.join(cann.CHIPS)}")
    constants = _shared(programs, "constants", "constants/{}")
    texts = _shared(programs, "binaries", "kernels/{}.mlir")
    if bad := [name for name in texts if not re.fullmatch(r"fused_\w+", name, re.ASCII)]:
        raise Unsupported(f"{bad[0]!r} is not the name of a kernel")

    paths = (path for path in sorted(NATIVE.iterdir()) if path.name not in NOT_SHIPPED)
    files: dict[str, Data] = {path.name: path.read_bytes() for path in paths}
    files["device.cmake"] = _settings(chip, texts).encode() + files["device.cmake"]
    files["programs.cpp"] = _programs_unit(programs, list(constants), texts).encode()
    files |= {f"programs/{at}.inc": each.files[f"src/{TASKS}"] for at, each in enumerate(programs)}
    files |= {f"kernels/{name}.mlir": text for name, text in texts.items()}
    return Deployment(files, list(constants.values()), notes=NOTES.format(chip=chip))


def _shared(programs: Sequence[Artifact], listed: str, path: str) -> dict[str, Data]:
    """Files that are named by their content, each once."""
    return {n: each.files[path.format(n)] for each in programs for n in each.manifest[listed]}


def _programs_unit(
    programs: Sequence[Artifact], digests: Sequence[str], binaries: Iterable[str]
) -> str:
    tables, blobs = Tables(), {digest: at for at, digest in enumerate(digests)}

    def texts(items: Iterable[str]) -> str:
        return tables.add("const char*", map(string_literal, items))

    def described(number: int, program: Artifact) -> str:
        manifest, found = program.manifest, describe(program.manifest)
        own = (braces(name, f"sizeof {name} - 1") for name in manifest["binaries"])
        constants = [blobs[digest] for digest in manifest["constants"]]
        return braces(
            f"&program{number}::npu_program",
            tables.add("NpuBlob", own),
            *(tables.add("i64", n) for n in (constants, found.rows, found.updates, found.patched)),
            *(texts(found.tasks), found.checks, found.watches_overflow),
        )

    deployed = braces(
        tables.add("Described", [described(*each) for each in enumerate(programs)]),
        *map(texts, (digests, cann.VARIABLES, cann.USUAL_ROOTS, cann.LIBRARIES, cann.CHIPS)),
        *(string_literal(cann.REMEDY), "NPU_CANN", "NPU_SOC", "NPU_BLOCKS"),
    )
    return Template((NATIVE / "programs.cpp.in").read_text("utf-8")).substitute(
        programs="".join(map(PROGRAM.format, range(len(programs)))),
        binaries="".join(map(BINARY.format, binaries)),
        tables=tables.source(),
        deployed=deployed,
    )


def _settings(chip: str, names: Iterable[str]) -> str:
    """The variables that device.cmake reads."""
    lists: Mapping[str, Iterable[object]] = {
        "chip": [chip],
        "chips": cann.CHIPS,
        "chip_blocks": cann.CHIPS.values(),
        "chip_targets": (cann.TWINS.get(each, each) for each in cann.CHIPS),
        "cann_variables": cann.VARIABLES,
        "cann_roots": cann.USUAL_ROOTS,
        "cann_folders": kernels.CANN_FOLDERS,
        "compiler_flags": kernels.FLAGS,
        "store_once": [kernels.STORE_ONCE],
        "smaller_tiles": kernels.SMALLER_TILES,
        "mlir_kernels": names,
    }
    return "".join(f"set({k} {' '.join(map(str, items))})\n" for k, items in lists.items()) + "\n"
