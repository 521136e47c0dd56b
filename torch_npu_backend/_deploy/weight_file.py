"""A deployed model's one file of data. The generated code knows where each piece is, so the file
has only a header that ties the two together, and nothing in it is parsed."""

import hashlib

import numpy as np

from torch_npu_backend._base.artifact import Data

MAGIC = b"NPUWGHT1"
HEADER_BYTES = 64  # as in native/package.h
ALIGNMENT = 64
BLOCK_BYTES = 1 << 17  # NumPy's passes over one stay in the cache


class WeightFile:
    def __init__(self) -> None:
        self.nbytes, self.checksum = HEADER_BYTES, 0
        self._pieces: list[Data] = []
        self._starts: dict[bytes, int] = {}  # by digest

    def add(self, data: Data) -> int:
        """Where `data` starts. Equal pieces are there once."""
        digest = hashlib.sha256(data).digest()
        if digest not in self._starts:
            self._starts[digest] = self.nbytes
            self._pieces += [data, padding := bytes(-len(data) % ALIGNMENT)]
            for at in range(0, len(data), BLOCK_BYTES):
                block = bytes(data[at : at + BLOCK_BYTES])
                block += bytes(-len(block) % ALIGNMENT)
                self.checksum = (self.checksum + _checksum(block, self.nbytes + at)) % 2**64
            self.nbytes += len(data) + len(padding)
        return self._starts[digest]

    def header(self) -> bytes:
        return (MAGIC + hashlib.sha256(b"".join(self._starts)).digest()).ljust(HEADER_BYTES, b"\0")

    def pieces(self) -> list[Data]:
        return [self.header(), *self._pieces]


def _checksum(block: bytes, start: int) -> int:
    """As in native/weight_sum.cpp."""
    words = np.arange(start // 8, (start + len(block)) // 8, dtype=np.uint64)
    words *= np.uint64(0x9E3779B97F4A7C15)
    words += np.frombuffer(block, "<u8")
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        words ^= words >> np.uint64(shift)
        words *= np.uint64(factor)
    return int(words.sum())
