"""Finds the vendor's libraries that a deployed project takes along, and their licences."""

import importlib.util
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from npu_codegen.errors import Unsupported
from torch_npu_backend._base.artifact import Data
from torch_npu_backend._devices.hexagon.provider import NO_EXTRA

RUNTIME = re.compile(r"libonnxruntime\.so[.\d]*|onnxruntime\.dll")
PROVIDER = re.compile(r"(lib)?onnxruntime_providers_qnn\.(so|dll)")
BRIDGE = re.compile(r"(lib)?onnxruntime_providers_shared\.(so|dll)")
# The backend, its compiler, and for each generation of NPU the code on either side of it.
BACKEND = re.compile(r"(lib)?Qnn(System|Htp(Prepare|V\d+(Stub|Skel)?)?)\.(so|dll|cat)", re.I)
NEEDED = ("QnnHtp", "QnnSystem")
LICENCE = re.compile(r".*LICENSE(\.\w+)?|ThirdPartyNotices\.txt")


def libraries(folder: Path | None) -> dict[str, Data]:
    """`folder` may have them at any depth, as `pip install --target` leaves them."""
    if folder and not folder.is_dir():
        raise Unsupported(f"--libraries names {folder}, which is not a folder")
    try:
        paths = _choose(sorted(folder.rglob("*")) if folder else _installed(), folder)
        files = {name: path.read_bytes() for name, path in paths.items()}
    except OSError as error:
        raise Unsupported(f"Qualcomm's libraries can't be read: {error}") from None
    # Bytes 18 and 19 of an ELF file name its CPU. A Skel is for the NPU's own.
    kinds = {
        data[18:20] if name.endswith(".so") else b"Windows"
        for name, data in files.items()
        if name.endswith((".so", ".dll")) and "Skel" not in name
    }
    if len(kinds) > 1:
        raise Unsupported(f"the libraries in {folder} are not all for one CPU and system")
    return dict(files)


def _installed() -> list[Path]:
    runtime = importlib.util.find_spec("onnxruntime")
    if not (runtime and runtime.origin and importlib.util.find_spec("onnxruntime_qnn")):
        raise Unsupported(f"{NO_EXTRA}, or --libraries")
    import onnxruntime_qnn  # which loads no library, and on Windows knows which of its sets to use

    folders = Path(runtime.origin).with_name("capi"), Path(onnxruntime_qnn.LIB_DIR_FULL_PATH)
    return [path for folder in folders for path in folder.iterdir()]


def _choose(listed: Sequence[Path], folder: Path | None) -> dict[str, Path]:
    where = folder or "the hexagon extra"
    runtime = _only(RUNTIME, listed, "ONNX Runtime's library", where)
    provider = _only(PROVIDER, listed, "onnxruntime_providers_qnn", where)
    vendors = _matching(BACKEND, provider.parent.iterdir())
    for name in NEEDED:
        if not any(path.stem.removeprefix("lib") == name for path in vendors):
            raise Unsupported(f"{where} lacks the library {name}, beside {provider.name}")
    # A wheel keeps the C++ runtime that its libraries need in a folder beside its own.
    vendors += provider.parent.parent.glob("onnxruntime_qnn.libs/*")
    others = provider, *vendors, *_matching(BRIDGE, runtime.parent.iterdir())
    chosen = {f"lib/{re.sub(r'[.0-9]+$', '', runtime.name)}": runtime}
    chosen |= {f"lib/{path.name}": path for path in others}
    for name, library in {"onnxruntime": runtime, "onnxruntime_qnn": provider}.items():
        home = next((parent for parent in library.parents[:3] if parent.name == name), None)
        licences = _matching(LICENCE, (home or library.parent).iterdir())
        chosen |= {f"licences/{name}/{path.name}": path for path in licences}
    return chosen


def _matching(name: re.Pattern[str], paths: Iterable[Path]) -> list[Path]:
    return sorted(path for path in paths if name.fullmatch(path.name) and path.is_file())


def _only(name: re.Pattern[str], paths: Iterable[Path], called: str, where: object) -> Path:
    found = {path.resolve(): path for path in _matching(name, paths)}  # some are links to others
    if len(found) != 1:
        listed = ", ".join(map(str, found.values()))
        problem = f"has {called} more than once: {listed}" if found else f"lacks {called}"
        raise Unsupported(f"{where} {problem}")
    return next(iter(found.values()))
