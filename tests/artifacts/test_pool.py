"""Entries of the cache share the weights that they have in common."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from torch_npu_backend._base.artifact import Artifact
from torch_npu_backend._base.cache import Cache

A, B, C, D = (letter * 64 for letter in "abcd")
SIZE = 2**20


def program(weights, order=0):
    """As a vendor's binary: code of its own, and tiles of weights in an order of its own."""
    tiles = np.random.default_rng(weights).integers(0, 256, (SIZE // 2048, 2048), np.uint8)
    random = np.random.default_rng(1000 + order)
    binary = random.bytes(256 * (order + 1)) + random.permutation(tiles).tobytes() + b"end"
    return Artifact({"order": order}, {"a.bin": binary, "small": b"text", "constants/x": b""})


def size(cache):
    return sum(cache.entries().values())


def make_older(cache):
    for path in cache.entries():
        os.utime(path, ns=(0, path.stat().st_mtime_ns - 10**10))


def test_weights_are_kept_once_in_whatever_order(tmp_path):
    cache = Cache(tmp_path, 10 * SIZE)
    for order, key in enumerate((A, B, C, D)):
        cache.put(key, program(0, order))
    cache.put(A, program(0))
    assert SIZE < size(cache) < 1.05 * SIZE
    assert [cache.get(key) for key in (A, B, C, D)] == [program(0, order) for order in range(4)]
    assert list(cache.get(A).files) == list(program(0).files)


def test_one_changed_bit_is_kept(tmp_path):
    cache, changed = Cache(tmp_path, 10 * SIZE), bytearray(program(0).files["a.bin"])
    for at in (5007, 5015):  # the top bits of two words, which leave the fingerprint as it was
        changed[at] ^= 0x80
    cache.put(A, program(0))
    cache.put(B, other := Artifact({}, {"a.bin": bytes(changed)}))
    assert (cache.get(A), cache.get(B)) == (program(0), other)


def test_weights_stay_as_long_as_their_most_recent_program(tmp_path):
    cache = Cache(tmp_path, int(2.5 * SIZE))
    for key, artifact in ((A, program(0)), (B, program(1)), (C, program(0, 1)), (D, program(2))):
        make_older(cache)
        cache.put(key, artifact)
    assert (cache.get(B), cache.get(C), cache.get(D)) == (None, program(0, 1), program(2))
    assert size(cache) <= cache.max_bytes


def test_weights_above_the_bound_displace_nothing(tmp_path):
    cache, small = Cache(tmp_path, SIZE // 2), Artifact({}, {"code": b"1"})
    cache.put(A, small)
    cache.put(B, program(0))
    assert [path.stem for path in cache.entries()] == [A]


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.unlink(),
        lambda path: path.write_bytes(b""),
        lambda path: path.write_bytes(path.read_bytes()[:-100]),
        lambda path: path.write_bytes(path.read_bytes()[:-2048]),
        lambda path: path.write_bytes(b"\xff" * 8 + path.read_bytes()[8:]),
        lambda path: path.write_bytes(path.read_bytes()[:-9000] + bytes(9000)),
    ],
)
def test_damaged_weights_are_a_miss_and_the_next_write_heals(tmp_path, damage):
    cache = Cache(tmp_path, 10 * SIZE)
    cache.put(A, program(0))
    cache.put(B, program(0, 1))
    damage(max(cache.entries(), key=cache.entries().get))
    assert (cache.get(A), cache.get(B)) == (None, None)
    cache.put(B, program(0, 1))
    assert cache.get(B) == program(0, 1)


def test_racing_writers_evictors_and_clearers_see_whole_programs_or_none(tmp_path):
    cache = Cache(tmp_path, int(1.5 * SIZE))
    programs = {key: program(order % 2, order) for order, key in enumerate((A, B, C, D))}

    def use(key):
        cache.put(key, programs[key])
        found = cache.get(key)
        if key == D:
            cache.clear()
        return found

    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(use, keys := [*programs] * 8))
    assert all(each in (None, programs[key]) for key, each in zip(keys, found, strict=True))
    assert use(D) == programs[D] and not list((tmp_path / "artifacts").iterdir())
