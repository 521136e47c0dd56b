"""Compare random fused kernels with eager, at sizes that make a vendor's compiler tile them.

Each is a chain of broadcast operands of mixed types, and may end in a reduction or a softmax.
Values are small integers, so that only a softmax has any rounding.
"""

import math
import random
from collections.abc import Callable

import torch

import harness
import torch_npu_backend as npu

Step = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]

SIZES = (1, 2, 3, 5, 8, 9, 16, 37, 49, 64, 96, 130, 1000, 5003)
MAX_ELEMENTS, MAX_INTEGERS = 400_000, 30_000
CHAINS_PER_PROGRAM = 10

# Each with the dtype of its operand, if that is not the chain's.
STEPS: list[tuple[Step, torch.dtype | None]] = [
    (torch.add, None),
    (torch.mul, None),
    (torch.add, torch.float16),
    (lambda x, flags: torch.where(flags, x, 3), torch.bool),
    (lambda x, y: torch.where(x < y, x, 1), None),
]
ENDINGS: list[Callable[[torch.Tensor], torch.Tensor]] = [
    *[torch.neg] * 3,
    lambda x: x.sum(-1),
    lambda x: x.amax(-1),
    lambda x: x.amin(0),
    lambda x: x.float().softmax(-1),
    lambda x: x > 0,
    lambda x: x.half(),
]


def random_chain(rng: random.Random) -> tuple[Callable[..., torch.Tensor], list[torch.Tensor]]:
    shape = [MAX_ELEMENTS]
    while math.prod(shape) >= MAX_ELEMENTS:
        shape = rng.choices(SIZES, k=rng.choice((2, 2, 3, 3, 4)))
    dtype = torch.float32
    if math.prod(shape) < MAX_INTEGERS:
        dtype = rng.choice([dtype] * 4 + [torch.int32, torch.int64])
    steps, ending = rng.choices(STEPS, k=rng.randint(1, 3)), rng.choice(ENDINGS)
    operands = [torch.randint(-4, 5, shape).to(dtype)]
    for _, own in steps:
        broadcast = [size if rng.random() < 0.55 else 1 for size in shape]
        operands.append(torch.randint(-4, 5, broadcast).to(own or dtype))

    def chain(x: torch.Tensor, *others: torch.Tensor) -> torch.Tensor:
        for (step, _), other in zip(steps, others, strict=True):
            x = step(x, other)
        return ending(x)

    return chain, operands


@torch.no_grad()
def check(seed: int, options: harness.Options) -> None:
    torch.compiler.reset()
    torch.manual_seed(seed)
    rng = random.Random(seed)
    chains, operands = zip(*(random_chain(rng) for _ in range(CHAINS_PER_PROGRAM)), strict=True)

    def program(operands: tuple[list[torch.Tensor], ...]) -> list[torch.Tensor]:
        return [chain(*own) for chain, own in zip(chains, operands, strict=True)]

    fast = torch.compile(program, backend="npu", fullgraph=True, dynamic=False, options=options)
    torch.testing.assert_close(fast(operands), program(operands))
    assert npu.report().ops["cpu"] == 0, npu.report()


def main() -> None:
    parser = harness.argument_parser(__doc__, models=False)
    parser.add_argument("--programs", type=harness.positive_int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    for seed in range(arguments.seed, arguments.seed + arguments.programs):
        harness.progress(f"seed {seed}")
        check(seed, harness.backend_options(arguments))
    print(f"{arguments.programs * CHAINS_PER_PROGRAM} chains gave eager's results.")


if __name__ == "__main__":
    harness.run_script(main)
