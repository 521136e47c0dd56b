"""`host`'s part of a deployed project: the sources that its programs carry, and their driver."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from npu_codegen.errors import Unsupported
from npu_codegen.formats.cpp import Tables, braces, string_literal
from npu_codegen.targets.host import deployed
from torch_npu_backend._base.artifact import Artifact, Data
from torch_npu_backend._devices.contract import Deployment
from torch_npu_backend._devices.host.flags import PORTABLE_FLAGS
from torch_npu_backend._devices.host.manifest import (
    SOURCES,
    files_in,
    is_generated,
    place_of,
    preparation_of,
)

DLPACK = "ATen/dlpack.h"
TORCH_HEADER = re.compile(rb'^\s*#\s*include\s*[<"]((?:ATen|c10|torch)/[^>"]+)', re.MULTILINE)


def deployment(programs: Sequence[Artifact], name: str) -> Deployment:
    parts, everything, rows = _Parts(name), list(programs), []
    for number, program in enumerate(everything):  # which gains the preparations on the way
        preparation = preparation_of(program)
        parts.add_sources(number, program)
        rows.append(parts.describe(program, len(everything) if preparation else -1))
        everything += [preparation] if preparation else []
    tables, files = parts.tables, parts.files
    origins = tables.add("const char*", map(string_literal, parts.origins))
    described = braces(tables.add("Described", rows), origins)
    finders = [parts.finder(kernel) for kernel in parts.custom.values()]
    files["programs.cpp"] = deployed.description_unit(finders, tables, described)
    files["entries.cpp"] = deployed.entries_unit(len(everything))
    units = [f"host/{path}" for path in files if path.endswith(".cpp")]
    lists = {
        "native_sources": [path for path in units if path.startswith("host/kernels/")],
        "generated_sources": [p for p in units if p.startswith(("host/programs/", "host/entries"))],
        "kernel_options": list(PORTABLE_FLAGS),
        "custom_kernels": list(parts.custom.values()),
    }
    return Deployment(files | deployed.driver_files(lists), parts.blobs)


@dataclass
class _Parts:
    name: str
    files: dict[str, Data] = field(default_factory=dict)
    blobs: list[Data] = field(default_factory=list)
    tables: Tables = field(default_factory=Tables)
    origins: dict[str, int] = field(default_factory=dict)
    recipes: dict[str, int] = field(default_factory=dict)
    custom: dict[tuple[str, str], str] = field(default_factory=dict)  # by source and symbol

    def finder(self, kernel: str) -> str:
        return f"npu_{self.name}_{kernel}_address"

    def add_sources(self, number: int, program: Artifact) -> None:
        units = []
        for file, text in files_in(program, SOURCES).items():
            if not re.fullmatch(r"\w+\.(h|cpp)", file, re.ASCII):
                raise Unsupported(f"{file!r} is not the name of a source file")
            if is_generated(file):
                units.append(text.decode())
            elif file not in deployed.DRIVER_SOURCES:  # a project has this release's
                self.files[f"kernels/{file}"] = text
        self.files[f"programs/{number}.cpp"] = deployed.program_unit(number, units)

    def describe(self, program: Artifact, preparation: int) -> str:
        """Its `Described`, of deployed.h."""
        manifest, tables = program.manifest, self.tables
        frozen = manifest.get("preparation", {"positions": [], "values": []})
        values = [
            braces(
                self.recipes.setdefault(value["digest"], len(self.recipes)),
                value["nbytes"],
                value["skippable"],
                tables.add("int", value["sources"]),
            )
            for value in frozen["values"]
        ]
        places = (place_of(manifest, task) for task in range(len(manifest["tasks"])))
        return braces(
            manifest["arguments"],
            manifest["streams"],
            tables.add("Constant", (self._constant(c, program) for c in manifest["constants"])),
            tables.add("int", (self.origins.setdefault(p, len(self.origins)) for p in places)),
            preparation,
            tables.add("int", frozen["positions"]),
            tables.add("Prepared", values),
        )

    def _constant(self, entry: dict[str, Any], program: Artifact) -> str:
        data = program.files[entry.get("source", entry["file"])]
        if "symbol" not in entry:
            self.blobs.append(data)
            return braces(len(self.blobs) - 1)
        if "source" in entry:
            return braces(-1, self.finder(self._custom_kernel(entry, bytes(data))))
        self.files[entry["file"]] = data
        return braces(
            -1, "nullptr", *map(string_literal, (f"host/{entry['file']}", entry["symbol"]))
        )

    def _custom_kernel(self, entry: dict[str, Any], source: bytes) -> str:
        symbol = entry["symbol"]
        if not re.fullmatch(r"[A-Za-z_]\w*", symbol, re.ASCII):
            raise Unsupported(f"a custom kernel's symbol, {symbol!r}, is no name in C")
        for header in map(bytes.decode, TORCH_HEADER.findall(source)):
            if header != DLPACK:
                raise Unsupported(f"the custom kernel {symbol} includes {header}, of PyTorch")
            include = Path(torch.__file__).parent / "include"
            self.files[f"custom/{DLPACK}"] = (include / DLPACK).read_bytes()
        kernel = self.custom.setdefault((entry["source"], symbol), f"custom{len(self.custom)}")
        self.files[f"custom/{kernel}.cpp"] = source
        self.files[f"custom/{kernel}_address.cpp"] = deployed.address_unit(
            symbol, self.finder(kernel)
        )
        return kernel
