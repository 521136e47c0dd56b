"""The watcher sees every write, takes no read for one, and leaves eager code as it was."""

import copy
import gc
import io
import os
import pickle
import threading
import weakref

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch._subclasses import FakeTensorMode

from torch_npu_backend._base import storages
from torch_npu_backend._base.watcher import WeightWatch


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad():
        yield


def watch(weight):
    return WeightWatch([weight], [0], needs_digests=True)


def has_changed(earlier, weight):
    return not earlier.is_quiet([weight]) and watch(weight).contents != earlier.contents


def is_flagged(watched):
    return watched.contents[0].copy is None


def saved(path, **options):
    torch.save(torch.randn(40, 8), path)
    return torch.load(path, **options)


def from_safetensors(path):
    save_file({"other": torch.zeros(3), "weight": torch.randn(40, 8)}, path)
    return load_file(path)["weight"]


def made_in_inference_mode(path):
    with torch.inference_mode():
        return torch.randn(40, 8)


def mapped(path, shared):
    path.write_bytes(torch.randn(320).numpy().tobytes())
    return torch.from_file(str(path), shared, 320).view(40, 8)


def mapped_by_numpy(path):
    path.write_bytes(torch.randn(320).numpy().tobytes())
    return torch.from_numpy(np.memmap(path, np.float32, "c", shape=(40, 8)))


FLAGGED = {
    "allocated": lambda path: torch.randn(40, 8),
    "inference": made_in_inference_mode,
    "loaded": saved,
    "loaded and mapped": lambda path: saved(path, mmap=True),
    "safetensors": from_safetensors,
    "private mapping": lambda path: mapped(path, False),
}
COMPARED = {
    "numpy": lambda path: torch.from_numpy(np.ones((40, 8), np.float32)),
    "numpy's mapping": mapped_by_numpy,
    "shared memory": lambda path: torch.randn(40, 8).share_memory_(),
    "slice of shared memory": lambda path: torch.empty(0).set_(
        torch.randn(320).share_memory_().untyped_storage()[:], 0, (40, 8)
    ),
    "shared mapping": lambda path: mapped(path, True),
}


@pytest.mark.parametrize("kind", FLAGGED | COMPARED)
def test_every_kind_of_memory_is_watched_where_it_lies(kind, tmp_path):
    weight = (FLAGGED | COMPARED)[kind](tmp_path / "weights")
    address, watched = weight.data_ptr(), watch(weight)
    assert watched.is_quiet([weight])
    assert is_flagged(watched) == (kind in FLAGGED)
    with torch.inference_mode():
        weight.data[-1, -1] += 1
    assert has_changed(watched, weight)
    assert weight.data_ptr() == address


def fused(optimizer):
    def step(weight):
        weight.grad = torch.zeros_like(weight)
        weight.grad[-1] = 1
        optimizer([weight], lr=0.1, weight_decay=0, fused=True).step()

    return step


WRITES = {
    "data": lambda w: w.data[-1].zero_(),
    "out": lambda w: torch.neg(w[-1], out=w.data[-1]),
    "numpy": lambda w: w.detach().numpy()[-1].fill(0),
    "dlpack": lambda w: torch.from_dlpack(w.detach())[-1].zero_(),
    "storage": lambda w: w.untyped_storage()[-4:].fill_(0),
    "foreach": lambda w: torch._foreach_mul_([w.data[-1]], 2),
    "statistics": lambda w: nn.functional.batch_norm(
        torch.randn(4, 8), w.data[-1], w.data[-2], training=True
    ),
    "renormalised": lambda w: nn.functional.embedding(torch.tensor([39]), w.data, max_norm=0.01),
    **{kind.__name__: fused(kind) for kind in (torch.optim.SGD, torch.optim.AdamW)},
}


@pytest.mark.parametrize("write", WRITES)
def test_a_write_is_seen_by_every_watch(write):
    weight = nn.Parameter(torch.randn(40, 8))
    first, second = watch(weight), watch(weight)
    WRITES[write](weight)
    assert has_changed(first, weight)  # which sets the flag again
    assert has_changed(second, weight)


