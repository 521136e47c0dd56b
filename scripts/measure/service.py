"""Call one compiled model from several threads with changing shapes: results, and memory."""

import random
from concurrent.futures import ThreadPoolExecutor

import psutil
import torch
from torch import nn

import harness
import torch_npu_backend as npu

STAGES = 10
COLUMNS = {"calls": ("calls", ",d"), "resident_mb": ("resident\nMB", ".1f")}


class Ranker(nn.Module):
    """Small, so that the calls are many, but with each kind of kernel and an ATen call."""

    def __init__(self) -> None:
        super().__init__()
        self.embed, self.norm = nn.Embedding(100, 32), nn.LayerNorm(32)
        self.project, self.score = nn.Linear(32, 96), nn.Linear(32, 10)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        x = self.embed(ids)
        heads = self.project(x).unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        mixed = nn.functional.scaled_dot_product_attention(heads[0], heads[1], heads[2])
        x = self.norm(x + mixed.transpose(1, 2).flatten(2))
        return self.score(x.mean(1)).softmax(-1).topk(3).values


def main() -> None:
    parser = harness.argument_parser(__doc__, models=False)
    parser.add_argument("--calls", type=harness.positive_int, default=100_000)
    parser.add_argument("--threads", type=harness.positive_int, default=4)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    model = Ranker().eval().requires_grad_(False)
    options = harness.backend_options(arguments)
    fast = torch.compile(model, backend="npu", dynamic=True, options=options)
    batches = [torch.randint(100, (rows, n)) for rows in range(2, 9) for n in range(2, 66)]
    cases = [(ids, model(ids)) for ids in batches]
    each = -(-arguments.calls // (STAGES * arguments.threads))

    def client(seed: int) -> None:
        for ids, wanted in random.Random(seed).choices(cases, k=each):
            if not torch.allclose(fast(ids), wanted, rtol=arguments.tolerance, atol=0):
                raise harness.MeasurementError(f"a call of shape {list(ids.shape)} was wrong")

    rows = []
    with ThreadPoolExecutor(arguments.threads) as pool:
        for stage in range(STAGES):
            list(
                pool.map(client, range(stage * arguments.threads, (stage + 1) * arguments.threads))
            )
            resident = psutil.Process().memory_info().rss / 1e6
            rows.append({"calls": (stage + 1) * each * arguments.threads, "resident_mb": resident})
    if arguments.json:
        harness.print_json(stages=rows, shapes=len(cases), ops=npu.report().ops)
    else:
        harness.print_table(rows, COLUMNS)
        print(f"\nEvery result was eager's, over {len(cases)} shapes. Ops: {npu.report().ops}")


if __name__ == "__main__":
    harness.run_script(main)
