"""The units that join a deployed model's programs to the hand-written C++ in `driver/`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from string import Template

from npu_codegen.formats.cpp import Tables

DRIVER = Path(__file__).with_name("driver")
# What each library that Python loads has of the driver.
DRIVER_SOURCES = {
    **{name: DRIVER / name for name in ("host_driver.h", "host_driver.cpp")},
    **{name: DRIVER.parents[2] / "native" / name for name in ("driver.h", "npu.h")},
}


def _filled(file: str, /, **fields: object) -> bytes:
    return Template((DRIVER / f"{file}.in").read_text("utf-8")).substitute(fields).encode()


def program_unit(number: int, units: Sequence[str]) -> bytes:
    """In a namespace, since all programs have entry points of the same names."""
    body = "\n".join(units).replace('#include "program.h"\n', "").replace("NPU_EXPORT ", "")
    return _filled("program.cpp", number=number, body=body)


def entries_unit(count: int) -> bytes:
    return _filled("entries.cpp", programs=" ".join(f"EACH({at})" for at in range(count)))


def description_unit(finders: Sequence[str], tables: Tables, programs: str) -> bytes:
    declared = "".join(f'extern "C" void* {finder}();\n' for finder in finders)
    return _filled("programs.cpp", finders=declared, tables=tables.source(), programs=programs)


def address_unit(symbol: str, finder: str) -> bytes:
    return _filled("address.cpp", symbol=symbol, finder=finder)


def driver_files(lists: Mapping[str, Sequence[str]]) -> dict[str, bytes]:
    """`lists` are the variables that device.cmake reads."""
    files = {p.name: p.read_bytes() for p in sorted(DRIVER.iterdir()) if p.suffix != ".in"}
    settings = "".join(f"set({name} {' '.join(items)})\n" for name, items in lists.items())
    return files | {"device.cmake": f"{settings}\n".encode() + files["device.cmake"]}
