"""Turns the manifest of a package of format 1 into one of format 2."""

import math

from torch_npu_backend._devices.contract import MAY_RESCALE
from torch_npu_backend._run.expressions import Json, decode
from torch_npu_backend._run.manifest import FORWARD
from torch_npu_backend._run.plan import step_kind

# An NPU's program took and returned all of its state in each call.
WHOLE_STATE = {"rows": {"writes": [], "outputs": []}, "mirrored": []}


def migrate(old: Json) -> Json:
    signature = _signature(old["signature"])
    programs = [_program(program, number) for number, program in enumerate(old["programs"])]
    buckets = [
        plan
        | {
            "sizes": plan["sizes"] and [[size, size] for size in plan["sizes"]],
            "plan": _plan(plan, signature),
            "fallbacks": [{"module": ""} | fallback for fallback in plan["fallbacks"]],
        }
        for plan in old["plans"]
    ]
    method = {"general": {"signature": signature, "buckets": buckets}, "variants": []}
    state = sorted({name for plan in old["plans"] for name in _written(plan, programs)})
    return old | {"methods": {FORWARD: method}, "programs": programs, "state": state, "zeros": {}}


def _signature(old: Json) -> Json:
    inputs = [
        entry
        | {
            "tensor": entry if "dtype" in entry else None,
            "value": entry.get("size", entry.get("constant")),
            "is_size": "size" in entry,
            "written": entry.get("written", False),
        }
        for entry in old["inputs"]
    ]
    symbols = {name: s | {"smallest": s["min"]} for name, s in old["symbols"].items()}
    return old | {"inputs": inputs, "symbols": symbols}


def _plan(old: Json, signature: Json) -> Json:
    symbols = list(signature["symbols"])
    return {
        "inputs": [*(entry["name"] for entry in signature["inputs"]), *symbols],
        "weights": {name: weight | {"offset": 0} for name, weight in old["weights"].items()},
        "steps": [_launch(s, symbols) if "program" in s else _compute(s) for s in old["steps"]],
        "results": old["results"],
    }


def _compute(old: Json) -> Json:
    kind = step_kind(decode(old["compute"])).__name__.lower()
    return {"kind": kind, "name": old["name"], "value": old["compute"], "fallback": None}


def _launch(old: Json, symbols: list[str]) -> Json:
    maker = f"an op before the region at {old['source']}"
    checked = [(position, port) for position, port in enumerate(old["inputs"]) if "dtype" in port]
    return old | {
        "kind": "launch",
        "symbols": symbols,
        "inputs": [port["value"] for port in old["inputs"]],
        "checks": [{"position": at, "spec": port, "maker": maker} for at, port in checked],
        "outputs": {port["name"]: port for port in old["outputs"]},
        "in_pytorch": None,
        "bad_index_hint": "",
    }


def _written(plan: Json, programs: list[Json]) -> list[str]:
    """The stored tensors that a plan of format 1 writes to."""
    targets = []
    for step in plan["steps"]:
        if step.get("program") is not None:
            updates = programs[step["program"]]["manifest"]["updates"]
            targets += [step["inputs"][position]["value"] for position in updates]
        elif "compute" in step and step["compute"]["call"] == "aten.copy_.default":
            targets.append(step["compute"]["args"][0])
    return [w["tensor"] for name, w in plan["weights"].items() if {"value": name} in targets]


def _program(old: Json, number: int) -> Json:
    migrate_own = {"host": _host, "hexagon": _hexagon, "ascend": _ascend}.get(old["device"], dict)
    files = {name: f"programs/{number}/{name}" for name in old["files"]}
    return old | {"manifest": migrate_own(old["manifest"]), "files": files, "constants": {}}


def _host(old: Json) -> Json:
    new = old | {"updates": old.get("updated", [])}
    if preparation := old.get("preparation"):
        values = [value | {"skippable": False} for value in preparation["values"]]
        own = _host(preparation["manifest"])
        new["preparation"] = preparation | {"manifest": own, "values": values}
    return new


def _ascend(old: Json) -> Json:
    return old | WHOLE_STATE | {"patched": []}


def _hexagon(old: Json) -> Json:
    """These programs measure nothing inside themselves, so only their ports can be watched."""
    inputs = [port and port | {"limits": _hexagon_limits(port)} for port in old["inputs"]]
    watch = {"measurements": [], "watched": True, "watch": [], MAY_RESCALE: False}
    return old | WHOLE_STATE | watch | {"inputs": inputs, "nodes": []}


def _hexagon_limits(port: Json) -> Json:
    old = port["limits"]
    return {
        "largest": old["largest"],
        "mask_levels": [-1e4, -1e4, -2e4] if old["is_mask"] else None,
        "is_whole": False,
        "run": 1 if old["is_divisor"] else math.prod(port["shape"]),
    }
