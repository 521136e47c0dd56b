"""An artifact as one file: a zip archive whose comment is the SHA-256 of all bytes before it."""

import hashlib
import io
import json
import zipfile
from dataclasses import dataclass
from typing import Any

FORMAT = 1
MANIFEST = "manifest.json"
DIGEST_LENGTH = 64


class Damaged(Exception):
    """The bytes are not an artifact that this version wrote."""


@dataclass(frozen=True)
class Artifact:
    """A built program. Its manifest has `kernels` and `peak_live_bytes` for the report; the rest of
    it, and the files, are the device's own."""

    manifest: dict[str, Any]
    files: dict[str, bytes]


def pack(artifact: Artifact, key: str) -> bytes:
    header = {"format": FORMAT, "key": key, "manifest": artifact.manifest}
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        archive.comment = bytes(DIGEST_LENGTH)
        for name, data in {MANIFEST: json.dumps(header).encode(), **artifact.files}.items():
            archive.writestr(zipfile.ZipInfo(name), data)
    with stream.getbuffer() as body:
        body[-DIGEST_LENGTH:] = digest(body)
    return stream.getvalue()  # no copy, once the view is released


def unpack(data: bytes, key: str) -> Artifact:
    """Nothing is parsed until the checksum has passed."""
    if data[-DIGEST_LENGTH:] != digest(memoryview(data)):
        raise Damaged("its checksum is wrong")
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        files = {name: archive.read(name) for name in archive.namelist()}
    header = json.loads(files.pop(MANIFEST))
    if (header["format"], header["key"]) != (FORMAT, key):
        raise Damaged("it holds another program")
    return Artifact(header["manifest"], files)


def digest(data: memoryview) -> bytes:
    """What the comment at the end of the archive `data` should be."""
    return hashlib.sha256(data[:-DIGEST_LENGTH]).hexdigest().encode()
