"""An artifact as one file: a zip archive whose comment is the SHA-256 of all bytes before it."""

import contextlib
import hashlib
import io
import json
import os
import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, BinaryIO

CACHE_FORMAT = 1  # a package has a number of its own
MANIFEST = "manifest.json"
DIGEST_LENGTH = 64

# Two kinds of file hold weights, and are stored so that programs share what they have in common.
CONSTANTS = "constants/"  # the folder of those that are one tensor each, named by their content
BINARY = ".bin"  # the suffix of a vendor's program that has its weights inside

Data = bytes | memoryview


class Damaged(Exception):
    """The bytes are not an artifact that this version wrote."""


@dataclass(frozen=True)
class Artifact:
    """A built program. Its manifest has `kernels` and `peak_live_bytes` for the report; the rest of
    it, and the files, are the device's own."""

    manifest: dict[str, Any]
    files: Mapping[str, Data]


@contextlib.contextmanager
def writing_archive(file: BinaryIO) -> Iterator[zipfile.ZipFile]:
    """`file` is empty, and open for reading too."""
    with zipfile.ZipFile(file, "w") as archive:
        archive.comment = bytes(DIGEST_LENGTH)
        yield archive
    end = file.truncate(file.seek(-DIGEST_LENGTH, os.SEEK_END))
    file.seek(0)
    checksum = hashlib.file_digest(file, "sha256")  # type: ignore[call-overload]
    file.seek(end)
    file.write(checksum.hexdigest().encode())


def add_members(archive: zipfile.ZipFile, members: Mapping[str, Data]) -> None:
    for name, data in members.items():
        archive.writestr(zipfile.ZipInfo(name), data)  # with no date, so equal input is equal bytes


def pack(artifact: Artifact, key: str) -> bytes:
    header = {"format": CACHE_FORMAT, "key": key, "manifest": artifact.manifest}
    stream = io.BytesIO()
    with writing_archive(stream) as archive:
        add_members(archive, {MANIFEST: json.dumps(header).encode(), **artifact.files})
    return stream.getvalue()


def unpack(data: bytes, key: str) -> Artifact:
    """Nothing is parsed until the checksum has passed."""
    if data[-DIGEST_LENGTH:] != digest(memoryview(data)):
        raise Damaged("its checksum is wrong")
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        files = {name: archive.read(name) for name in archive.namelist()}
    header = json.loads(files.pop(MANIFEST))
    if (header["format"], header["key"]) != (CACHE_FORMAT, key):
        raise Damaged("it holds another program")
    return Artifact(header["manifest"], files)


def digest(data: memoryview) -> bytes:
    """What the comment at the end of the archive `data` should be."""
    return hashlib.sha256(data[:-DIGEST_LENGTH]).hexdigest().encode()
