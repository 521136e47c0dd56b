"""The cache alone, on artifacts that hold no program."""

import os
import signal
import stat
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from torch_npu_backend._base.artifact import Artifact, pack
from torch_npu_backend._base.cache import ABANDONED_SECONDS, Cache
from torch_npu_backend._base.notices import forget_warnings

A, B, C, D = (letter * 64 for letter in "abcd")
ARTIFACT = Artifact({}, {"code": bytes(1000)})
SIZE = len(pack(ARTIFACT, A))


@pytest.fixture(autouse=True)
def no_unexpected_warning():
    forget_warnings()
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        yield


def files(root):
    return sorted(path for path in root.rglob("*") if path.is_file())


def age(path, seconds):
    os.utime(path, (time.time() - seconds,) * 2)


def test_what_was_put_is_found(tmp_path):
    cache = Cache(tmp_path / "not" / "yet", 10 * SIZE)
    assert cache.get(A) is None
    cache.put(A, ARTIFACT)
    assert (cache.get(A), cache.get(B)) == (ARTIFACT, None)


def test_it_is_private_whatever_the_umask(tmp_path):
    previous = os.umask(0)
    try:
        Cache(tmp_path / "cache", SIZE).put(A, ARTIFACT)
    finally:
        os.umask(previous)
    assert [stat.S_IMODE(p.stat().st_mode) for p in sorted(tmp_path.rglob("*"))] == [
        0o700,
        0o700,
        0o600,
    ]


@pytest.mark.parametrize("opening", ["group", "world", "owner"])
def test_a_folder_that_others_can_write_is_not_trusted(tmp_path, monkeypatch, opening):
    cache = Cache(tmp_path, 10 * SIZE)
    cache.put(A, ARTIFACT)
    (entry,) = files(tmp_path)
    if opening == "owner":
        monkeypatch.setattr(os, "getuid", lambda: entry.stat().st_uid + 1)
    else:
        entry.parent.chmod({"group": 0o770, "world": 0o707}[opening])
    with pytest.warns(UserWarning, match="other users") as caught:
        assert cache.get(A) is None
        cache.put(B, ARTIFACT)
    assert len(caught) == 1
    assert files(tmp_path) == [entry]


def test_the_least_recently_used_entry_goes(tmp_path):
    cache = Cache(tmp_path, 3 * SIZE)
    for key in (A, B, C):
        cache.put(key, ARTIFACT)
    for path, seconds in zip(files(tmp_path), (30, 20, 10), strict=True):
        age(path, seconds)
    cache.get(A)
    cache.put(D, ARTIFACT)
    assert [path.stem for path in files(tmp_path)] == [A, C, D]


def test_an_entry_above_the_bound_displaces_nothing(tmp_path):
    cache = Cache(tmp_path, 2 * SIZE)
    cache.put(A, ARTIFACT)
    cache.put(B, Artifact({}, {"code": bytes(3 * SIZE)}))
    assert [path.stem for path in files(tmp_path)] == [A]


def test_a_large_cache_is_seldom_listed_and_stays_within_its_limit(tmp_path, monkeypatch):
    cache, looks, scandir = Cache(tmp_path, 1000 * SIZE), [], os.scandir
    cache.put(A, ARTIFACT)
    for number in range(500):
        (tmp_path / "artifacts" / f"{number:064x}.npu").write_bytes(b"another process's")
    monkeypatch.setattr(os, "scandir", lambda path: looks.append(path) or scandir(path))
    for _ in range(8):
        cache.put(B, ARTIFACT)
    assert len(looks) == 2

    Cache(tmp_path, 2 * SIZE).put(C, ARTIFACT)
    assert sum(path.stat().st_size for path in files(tmp_path)) <= 2 * SIZE


def test_eviction_leaves_the_users_files(tmp_path):
    (tmp_path / "artifacts").mkdir(mode=0o700)
    own = [tmp_path / "artifacts" / name for name in ("model.npu", "notes.partial")]
    for path in own:
        path.write_bytes(bytes(SIZE))
        age(path, 2 * ABANDONED_SECONDS)
    Cache(tmp_path, 0).put(A, ARTIFACT)
    assert files(tmp_path) == own


def test_an_entry_evicted_while_it_is_read_stays_gone(tmp_path, monkeypatch):
    cache, read = Cache(tmp_path, SIZE), Path.read_bytes
    cache.put(A, ARTIFACT)
    monkeypatch.setattr(Path, "read_bytes", lambda path: (read(path), path.unlink())[0])
    assert cache.get(A) == ARTIFACT
    assert files(tmp_path) == []


@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
def test_a_killed_writer_leaves_no_entry_and_is_cleaned_up_later(tmp_path):
    cache = Cache(tmp_path, 10 * SIZE)
    if (child := os.fork()) == 0:
        try:
            os.replace = lambda *paths: os.kill(os.getpid(), signal.SIGKILL)
            cache.put(A, ARTIFACT)
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
    (leftover,) = files(tmp_path)
    assert cache.get(A) is None

    cache.put(A, ARTIFACT)
    assert cache.get(A) == ARTIFACT
    assert leftover.exists(), "a recent one may belong to a writer that is still at work"
    age(leftover, 2 * ABANDONED_SECONDS)
    cache.put(B, ARTIFACT)
    assert [path.stem for path in files(tmp_path)] == [A, B]


def test_racing_writers_and_evictors_see_whole_entries_or_none(tmp_path):
    cache = Cache(tmp_path, 2 * SIZE)

    def use(key):
        cache.put(key, ARTIFACT)
        return cache.get(key)

    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(use, [A, B, C, D] * 50))
    assert ARTIFACT in found and all(artifact in (ARTIFACT, None) for artifact in found)
    cache.put(A, ARTIFACT)
    assert sum(path.stat().st_size for path in files(tmp_path)) <= 2 * SIZE
