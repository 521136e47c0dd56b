"""A deployed model's one file of data. The generated code knows where each piece is, so the file
has only a header that ties the two together, and nothing in it is parsed."""

import hashlib

from torch_npu_backend._base.artifact import Data

MAGIC = b"NPUWGHT1"
HEADER_BYTES = 64  # as in native/package.h
ALIGNMENT = 64


class WeightFile:
    def __init__(self) -> None:
        self.nbytes = HEADER_BYTES
        self._pieces: list[Data] = []
        self._starts: dict[bytes, int] = {}  # by digest

    def add(self, data: Data) -> int:
        """Where `data` starts. Equal pieces are there once."""
        digest = hashlib.sha256(data).digest()
        if digest not in self._starts:
            self._starts[digest] = self.nbytes
            self._pieces += [data, padding := bytes(-len(data) % ALIGNMENT)]
            self.nbytes += len(data) + len(padding)
        return self._starts[digest]

    def header(self) -> bytes:
        return (MAGIC + hashlib.sha256(b"".join(self._starts)).digest()).ljust(HEADER_BYTES, b"\0")

    def pieces(self) -> list[Data]:
        return [self.header(), *self._pieces]
