"""What a package holds, read without loading any of its code."""

from collections import Counter
from pathlib import Path
from typing import Any

from tabulate import tabulate

from torch_npu_backend._base.artifact import FORMAT
from torch_npu_backend._run import files
from torch_npu_backend._run.expressions import Json, format_size


def summarize(path: Path) -> Json:
    with files.reading(path):
        contents = files.read(path)
        manifest = contents.manifest
        signature, plan = manifest["signature"], manifest["plans"][0]
        return {
            "path": str(path),
            "format": FORMAT,
            "bytes": path.stat().st_size,
            "made_with": manifest["made_with"],
            "device": manifest["device"],
            "soc": manifest["options"]["soc"],
            "inputs": list(map(_input, signature["inputs"])),
            "symbols": {
                n: {"min": s.get("smallest", s["min"]), "max": s["max"]}
                for n, s in signature["symbols"].items()
            },
            "outputs": len(plan["results"]),
            "plans": sum(
                len(v.get("plans", ())) for v in (manifest, *manifest.get("variants", ()))
            ),
            **{key: plan[key] for key in ("regions", "ops", "fallbacks")},
            "programs": [
                {
                    "device": entry["device"],
                    "tasks": sum(kernel["launches"] for kernel in program.manifest["kernels"]),
                    "bytes": sum(map(len, program.files.values())),
                    "machine": program.manifest.get("machine"),
                }
                for entry, program in zip(manifest["programs"], contents.programs, strict=True)
            ],
            "weights": {
                "tensors": len(contents.weights),
                "bytes": sum(map(len, contents.weights.values())),
                "files": [entry["path"] for entry in manifest["weight_files"]],
            },
        }


def _input(entry: Json) -> Json:
    if "dtype" not in entry:
        value = entry.get("size", entry.get("constant"))
        return {"name": entry["label"], "value": _plain(value)}
    shape = list(map(_plain, entry["shape"]))
    return {"name": entry["label"], "dtype": entry["dtype"], "shape": shape}


def _plain(value: Json) -> Json:
    return format_size(value) if isinstance(value, dict) else value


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
        ("outputs", summary["outputs"]),
        *(
            (f"size {name}", f"{bounds['min']} to {bounds['max'] or 'any'}")
            for name, bounds in summary["symbols"].items()
        ),
    ]
    inputs = [
        (entry["name"], f"{entry['dtype']}[{', '.join(map(str, entry['shape']))}]")
        if "dtype" in entry
        else (entry["name"], f"= {entry['value']}")
        for entry in summary["inputs"]
    ]
    programs = [(p["device"], p["tasks"], f"{p['bytes']:,}") for p in summary["programs"]]
    left = Counter((f["op"], f["source"], f["reason"]) for f in summary["fallbacks"])
    fallbacks = [(op, count, source, reason) for (op, source, reason), count in left.items()]
    tables: list[tuple[list[Any], tuple[str, ...]]] = [
        (inputs, ("input", "type")),
        (programs, ("program for", "tasks", "bytes")),
        (fallbacks, ("on the CPU", "count", "source", "reason")),
    ]
    shown = (tabulate(rows, headers) for rows, headers in tables if rows)
    return "\n\n".join([tabulate(facts, tablefmt="plain"), *shown])
