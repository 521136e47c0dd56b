"""The hand-written parts of a project."""

from pathlib import Path
from string import Template

import npu_codegen

NATIVE = Path(npu_codegen.__file__).with_name("native")


def filled(file: str, /, **fields: object) -> bytes:
    text = (NATIVE / f"{file}.in").read_text(encoding="utf-8")
    return Template(text).substitute(fields).encode()


def runtime_files() -> dict[str, bytes]:
    paths = (path for path in sorted(NATIVE.iterdir()) if path.suffix in (".h", ".cpp", ".cmake"))
    return {f"runtime/{path.name}": path.read_bytes() for path in paths}
