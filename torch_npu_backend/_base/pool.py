"""Weights that the cache's entries share.

A model's programs for different sizes hold the same weights, though a vendor's compiler may put
them in another order. So files are cut into blocks, and a block that an earlier *pack* has is not
written again. A pack is a count, that many sampled fingerprints of its blocks, and then the blocks.
"""

import contextlib
import hashlib
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from torch_npu_backend._base.artifact import Damaged, Data

BLOCK_BYTES = 256  # compilers align weights to this. Larger blocks miss half of what is equal
WORDS = BLOCK_BYTES // 8
WORD = np.dtype("<u8")
ONE_SAMPLE_IN = 64
LEAST_OVERLAP = 0.25  # an entry doesn't keep a pack alive for the sake of a few blocks
MAX_PACKS = 16  # that one entry reuses
COMPARED_AT_ONCE = 2**14


@dataclass(frozen=True)
class Pooled:
    """Some files, as blocks of packs."""

    reused: list[Path]
    new_pack: list[Data]  # in pieces. It comes after the reused ones, and may be empty
    order: bytes  # each block's position among those of all the packs, compressed
    contents: dict[str, Any]  # the files' sizes and checksum


def split(files: Mapping[str, Data], packs: Iterable[Path]) -> Pooled:
    blocks = _blocks_of(files)
    prints = _fingerprints(blocks)
    positions, reused, count = np.full(len(blocks), -1, "<i8"), [], 0
    for path in _related(_samples(prints), packs):
        with contextlib.suppress(FileNotFoundError, Damaged):  # it may be evicted at any time
            held = _read_blocks(path)
            ours, theirs = _equal_blocks(blocks, prints, np.flatnonzero(positions < 0), held)
            if len(ours):
                positions[ours] = count + theirs
                count += len(held)
                reused.append(path)
    new = np.flatnonzero(positions < 0)
    positions[new] = count + np.arange(len(new))
    samples = _samples(prints[new])
    pieces = [np.array([len(samples)], WORD), samples, blocks[new] if reused else blocks]
    return Pooled(
        reused,
        [piece.reshape(-1).view(np.uint8).data for piece in pieces] if len(new) else [],
        zlib.compress(np.diff(positions, prepend=0).tobytes()),
        {
            "sizes": {name: len(data) for name, data in files.items()},
            "sha256": hashlib.sha256(blocks.data).hexdigest(),
        },
    )


def join(packs: Sequence[Path], order: Data, contents: Mapping[str, Any]) -> dict[str, Data]:
    """The files that `split` was given. Raises `Damaged` unless every byte is as it was."""
    positions = np.frombuffer(zlib.decompress(order), "<i8").cumsum()
    blocks, first = np.zeros((len(positions), WORDS), WORD), 0
    for held in map(_read_blocks, packs):
        ours = np.flatnonzero((first <= positions) & (positions < first + len(held)))
        for part in _in_parts(ours):
            blocks[part] = held[positions[part] - first]
        first += len(held)
    if hashlib.sha256(blocks.data).hexdigest() != contents["sha256"]:
        raise Damaged("the checksum of its weights is wrong")
    data = blocks.reshape(-1).view(np.uint8).data
    return {name: data[place] for name, place in _places(contents["sizes"]).items()}


def _places(sizes: Mapping[str, int]) -> dict[str, slice]:
    """Each file starts on a new block."""
    places, start = {}, 0
    for name, size in sizes.items():
        places[name] = slice(start, start + size)
        start += size + -size % BLOCK_BYTES
    return places


def _blocks_of(files: Mapping[str, Data]) -> np.ndarray:
    places = _places({name: len(data) for name, data in files.items()})
    end = max(place.stop for place in places.values())
    flat = np.zeros(end + -end % BLOCK_BYTES, np.uint8)
    for name, place in places.items():
        flat[place] = np.frombuffer(files[name], np.uint8)
    return flat.view(WORD).reshape(-1, WORDS)


def _fingerprints(blocks: np.ndarray) -> np.ndarray:
    """They only suggest which blocks to compare, so a collision does no harm."""
    factors = np.frombuffer(hashlib.shake_128().digest(BLOCK_BYTES), WORD) | np.uint64(1)
    return blocks @ factors


def _samples(prints: np.ndarray) -> np.ndarray:
    """Chosen by value, so that all packs which hold a block agree on whether it is a sample."""
    return np.unique(prints[prints < np.uint64(2**64 // ONE_SAMPLE_IN)]).astype(WORD)


def _related(samples: np.ndarray, packs: Iterable[Path]) -> list[Path]:
    overlaps = {}
    for path in packs:
        with contextlib.suppress(FileNotFoundError, Damaged), path.open("rb") as file:
            theirs = _read_samples(file)
            common = len(np.intersect1d(samples, theirs, assume_unique=True))
            if common > LEAST_OVERLAP * min(len(samples), len(theirs)):
                overlaps[path] = common
    return sorted(overlaps, key=overlaps.__getitem__, reverse=True)[:MAX_PACKS]


def _equal_blocks(
    blocks: np.ndarray, prints: np.ndarray, wanted: np.ndarray, held: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Those of the positions `wanted` whose blocks are in `held`, and their positions there."""
    known, firsts = np.unique(_fingerprints(held), return_index=True)
    likely = firsts[np.searchsorted(known, prints[wanted]).clip(max=len(known) - 1)]
    parts = zip(_in_parts(wanted), _in_parts(likely), strict=True)
    equal = np.concatenate([(blocks[ours] == held[theirs]).all(1) for ours, theirs in parts])
    return wanted[equal], likely[equal]


def _in_parts(positions: np.ndarray) -> list[np.ndarray]:
    """Indexing copies, and a part's copy is small."""
    return np.array_split(positions, len(positions) // COMPARED_AT_ONCE + 1)


def _read_samples(file: BinaryIO) -> np.ndarray:
    size = file.seek(0, 2)
    file.seek(0)
    length = int.from_bytes(file.read(WORD.itemsize), "little") * WORD.itemsize
    rest = size - WORD.itemsize - length
    if rest <= 0 or rest % BLOCK_BYTES:
        raise Damaged("a file of its weights is truncated")
    return np.fromfile(file, WORD, length // WORD.itemsize)


def _read_blocks(path: Path) -> np.ndarray:
    with path.open("rb") as file:
        _read_samples(file)
        words = np.fromfile(file, WORD)
    if not len(words) or len(words) % WORDS:
        raise Damaged("a file of its weights was truncated while it was read")
    return words.reshape(-1, WORDS)
