"""A package on disk: the cache's archive, and the weight files beside it."""

import contextlib
import hashlib
import json
import mmap
import os
import re
import struct
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path, PureWindowsPath
from typing import Any, BinaryIO

import numpy as np
import torch

from torch_npu_backend._base.artifact import (
    DIGEST_LENGTH,
    MANIFEST,
    Artifact,
    Data,
    add_members,
    digest,
    writing_archive,
)
from torch_npu_backend._base.atomic import Create, atomically
from torch_npu_backend._base.errors import NpuError, PackageError
from torch_npu_backend._run import weight_file
from torch_npu_backend._run.expressions import Json
from torch_npu_backend._run.format1.migration import migrate
from torch_npu_backend._run.manifest import FORMAT, Manifest, StoredProgram, WeightFile
from torch_npu_backend._run.mapped import MappedFile
from torch_npu_backend._run.staging import staged
from torch_npu_backend._run.typed_json import from_json, to_json

KEY = "package"  # where a cache entry has its program's key
INTERNAL = "weights.safetensors"
MODES = ("internal", "combined", "individual")

MAX_MANIFEST_BYTES = 64 << 20
MAX_MEMBER_BYTES = 16 << 30  # of a file that is read into memory
MAX_WEIGHT_FILE_BYTES = 1 << 40

ZIP_MAGIC = b"PK\x03\x04"
LOCAL_HEADER = struct.Struct("<26xHH")  # ends with the lengths of the name and the extra field
ZIP64_EXTRA_BYTES = 20
PADDING_FIELD = 0xD935  # as Android's zipalign uses


@dataclass(frozen=True)
class Contents:
    format: int  # of the file. `manifest` has been migrated to the current one
    manifest: Manifest
    programs: list[Artifact]
    weights: dict[str, torch.Tensor]  # each one's bytes, mapped
    mapped: list[MappedFile]


