"""What a package holds, read without loading any of its code."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from tabulate import tabulate

from torch_npu_backend._base.report import Fallback, format_fallbacks
from torch_npu_backend._run import files
from torch_npu_backend._run.arguments import Input
from torch_npu_backend._run.expressions import Expr, Json, format_size
from torch_npu_backend._run.manifest import FORWARD, Method


def summarize(path: Path) -> Json:
    with files.reading(path):
        contents = files.read(path)
        manifest = contents.manifest
        methods = {name: _method(method) for name, method in manifest.methods.items()}
        regions, ops, fallbacks = manifest.placement()
        return {
            "path": str(path),
            "format": contents.format,
            "bytes": path.stat().st_size,
            "made_with": manifest.made_with,
            "device": manifest.device,
            "soc": manifest.options["soc"],
            **methods[FORWARD],
            "methods": methods,
            "plans": sum(len(method.buckets()) for method in manifest.methods.values()),
            "regions": regions,
            "ops": dict(ops),
            "fallbacks": list(map(asdict, fallbacks)),
            "programs": [
                {
                    "device": entry.device,
                    "tasks": sum(kernel["launches"] for kernel in program.manifest["kernels"]),
                    "bytes": sum(map(len, program.files.values())),
                    "machine": program.manifest.get("machine"),
                }
                for entry, program in zip(manifest.programs, contents.programs, strict=True)
            ],
            "weights": {
                "tensors": len(contents.weights),
                "bytes": sum(map(len, contents.weights.values())),
                "files": [entry.path for entry in manifest.weight_files],
            },
            "state": manifest.state,
        }


def _method(method: Method) -> Json:
    signature = method.general.signature
    return {
        "inputs": list(map(_input, signature.inputs)),
        "symbols": {n: {"min": s.smallest, "max": s.max} for n, s in signature.symbols.items()},
        "outputs": len(method.general.buckets[0].plan.results),
    }


def _input(entry: Input) -> Json:
    if not entry.tensor:
        return {"name": entry.label, "value": _plain(entry.value)}
    shape = list(map(_plain, entry.tensor.shape))
    return {"name": entry.label, "dtype": format_size(entry.tensor.dtype), "shape": shape}


def _plain(value: Expr) -> Json:
    return value if isinstance(value, int | float | str | None) else format_size(value)


def format_summary(summary: Json) -> str:
    weights, soc = summary["weights"], summary["soc"]
    beside = len(weights["files"])
    where = f"in {beside} file(s) beside it" if beside else "inside it"
    facts = [
        ("package", f"{summary['path']}, {summary['bytes']:,} bytes, checksums right"),
        ("format", summary["format"]),
        ("made with", ", ".join(map(" ".join, summary["made_with"].items()))),
        ("device", summary["device"] + (f" ({soc})" if soc else "")),
        ("regions", summary["regions"]),
        ("ops", ", ".join(f"{count} {place}" for place, count in summary["ops"].items())),
        ("weights", f"{weights['tensors']} tensors, {weights['bytes']:,} bytes, {where}"),
        ("state", ", ".join(summary["state"]) or "none"),
    ]
    methods = [
        (name, method["outputs"], ", ".join(map(_format_range, method["symbols"].items())))
        for name, method in summary["methods"].items()
    ]
    inputs = [
        (name, entry["name"], _format_type(entry))
        for name, method in summary["methods"].items()
        for entry in method["inputs"]
    ]
    programs = [(p["device"], p["tasks"], f"{p['bytes']:,}") for p in summary["programs"]]
    tables: list[tuple[list[Any], tuple[str, ...]]] = [
        (methods, ("method", "outputs", "dynamic sizes")),
        (inputs, ("method", "input", "type")),
        (programs, ("program for", "tasks", "bytes")),
    ]
    shown = (tabulate(rows, headers) for rows, headers in tables if rows)
    left = format_fallbacks([Fallback(**fallback) for fallback in summary["fallbacks"]])
    return "\n\n".join([tabulate(facts, tablefmt="plain"), *shown, *left])


def _format_range(symbol: tuple[str, Json]) -> str:
    name, bounds = symbol
    return f"{name} from {bounds['min']} to {bounds['max'] or 'any'}"


def _format_type(entry: Json) -> str:
    if "dtype" not in entry:
        return f"= {entry['value']}"
    return f"{entry['dtype']}[{', '.join(map(str, entry['shape']))}]"
