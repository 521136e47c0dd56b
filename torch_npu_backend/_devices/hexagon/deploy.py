"""`hexagon`'s part of a deployed project: its programs as blobs, their manifests as the tables of
`targets/hexagon/native/described.h`, and the driver."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from string import Template
from typing import Any

import onnx
import torch

from npu_codegen.errors import Unsupported
from npu_codegen.formats.cpp import Tables, braces, float_literal, string_literal
from npu_codegen.targets.hexagon import checks, half
from torch_npu_backend._base.artifact import Artifact, Data
from torch_npu_backend._base.options import Options
from torch_npu_backend._devices.contract import UNFINISHED, Deployment
from torch_npu_backend._devices.driver import TYPE_CODES
from torch_npu_backend._devices.hexagon import provider, vendor
from torch_npu_backend._devices.rows import rows_table

NATIVE = Path(checks.__file__).with_name("native")
LARGEST_MODEL = 2**31 - 2**20  # what ONNX's format can hold, less room for the rest
UNREAD = "{}"


def deployment(programs: Sequence[Artifact], options: Options) -> Deployment:
    if options.op_packages:
        raise Unsupported("it has op_packages, whose libraries are for the machine that built it")
    parts = _Parts(provider.choose_provider(options, "hardware").settings | vendor.SATURATE)
    tables, chip = parts.tables, _built_for(programs, options)
    description = braces(
        tables.add("Program", list(map(parts.describe, programs))),
        tables.add("Chip", _chips()),
        _text(chip),
        _text(str(provider.CHIPS[chip or provider.EMULATED_CHIP][0])),
        _text(vendor.SETUP_ADVICE),
    )
    numbers = half.LARGEST_HALF, half.LARGEST_WHOLE, half.SMALLEST_NORMAL, checks.ABSORBS
    reasons = (
        *(checks.LARGE_INTEGER, checks.LARGE_INPUT, checks.NOT_WHOLE),
        *(checks.ROUNDS_TO_ZERO, checks.SMALL_INPUT, checks.LARGE_RESULT),
    )
    rules = braces(*map(float_literal, numbers), *map(_text, reasons))
    files = {p.name: p.read_bytes() for p in sorted(NATIVE.iterdir()) if p.suffix != ".in"}
    source = _filled("programs.cpp", tables=tables.source(), description=description, rules=rules)
    compiles = any(UNFINISHED in program.manifest for program in programs)
    notes = _filled(
        "notes.md",
        chip=f"the {chip}" if chip else "the chip that runs them",
        steps="compiled and tried" if compiles else "tried",
    )
    return Deployment(files | {"programs.cpp": source.encode()}, parts.blobs, notes)


def _filled(file: str, /, **fields: str) -> str:
    return Template((NATIVE / f"{file}.in").read_text("utf-8")).substitute(fields)


def _text(text: str | None) -> str:
    return "nullptr" if text is None else string_literal(text)


def _built_for(programs: Sequence[Artifact], options: Options) -> str | None:
    """None if all are compiled where they run, or if hardware built them for itself."""
    if options.soc:
        return provider.chip_name(options.soc)
    identities = (program.manifest.get("passed_on", "").split() for program in programs)
    return provider.EMULATED_CHIP if any("emulator" in words for words in identities) else None


def _chips() -> Iterator[str]:
    for spelling, name in provider.SPELLINGS.items():
        yield braces(*map(_text, (spelling, name, str(provider.CHIPS[name][0]))))
    for name in provider.WITHOUT_FLOAT16:
        yield braces(*map(_text, (name.lower(), name, None)))


@dataclass
class _Parts:
    settings: Mapping[str, str]
    tables: Tables = field(default_factory=Tables)
    blobs: list[Data] = field(default_factory=list)
    constants: dict[str, str] = field(default_factory=dict)  # they are named by their content

    def describe(self, program: Artifact) -> str:
        manifest, files, tables = program.manifest, program.files, self.tables
        settings, key, constants = dict(self.settings), None, []
        if source := manifest.get(UNFINISHED):
            data = bytes(files[vendor.MODEL])
            model = onnx.load_model_from_string(data)
            settings |= provider.TUNED if source["tuned"] else {}
            key = "program-" + hashlib.sha256(data + repr(settings).encode()).hexdigest()[:32]
            constants = [self._constant(n, files[n]) for n in files if n != vendor.MODEL]
        else:
            model = _with_binary_inside(files)
            data = model.SerializeToString()
        graph, mirrored = model.graph, manifest["mirrored"]
        ports = {value.name: self._port(value) for value in (*graph.input, *graph.output)}
        inputs = [
            braces(
                *((ports[port["name"]], self._limits(**port["limits"])) if port else [UNREAD] * 2),
                at in mirrored,
            )
            for at, port in enumerate(manifest["inputs"])
        ]
        results, measurements = manifest["results"], manifest["measurements"]
        # As in Python, a check that a shortcut needs is the last to be named.
        watch = sorted(manifest["watch"], key=lambda check: bool(check.get("shortcut")))
        return braces(
            self._blob(data),
            _text(key),
            tables.add("Constant", constants),
            tables.add("Setting", (braces(*map(_text, pair)) for pair in settings.items())),
            tables.add("Input", inputs),
            tables.add("Port", (ports[n] for n in (*results, *measurements, *manifest["checks"]))),
            len(results),
            len(measurements),
            manifest["watched"],
            tables.add("RangeCheck", [self._check(check, manifest["origins"]) for check in watch]),
            tables.add("int", manifest["updates"]),
            tables.add("i64", rows_table(manifest)),
        )

    def _blob(self, data: Data) -> int:
        self.blobs.append(data)
        return len(self.blobs) - 1

    def _constant(self, name: str, data: Data) -> str:
        if name not in self.constants:
            self.constants[name] = braces(_text(name), self._blob(data))
        return self.constants[name]

    def _port(self, value: onnx.ValueInfoProto) -> str:
        kind = value.type.tensor_type
        dtype = getattr(torch, onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type).name)
        shape = self.tables.add("i64", (axis.dim_value for axis in kind.shape.dim))
        code = braces(TYPE_CODES[dtype], 8 * dtype.itemsize, 1)
        return braces(_text(value.name), kind.elem_type, code, shape)

    def _limits(
        self,
        largest: float,
        mask_levels: Sequence[float] | None,
        is_whole: bool,
        run: int,
        is_compared_with_zero: bool,
        sole_ranges: Sequence[Sequence[float]],
        indexes: int | None = None,
    ) -> str:
        """It names every field of `Limits`, so that a new one can't be passed over."""
        ranges = (braces(*map(float_literal, each)) for each in sole_ranges)
        return braces(
            float_literal(largest),
            self.tables.add("double", map(float_literal, mask_levels or ())),
            is_whole,
            int(run),
            is_compared_with_zero,
            self.tables.add("Limits::SoleRange", ranges),
            -1 if indexes is None else int(indexes),
        )

    def _check(self, fields: Mapping[str, Any], origins: Sequence[Mapping[str, Any]]) -> str:
        check = checks.RangeCheck(**fields)
        places = [" ({op} at {source})".format(**origins[number]) for number in check.origins[:1]]
        return braces(
            _text(check.reason + "".join(places)),
            check.least,
            check.most,
            *map(float_literal, (check.low, check.high, check.floor)),
            check.zero_with is None,
            self.tables.add("int", check.zero_with or ()),
        )


def _with_binary_inside(files: Mapping[str, Data]) -> onnx.ModelProto:
    """A context model that loads from memory. As it was built, it names a file beside it."""
    model = onnx.load_model_from_string(bytes(files[vendor.CONTEXT]))
    (node,) = (node for node in model.graph.node if node.op_type == "EPContext")
    attributes = {attribute.name: attribute for attribute in node.attribute}
    binary = files[attributes["ep_cache_context"].s.decode()]
    if len(binary) > LARGEST_MODEL:
        raise Unsupported("one of its programs has a binary of over 2 GB. Quantize the model")
    attributes["ep_cache_context"].s, attributes["embed_mode"].i = bytes(binary), 1
    return model
