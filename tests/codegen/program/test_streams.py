import functools
import itertools

import networkx as nx
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import torch_npu_backend as npu
from npu_codegen.ir.dtypes import DType
from npu_codegen.ir.kernels import Kernel, KernelList, View
from npu_codegen.ir.loops import Affine, Buffer
from npu_codegen.program.program import assemble
from support import compiled, placed


@st.composite
def kernel_lists(draw):
    state = Buffer(DType.f32)
    views, kernels = [View(state, (8,), Affine((1,)))], []
    for _ in range(draw(st.integers(1, 25))):
        operands = draw(st.lists(st.sampled_from(views), max_size=3))
        size = draw(st.sampled_from([16, 4096, 100_000]))
        fresh = View(Buffer(DType.f32, size), (size,), Affine((1,)))
        result = draw(st.sampled_from([fresh] * 5 + views[:1]))
        kernels.append(Kernel("library", operands=operands, results={0: result}))
        views.append(result)
    return KernelList(kernels, [state], [], {}, [])


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(kernel_lists(), st.integers(2, 4))
def test_events_are_enough_and_none_is_spare(lowered, streams):
    program = assemble(lowered, lambda kernel: "", streams)
    order, events = nx.DiGraph(), []
    last, recorded, waiting, launches = {}, {}, [], itertools.count()
    for task in program.tasks:
        if task.kind == "record":
            recorded[task.target] = last[task.stream]
        elif task.kind == "wait":
            waiting.append(recorded[task.target])
        else:
            order.add_node(index := next(launches))
            events += [(earlier, index) for earlier in waiting]
            order.add_edges_from([(last[task.stream], index)] if task.stream in last else [])
            last[task.stream], waiting = index, []
    order.add_edges_from(events)
    assert set(events) <= set(nx.transitive_reduction(order).edges)

    def share_memory(a, b):
        offsets = program.memory.offsets
        if a is b or a not in offsets or b not in offsets:
            return a is b
        return offsets[a] < offsets[b] + b.nbytes and offsets[b] < offsets[a] + a.nbytes

    before = nx.transitive_closure_dag(order)
    for (i, first), (j, second) in itertools.combinations(enumerate(lowered.kernels), 2):
        pairs = [
            *itertools.product(first.writes(), second.buffers()),
            *itertools.product(first.buffers(), second.writes()),
        ]
        if any(share_memory(a, b) for a, b in pairs):
            assert before.has_edge(i, j)


def branchy(x, weights, ids):
    branches = [(x @ w).tanh().softmax(-1) @ w.t() for w in weights]
    noise = [torch.rand(3) for _ in range(2)]
    return branches[0][ids].cumsum(0), branches[1] + branches[2].sort().values, branches[3], noise


@pytest.mark.parametrize("threads", [1, 2, 5])
@torch.no_grad()
def test_streams_give_eagers_result_and_survive_a_fault(threads, request):
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(threads)
    fast = compiled(branchy, streams=3)
    x, weights = torch.randn(100, 96), [torch.randn(96, 96) / 10 for _ in range(4)]
    with pytest.raises(IndexError):
        fast(x, weights, torch.tensor([1, 100]))
    torch.manual_seed(0)
    want = branchy(x, weights, torch.tensor([1, 99]))
    with npu.profile() as profile:
        for _ in range(10):
            torch.manual_seed(0)
            torch.testing.assert_close(fast(x, weights, torch.tensor([1, 99])), want)
    assert {task["stream"] for task in profile.to_dict()["tasks"]} == {0, 1, 2}
    assert set(placed()) == {"aicore", "aicpu"}
