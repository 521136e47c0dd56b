"""Two gloo ranks on loopback."""

import os
import subprocess
import sys

RANK = """
import copy, sys, torch, torch.distributed as dist
import torch.distributed._functional_collectives as collectives
from torch import nn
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
dist.destroy_process_group()
"""


def test_ddp_and_functional_collectives(tmp_path):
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