READS = {
    "save": lambda w: torch.save(w, io.BytesIO()),
    "pickle": pickle.dumps,
    "deepcopy": lambda w: copy.deepcopy(w).zero_(),
    "numpy": lambda w: w.numpy().sum(),
    "address": torch.Tensor.data_ptr,
    "the same values": lambda w: w.copy_(w.clone()),
}


@pytest.mark.parametrize("read", READS)
def test_a_read_is_no_change(read):
    weight = torch.randn(40, 8)
    before = watch(weight)
    READS[read](weight)
    after = watch(weight)
    assert after.contents == before.contents
    assert is_flagged(after)
    assert after.is_quiet([weight])


@pytest.mark.parametrize("kind", ["allocated", "safetensors"])
def test_a_numpy_view_is_compared_for_as_long_as_it_lives(kind, tmp_path):
    weight = FLAGGED[kind](tmp_path / "weights")
    array = weight.numpy()
    for _ in range(2):
        watched = watch(weight)
        assert watched.is_quiet([weight])
        array[-1, -1] += 1
        assert has_changed(watched, weight)
    watched = watch(weight)
    del array
    assert not has_changed(watched, weight)
    assert is_flagged(watch(weight))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_child_process_watches_too_and_its_writes_to_shared_memory_are_seen():
    own, shared = torch.randn(40, 8), torch.randn(40, 8)
    watched = watch(own), watch(shared)
    shared.share_memory_()
    watched = watched[0], watch(shared)
    if (child := os.fork()) == 0:
        try:
            own.data[-1], shared.data[-1] = 0, 0
            os._exit(not has_changed(watched[0], own))
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    assert watched[0].is_quiet([own])
    assert has_changed(watched[1], shared)


def test_a_write_to_a_neighbour_in_the_storage_is_no_change():
    weight, neighbour = torch.randn(2, 40)
    watched = watch(weight)
    neighbour.zero_()
    assert not has_changed(watched, weight)


def test_a_write_that_was_under_way_is_seen_when_it_ends():
    weight = torch.randn(40, 8)
    under_way = torch.from_dlpack(weight)
    watched = watch(weight)
    under_way[-1] = 0
    torch.autograd.graph.increment_version(weight)
    assert has_changed(watched, weight)


def test_with_another_layout_of_storages_all_is_compared(monkeypatch):
    monkeypatch.setattr(storages, "has_known_layout", lambda: False)
    weight = torch.randn(40, 8)
    watched = watch(weight)
    assert not is_flagged(watched)
    assert watched.is_quiet([weight])
    weight.data[-1] = 0
    assert has_changed(watched, weight)


def test_a_watched_tensor_can_grow():
    weight = torch.ones(8)
    watched = watch(weight)
    weight.resize_(4000)[8:] = 2
    assert weight.sum() == 8 + 2 * 3992
    assert has_changed(watched, weight)


def test_threads_may_clear_the_flag_while_it_is_being_set():
    weight, values = torch.zeros(4096), range(1, 400)

    def write(part):
        for value in values:
            part.fill_(value)

    threads = [threading.Thread(target=write, args=(part,)) for part in weight.chunk(2)]
    watched = watch(weight)
    for thread in threads:
        thread.start()
    while any(thread.is_alive() for thread in threads):
        watched = watched if watched.is_quiet([weight]) else watch(weight)
    watched = watched if watched.is_quiet([weight]) else watch(weight)
    assert watched.contents[0].digest == watch(torch.full((4096,), 399.0)).contents[0].digest


def test_a_borrowed_view_is_emptied_if_its_memory_is_freed_during_a_trace():
    weight = torch.randn(40, 8)
    view = storages.borrow(weight)
    with torch.inference_mode(), FakeTensorMode():  # together they refuse to set `data`
        del weight
    assert view.numel() == 0


def test_neither_a_watch_nor_a_borrowed_view_keeps_memory_alive():
    weight = torch.randn(40, 8)[1:].t()
    watched, view = watch(weight), storages.borrow(weight)
    assert np.array_equal(view.numpy(), weight.clone().numpy())
    assert watched.is_quiet([weight])
    storage = weakref.ref(weight.untyped_storage())
    del weight
    gc.collect()
    assert storage() is None
    assert view.numel() == 0