def write(
    path: Path,
    manifest: Manifest,
    members: Mapping[str, Data],
    tensors: Mapping[str, torch.Tensor],
    mode: str,
) -> None:
    """Weight files are named by their content, and the archive appears last, by a rename. So a
    package that is already at `path` stays whole until the new one is. Its weight files stay for
    good: a renamed or copied package may need them, and nothing tells whether there is one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    # The manifest's paths must mean the same on every system.
    prefix = re.sub(r"[\\:\ud800-\udfff]", "_", path.name)
    layouts: dict[str, list[tuple[str, Mapping[str, torch.Tensor]]]] = {
        "internal": [],
        "combined": [(prefix, tensors)],
        "individual": [
            (f"{prefix}.weights/{_file_name(name)}", {name: tensor})
            for name, tensor in tensors.items()
        ],
    }
    with atomically() as create:
        files = [_write_weights(create, path, stem, group) for stem, group in layouts[mode]]
        with staged(create, path, path) as file:
            inside = tensors if mode == "internal" else None
            _write_archive(file, replace(manifest, weight_files=files), members, inside)


def _file_name(name: str) -> str:
    return re.sub(r"[^\w.-]", "_", name, flags=re.ASCII).lstrip(".")[-100:] or "weight"


def _write_weights(
    create: Create, package: Path, stem: str, tensors: Mapping[str, torch.Tensor]
) -> WeightFile:
    pieces, checksum = list(weight_file.serialize(tensors)), hashlib.sha256()
    for piece in pieces:
        checksum.update(piece)
    name = f"{stem}.{checksum.hexdigest()[:16]}.safetensors"
    with staged(create, package, package.parent / name) as file:
        file.writelines(pieces)
    return WeightFile(name, sum(map(len, pieces)), checksum.hexdigest())


def _write_archive(
    file: BinaryIO,
    manifest: Manifest,
    programs: Mapping[str, Data],
    tensors: Mapping[str, torch.Tensor] | None,
) -> None:
    header = {"format": FORMAT, "key": KEY, "manifest": to_json(Manifest, manifest)}
    members = {MANIFEST: json.dumps(header, separators=(",", ":")).encode(), **programs}
    for name, data in members.items():
        _require_within_limit(name, len(data))
    with writing_archive(file) as archive:
        add_members(archive, members)
        if tensors is not None:
            info = zipfile.ZipInfo(INTERNAL)
            start = file.tell() + LOCAL_HEADER.size + len(INTERNAL) + ZIP64_EXTRA_BYTES + 4
            padding = -start % weight_file.ALIGNMENT
            info.extra = struct.pack("<HH", PADDING_FIELD, padding) + bytes(padding)
            with archive.open(info, "w", force_zip64=True) as member:
                member.writelines(weight_file.serialize(tensors))


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Whatever is wrong with the file becomes a `PackageError` that names it."""
    try:
        yield
    except PackageError as error:
        raise PackageError(f"can't load {path}: {error}") from None
    except NpuError:
        raise  # an OptionError is a ValueError too
    except OSError as error:
        raise PackageError(f"can't load {path}: {error.strerror or error}") from error
    except (zipfile.BadZipFile, zlib.error, EOFError, struct.error) as error:
        raise PackageError(f"can't load {path}: it is truncated or damaged ({error})") from error
    except (LookupError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        raise PackageError(f"can't load {path}: it is damaged or malformed ({error!r})") from error


def is_archive(path: Path) -> bool:
    if path.exists() and not path.is_file():  # opening a pipe would wait for ever
        raise PackageError("it is not a file")
    with path.open("rb") as file:
        start = file.read(len(ZIP_MAGIC))
    if ZIP_MAGIC.startswith(start) and start != ZIP_MAGIC:
        raise PackageError(f"it is truncated to {len(start)} bytes")
    return start == ZIP_MAGIC


def read(path: Path) -> Contents:
    """Checks every byte. The cheap checks come first, and a newer format may sum differently."""
    if not is_archive(path):
        raise PackageError("it is not a package that npu.export wrote")
    with path.open("rb") as file, zipfile.ZipFile(file) as archive:
        status = os.fstat(file.fileno())
        # Copy on write: a model may update its buffers, and the file must not change.
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        version, data = _read_header(archive)
        for info in archive.infolist():
            _check_member(info, len(mapped))
        if mapped[-DIGEST_LENGTH:] != digest(memoryview(mapped)):
            raise PackageError("its checksum is wrong, so it was altered or damaged")
        manifest: Manifest = from_json(Manifest, data if version == FORMAT else migrate(data))
        located = [(_locate(path, entry), entry) for entry in manifest.weight_files]
        used = dict.fromkeys(name for entry in manifest.programs for name in entry.files.values())
        members = {name: _read_member(archive, name) for name in used}
        watched = [
            MappedFile(os.path.realpath(found), found.stat(), entry.bytes, entry.sha256)
            for found, entry in located
        ]
        files = [_map_weights(*pair) for pair in located]
        if INTERNAL in archive.namelist():
            info = archive.getinfo(INTERNAL)
            lengths = LOCAL_HEADER.unpack_from(mapped, info.header_offset)
            start = info.header_offset + LOCAL_HEADER.size + sum(lengths)
            files.append(torch.frombuffer(mapped, dtype=torch.uint8)[start:][: info.file_size])
            summed, checksum = len(mapped) - DIGEST_LENGTH, mapped[-DIGEST_LENGTH:].decode()
            watched.append(MappedFile(os.path.realpath(path), status, summed, checksum))
    parts = {name: part for body in files for name, part in weight_file.split(body).items()}
    programs = [_program(entry, members, parts) for entry in manifest.programs]
    zeros = {name: _zeros(name, size) for name, size in manifest.zeros.items()}
    return Contents(version, manifest, programs, parts | zeros, watched if parts else [])


def _read_header(archive: zipfile.ZipFile) -> tuple[int, Json]:
    """The format's number, and the manifest."""
    if MANIFEST not in archive.namelist():
        raise PackageError(f"it is not a package: it is a zip archive with no {MANIFEST}")
    info = archive.getinfo(MANIFEST)
    _require_within_limit(MANIFEST, info.file_size)
    if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise PackageError(f"it was altered: {MANIFEST} is compressed")
    try:
        with archive.open(MANIFEST) as member:
            header = json.loads(member.read(MAX_MANIFEST_BYTES))
    except zipfile.BadZipFile:
        raise PackageError("its manifest's checksum is wrong, so it was altered") from None
    version = header.get("format") if isinstance(header, dict) else None
    if type(version) is int and version > FORMAT:
        raise PackageError(
            f"it has format version {version}, which is newer than the {FORMAT} that this "
            "torch-npu-backend reads; upgrade it, or export the model again"
        )
    if version not in (1, FORMAT) or header.get("key") != KEY:
        raise PackageError(f"it is not a package: its {MANIFEST} describes something else")
    return header["format"], header["manifest"]


def _require_within_limit(name: str, size: int) -> None:
    limits = {MANIFEST: MAX_MANIFEST_BYTES, INTERNAL: MAX_WEIGHT_FILE_BYTES}
    limit = limits.get(name, MAX_MEMBER_BYTES)
    if size > limit:
        raise PackageError(f"{name} declares a size of {size:,} bytes, past the limit of {limit:,}")


def _require_inside(name: str) -> None:
    parts = PureWindowsPath(name)  # it splits at both kinds of slash, and knows drives
    if parts.anchor or ".." in parts.parts:
        raise PackageError(f"it names the path {name!r}, which leaves the package")


def _check_member(info: zipfile.ZipInfo, archive_bytes: int) -> None:
    _require_inside(info.filename)
    _require_within_limit(info.filename, info.file_size)
    if info.compress_type != zipfile.ZIP_STORED:
        raise PackageError(f"it was altered: {info.filename} is compressed")
    if info.header_offset + info.file_size > archive_bytes:
        raise PackageError(f"{info.filename} declares a size past the end of the package")


def _read_member(archive: zipfile.ZipFile, name: str) -> bytes:
    try:
        return archive.read(name)
    except KeyError:
        raise PackageError(f"{name} is missing from it") from None


def _program(
    entry: StoredProgram, members: Mapping[str, bytes], parts: Mapping[str, torch.Tensor]
) -> Artifact:
    """Its constants stay mapped."""
    files: dict[str, Data] = {name: members[member] for name, member in entry.files.items()}
    for name, tensor in entry.constants.items():
        if tensor not in parts:
            raise PackageError(f"the weight {tensor!r} is missing")
        files[name] = parts[tensor].numpy().data
    for name in files:
        _require_inside(name)
    return Artifact(entry.manifest, files)


def _zeros(name: str, size: int) -> torch.Tensor:
    """NumPy's take no memory while they are only read."""
    try:
        return torch.from_numpy(np.zeros(size, np.uint8))
    except MemoryError:
        raise PackageError(f"the state {name!r} declares {size:,} bytes, which don't fit") from None


def _locate(package: Path, entry: WeightFile) -> Path:
    name, declared = entry.path, entry.bytes
    _require_inside(name)
    if declared > MAX_WEIGHT_FILE_BYTES:
        raise PackageError(
            f"the weight file {name} declares a size of {declared:,} bytes, "
            f"past the limit of {MAX_WEIGHT_FILE_BYTES:,}"
        )
    # The package may be reached through a link, with its weights beside either end of that.
    for folder in (package.parent, package.resolve().parent):
        if (path := folder / name).is_file():
            if (size := path.stat().st_size) != declared:
                raise PackageError(
                    f"the weight file {name} is truncated or altered: "
                    f"it has {size:,} bytes, not {declared:,}"
                )
            return path
    raise PackageError(f"the weight file {name} is missing; it must be moved with the package")


def _map_weights(path: Path, entry: WeightFile) -> torch.Tensor:
    # Unlike Python's mmap, this keeps no descriptor open, and there may be a thousand files.
    name: Any = os.fsencode(path)  # as a string, it would have to be valid UTF-8
    try:
        data = torch.from_file(name, False, entry.bytes, dtype=torch.uint8, device="cpu")
    except RuntimeError as error:
        raise PackageError(f"the weight file {entry.path} can't be mapped: {error}") from error
    if hashlib.sha256(data.numpy().data).hexdigest() != entry.sha256:
        raise PackageError(f"the checksum of the weight file {entry.path} is wrong")
    return data
