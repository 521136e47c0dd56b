"""Two gloo ranks on loopback."""

import os
import subprocess
import sys

RANK = """
import copy, sys, torch, torch.distributed as dist
import torch.distributed._functional_collectives as collectives
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
import torch_npu_backend as npu

rank = int(sys.argv[1])
torch.set_num_threads(1)
dist.init_process_group("gloo", store=dist.FileStore(sys.argv[2], 2), rank=rank, world_size=2)
torch.manual_seed(0)

class Model(nn.Sequential):
    def forward(self, x):
        for layer in self:
            x = layer(x).tanh()
        return x

model = Model(*(nn.Linear(n, 600) for n in (6, 600, 600)), nn.Linear(600, 2))
twin, batches = copy.deepcopy(model), torch.randn(2, 5, 6)

# Small buckets, so that Dynamo splits the graph to overlap the reductions.
fast = torch.compile(nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1), backend="npu")
for _ in range(2):
    fast(batches[rank]).square().mean().backward()
    twin(batches).square().mean().backward()
for ours, theirs in zip(model.parameters(), twin.parameters()):
    torch.testing.assert_close(ours.grad, theirs.grad)
assert npu.report().ops["aicore"] and not npu.report().fallbacks, npu.report()

def tensor_parallel(x, w):
    total = collectives.all_reduce((x @ w).relu(), "sum", dist.group.WORLD)
    return collectives.all_gather_tensor(total.tanh() + rank, 0, dist.group.WORLD) * 2

torch.compiler.reset()
w = torch.randn(6, 3)
got = torch.compile(tensor_parallel, backend="npu", fullgraph=True)(batches[rank], w)
total = (batches @ w).relu().sum(0).tanh()
torch.testing.assert_close(got, torch.cat([total, total + 1]) * 2)
assert npu.report().ops["aicore"] == 5, npu.report()
assert all("c10d" in fallback.op for fallback in npu.report().fallbacks), npu.report()

mesh, x = init_device_mesh("cpu", (2,)), torch.randn(2, 5, 6)

def block():
    return Model(nn.Linear(6, 8), nn.Linear(8, 6))

def assert_same_gradients(sharded, whole):
    for ours, theirs in zip(sharded.parameters(), whole.parameters(), strict=True):
        torch.testing.assert_close(ours.grad.full_tensor(), theirs.grad)

def products_on_the_device():
    rows = [row for row in npu.report().modules if row["op"].endswith("mm.default")]
    return rows and all(row["place"] == "aicore" for row in rows)

# Tensor parallelism: each rank has half of both matrices, and the same input.
torch.compiler.reset()
twin = copy.deepcopy(model := block())
parallelize_module(model, mesh, {"0": ColwiseParallel(), "1": RowwiseParallel()})
assert model[0].weight.to_local().shape == (4, 6)
got, want = torch.compile(model, backend="npu", fullgraph=True)(x[0]), twin(x[0])
torch.testing.assert_close(got + 0, want)
got.square().sum().backward()
want.square().sum().backward()
assert_same_gradients(model, twin)
assert products_on_the_device() and npu.report().fallbacks, npu.report()
assert all("c10d" in fallback.op for fallback in npu.report().fallbacks), npu.report()

# FSDP2: each step gathers the weights anew, into memory that the last one has freed.
torch.compiler.reset()
twin = copy.deepcopy(model := nn.Sequential(block(), block()))
for layer in model:
    fully_shard(layer, mesh=mesh).compile(backend="npu")
fully_shard(model, mesh=mesh)
optimizers = [torch.optim.SGD(each.parameters(), lr=0.5) for each in (model, twin)]
for _ in range(2):
    model(x[rank]).square().mean().backward()
    twin(x).square().mean().backward()
    assert_same_gradients(model, twin)
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():  # packed weights must follow too
        torch.testing.assert_close(model(x[rank]), twin(x[rank]))
assert products_on_the_device() and not npu.report().fallbacks, npu.report()
dist.destroy_process_group()
"""


def test_ddp_collectives_tensor_parallelism_and_fsdp2(tmp_path):
    script = tmp_path / "rank.py"
    script.write_text(RANK)
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    ranks = [
        subprocess.Popen(
            [sys.executable, script, str(rank), tmp_path / "store"],
            env=os.environ | {"GLOO_SOCKET_IFNAME": loopback},
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank in range(2)
    ]
    try:
        for rank in ranks:
            errors = rank.communicate(timeout=240)[1]
            assert rank.returncode == 0, errors[-3000:]
    finally:
        for rank in ranks:
            rank.kill()
            rank.wait()
