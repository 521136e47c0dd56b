"""The command `torch-npu-backend`."""

import argparse
import json
import shlex
import sys
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from tabulate import tabulate

from torch_npu_backend._api.discovery import device_infos, name_clash
from torch_npu_backend._api.selftest import check_device, details_of
from torch_npu_backend._base.cache import ENTRY, Cache
from torch_npu_backend._base.errors import DeviceError, NpuError
from torch_npu_backend._base.options import read_options
from torch_npu_backend._base.version import versions
from torch_npu_backend._run.summary import format_summary, summarize


@dataclass(frozen=True)
class Outcome:
    data: Any  # for --json
    text: str
    failed: bool = False


def list_devices(arguments: argparse.Namespace) -> Outcome:
    found = device_infos()
    if clash := name_clash():
        print(clash, file=sys.stderr)
    rows = [(d.name, "yes" if d.available else "no", d.mode, d.reason) for d in found]
    table = tabulate(rows, ("device", "available", "mode", "reason"))
    return Outcome(list(map(asdict, found)), table)


def selftest(arguments: argparse.Namespace) -> Outcome:
    wanted = read_options({"device": arguments.device or "auto"}).device.partition(":")[0]
    chosen = [device for device in device_infos() if wanted in ("auto", device.name)]
    checks = [check for device in chosen if device.available for check in check_device(device)]
    skipped = {device.name: device.reason for device in chosen if not device.available}
    notes = [f"{name} is unavailable: {reason}" for name, reason in skipped.items()]
    if not checks:
        raise DeviceError(f"there is no device to test. {'. '.join(notes)}")
    rows = [(c.device, c.mode, c.op, c.error, c.tolerance, c.problem or "ok") for c in checks]
    table = tabulate(rows, ("device", "mode", "op", "error", "limit", "result"), floatfmt=".1e")
    passed = sum(check.passed for check in checks)
    data: dict[str, Any] = {
        "passed": passed == len(checks),
        "checks": list(map(asdict, checks)),
        "skipped": skipped,
        "details": details_of(chosen),
    }
    facts = tabulate(data["details"].items(), tablefmt="plain", disable_numparse=True)
    text = "\n".join([facts, "", table, "", *notes, f"{passed} of {len(checks)} passed"])
    return Outcome(data, text, failed=passed < len(checks))


def inspect(arguments: argparse.Namespace) -> Outcome:
    summary = summarize(arguments.package.expanduser())
    return Outcome(summary, format_summary(summary))


def deploy(arguments: argparse.Namespace) -> Outcome:
    from torch_npu_backend._deploy import project  # no other command needs it

    folder = arguments.folder.expanduser()
    libraries = arguments.libraries and arguments.libraries.expanduser()
    name = project.deploy(arguments.package.expanduser(), folder, arguments.name, libraries)
    data = {"path": str(folder), "name": name, "target": f"npu::{name}"}
    build = shlex.join(["cmake", "-S", str(folder), "-B", "build"])
    return Outcome(data, f"wrote {folder}. To build it: {build} && cmake --build build --parallel")


def cache_info(arguments: argparse.Namespace) -> Outcome:
    cache = _cache(arguments)
    count, size = _totals(cache.entries())
    data = {"entries": count, "bytes": size, "max_bytes": cache.max_bytes}
    text = f"{count} entries, {size:,} of at most {cache.max_bytes:,} bytes"
    return _about(cache, data, text)


def cache_clear(arguments: argparse.Namespace) -> Outcome:
    cache = _cache(arguments)
    count, size = _totals(cache.clear())
    data = {"removed": count, "bytes": size}
    return _about(cache, data, f"removed {count} entries, {size:,} bytes")


def _totals(sizes: dict[Path, int]) -> tuple[int, int]:
    """The number of entries, and their bytes with those of the packs that they share."""
    return sum(bool(ENTRY.fullmatch(path.name)) for path in sizes), sum(sizes.values())


def _cache(arguments: argparse.Namespace) -> Cache:
    return read_options({"cache_dir": arguments.cache_dir} if arguments.cache_dir else None).cache


def _about(cache: Cache, data: dict[str, int], text: str) -> Outcome:
    if cache.root is None:
        return Outcome({"path": None, **data}, "the cache is off")
    return Outcome({"path": str(cache.root), **data}, f"{cache.root}: {text}")


def _parser() -> argparse.ArgumentParser:
    # Suppressed, so that a command's default doesn't undo a --json given before it.
    common = argparse.ArgumentParser(add_help=False)
    common.add_argument("--json", action="store_true", default=argparse.SUPPRESS, help="print JSON")

    def add(
        group: Any, name: str, text: str, run: Callable[[argparse.Namespace], Outcome] | None
    ) -> argparse.ArgumentParser:
        command = group.add_parser(name, help=text, description=text, parents=[common])
        command.set_defaults(run=run)
        return command

    parser = argparse.ArgumentParser(
        "torch-npu-backend", description="Tools of the torch.compile backend npu", parents=[common]
    )
    version = ", ".join(f"{name} {number}" for name, number in versions().items())
    parser.add_argument("--version", action="version", version=version)
    commands = parser.add_subparsers(required=True)
    add(commands, "devices", "list the devices, and why any is unavailable", list_devices)
    test = add(commands, "selftest", "run a few ops on each device, against eager", selftest)
    test.add_argument("--device", help="test only this one")
    show = add(commands, "inspect", "check and describe a package, without running it", inspect)
    show.add_argument("package", type=Path, metavar="PACKAGE")
    write = add(commands, "deploy", "write a package out as a CMake project", deploy)
    write.add_argument("package", type=Path, metavar="PACKAGE")
    write.add_argument("folder", type=Path, metavar="FOLDER")
    write.add_argument("--name", help="of the library and its function; by default, the package's")
    write.add_argument(
        "--libraries", type=Path, metavar="FOLDER", help="has the vendor's libraries for the target"
    )
    cache = add(commands, "cache", "show or empty the cache", None).add_subparsers(required=True)
    for command in (
        add(cache, "info", "show the cache's folder and size", cache_info),
        add(cache, "clear", "remove the cache's entries, and nothing else", cache_clear),
    ):
        command.add_argument("--cache-dir", help="a folder other than the configured one")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    as_json = getattr(arguments, "json", False)
    try:
        outcome = arguments.run(arguments)
    except (NpuError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        if as_json:
            print(json.dumps({"error": str(error)}))
        return 1
    print(json.dumps(outcome.data, indent=2) if as_json else outcome.text)
    return int(outcome.failed)
