"""What the driver is told of a program, by Python or in a deployed project."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from npu_codegen.ir.graph import Origin
from torch_npu_backend._devices.rows import rows_table


class Description(NamedTuple):
    """The last fields of `Described`, in native/ascend_driver.h."""

    rows: list[int]
    updates: list[int]
    patched: list[int]
    tasks: list[str]
    checks: int
    watches_overflow: bool


def describe(manifest: Mapping[str, Any]) -> Description:
    def words(task: Mapping[str, Any]) -> str:
        origin = origin_of(manifest, task)
        return task["name"] + (f", for {origin.op} at {origin.source}" if task["origins"] else "")

    return Description(
        rows_table(manifest),
        manifest["updates"],
        manifest["patched"],
        list(map(words, manifest["tasks"])),
        manifest["checks"],
        manifest["watches_overflow"],
    )


def origin_of(manifest: Mapping[str, Any], task: Mapping[str, Any]) -> Origin:
    if not task["origins"]:
        return Origin(task["name"], "an unknown line")
    return Origin(**manifest["origins"][task["origins"][-1]])
