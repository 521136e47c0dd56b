"""Compare random programs with eager: views, broadcasts, reductions, writes and mixed dtypes.

Values stay small multiples of 1/4, so every float operation is exact and results must be equal.
"""

import os
import random
import shlex
import subprocess
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import hypothesis
import torch
from hypothesis import strategies

import harness
import torch_npu_backend as npu
from npu_codegen.ir.graph import GRAPH_CHECKS
from npu_codegen.ir.verifier import verify
from torch_npu_backend._devices.toolchain import find_compiler, why_no_compiler

DTYPES = ["float32"] * 4 + ["float64", "float16", "bfloat16"]
DTYPES += ["int64", "int32", "int16", "int8", "uint8", "bool"]
SIZES = (1, 2, 2, 3, 4, 4, 6, 9, 37)
LARGEST = 60  # with two bits of fraction, a bfloat16 still holds it

# {a}, {b}, {c} are earlier values; {d}, {e} axes of {a}; {n} a small number; {t} a dtype.
VIEWS = [
    *("{a}.transpose({d}, {e})", "{a}.unsqueeze({d})", "{a}.select({d}, -1)", "{a}.flatten()"),
    *("{a}.narrow({d}, 1, {a}.shape[{d}] - 1)", "{a}[..., ::2]", "{a}[{n}:]", "{a}[..., :{n}]"),
    *("{a}.reshape(2, -1)", "{a}.reshape(-1, 3)", "{a}.unflatten({d}, (2, -1))", "{a}.squeeze()"),
    *("{a}.expand(2, *{a}.shape)", "{a}.diagonal({n}, {d}, {e})", "{a}.unfold({d}, 2, 1)"),
    *("{a}.chunk(2, {d})[-1]", "{a}.contiguous()", "{a}.flatten({d})"),
]
COMPUTATIONS = [
    *("{a} + {b}", "{a} - {b}", "{a} * {b}", "{a} * 0.5", "{a} + {n}", "-{a}", "{a}.abs()"),
    *("{a} // 2", "{a} % 3", "{a} < {b}", "{a} == {n}", "{a} & {b}", "{a}.to(torch.{t})"),
    *("torch.maximum({a}, {b})", "torch.where({a} > 0, {b}, {c})", "{a}.relu()", "{a}.clone()"),
    *("{a}.sum({d})", "{a}.sum(({d}, {e}), keepdim=True)", "{a}.sum()", "{a}.amax({d}, True)"),
    *("{a}.argmax({d})", "{a}.argmin()", "{a}.any({d})", "{a} - {a}.amin({d}, True)"),
    *("torch.cat([{a}, {b}], {d})", "torch.stack([{a}, {b}], {d})", "{a}.flip({d})", "{a}.tril()"),
    *("{a} @ {b}", "{a}.mT @ {a}", "{a} @ {a}.mT + {b}", "{a}.cumsum({d})", "{a}.repeat(2, 1, 1)"),
    *("{a}[{b}.long() % len({a})]", "{a}.gather({d}, {a}.argsort(dim={d}, stable=True))"),
    "torch.nn.functional.pad({a}, ({n}, 1))",
    "torch.nn.functional.max_pool2d({a}, 2, 1, 1)",
    "torch.nn.functional.conv1d({a}, {a}[..., :2]) + {n}",
]
WRITES = [
    *("{a}.add_({n})", "{a}.mul_({b}.clone())", "{a}.copy_({b}.clone())", "{a}.clamp_(min={n})"),
    *("{a}.masked_fill_({b} > 0, 1)", "{a}.select({d}, 0).zero_()"),
    "{a}.index_add_({d}, torch.zeros({a}.shape[{d}], dtype=torch.long), {a}.clone())",
    "{a}.index_fill_({d}, torch.tensor([-1]), 1)",
]


@dataclass(frozen=True, repr=False)
class Program:
    source: str
    inputs: list[torch.Tensor]

    def __repr__(self) -> str:
        return f"{self.source}\non {[(x.dtype, x.shape, x.stride()) for x in self.inputs]}"

    def function(self) -> Callable[..., Any]:
        scope: dict[str, Any] = {"torch": torch, "__name__": __name__}
        exec(self.source, scope)
        return scope["program"]

    def run(self, function: Callable[..., Any]) -> tuple[Any, list[torch.Tensor]]:
        inputs = [x.clone() for x in self.inputs]
        return function(*inputs), inputs


def random_input(rng: random.Random, shape: list[int]) -> torch.Tensor:
    shape = [1 if rng.random() < 0.15 else size for size in shape[rng.choice((0, 0, 1)) :]]
    order = rng.sample(range(len(shape)), len(shape))
    generator = torch.Generator().manual_seed(rng.randrange(2**31))
    values = torch.randint(-3, 4, [shape[axis] for axis in order], generator=generator)
    values = values.permute([order.index(axis) for axis in range(len(shape))])
    return values.to(getattr(torch, rng.choice(DTYPES)))


def is_exact(x: torch.Tensor) -> bool:
    return not x.is_floating_point() or bool(((x * 4).frac().eq(0) & x.abs().le(LARGEST)).all())


def overlaps_itself(x: torch.Tensor) -> bool:
    places = torch.arange(x.untyped_storage().nbytes()).as_strided(x.shape, x.stride())
    return places.unique().numel() < x.numel()


def random_program(rng: random.Random, steps: int) -> Program:
    shape = [rng.choice(SIZES) for _ in range(rng.randint(1, 4))]
    inputs = [random_input(rng, shape) for _ in range(3)]
    names = ["v0", "v1", "v2"]
    lines: list[str] = []

    def with_lines(lines: list[str], results: list[str]) -> Program:
        body = "".join(f"    {line}\n" for line in [*lines, f"return {', '.join(results)},"])
        return Program(f"def program(v0, v1, v2):\n{body}", inputs)

    values = inputs
    for _ in range(8 * steps):
        a, b, c = rng.choice(names[-3:] + names), rng.choice(names), rng.choice(names)
        first = values[names.index(a)]
        d, e = (rng.randrange(max(1, first.dim())) for _ in "de")
        kind = rng.choice([VIEWS, VIEWS, COMPUTATIONS, COMPUTATIONS, COMPUTATIONS, WRITES])
        n, t = rng.randint(-1, 2), rng.choice(DTYPES)
        line = f"v{len(names)} = " + rng.choice(kind).format(a=a, b=b, c=c, d=d, e=e, n=n, t=t)
        longer = with_lines([*lines, line], [*names, f"v{len(names)}"])
        try:
            results, _ = longer.run(longer.function())
        except (RuntimeError, IndexError, TypeError, ValueError):
            continue  # eager refuses this step
        # Eager leaves two things undefined: such a write, and a float that an integer can't hold.
        undefined = (kind is WRITES and overlaps_itself(first)) or (
            "uint8" in line and first.is_floating_point()
        )
        if not undefined and results[-1].numel() < 200_000 and all(map(is_exact, results)):
            names, lines, values = [*names, f"v{len(names)}"], [*lines, line], list(results)
        if len(lines) == steps:
            break
    return with_lines(lines, [name for name in names[3:-1] if rng.random() < 0.3] + names[-1:])


def compare(program: Program, backend: str, **settings: Any) -> None:
    torch.compiler.reset()
    fast = torch.compile(program.function(), backend=backend, fullgraph=True, **settings)
    got, want = program.run(fast), program.run(program.function())
    torch.testing.assert_close(got, want, rtol=0, atol=0)


def check(program: Program, dynamic: bool, options: harness.Options) -> None:
    try:
        compare(program, "npu", dynamic=dynamic, options={"shapes": "full"} | options)
    except Exception:
        try:
            compare(program, "aot_eager", dynamic=dynamic)
        except Exception:
            hypothesis.reject()  # a fault in PyTorch's tracing, before any backend runs
        raise
    assert npu.report().ops["cpu"] == 0, npu.report()


def fuzz(examples: int, seed: int, dynamic: bool, options: harness.Options) -> None:
    """Raises at the first program that differs from eager, and prints it."""

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=examples,
        deadline=None,
        database=None,
        suppress_health_check=list(hypothesis.HealthCheck),
        phases=[hypothesis.Phase.generate],
    )
    @hypothesis.given(strategies.randoms(use_true_random=True), strategies.integers(6, 24))
    def agrees_with_eager(rng: random.Random, steps: int) -> None:
        program = random_program(rng, steps)
        hypothesis.note(repr(program))
        check(program, dynamic, options)

    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        agrees_with_eager()


def restart_with_sanitizer() -> None:
    """AddressSanitizer's run time has to be the first library of the process."""
    compiler = find_compiler()
    if compiler is None:
        raise harness.MeasurementError(why_no_compiler())
    libraries = [
        subprocess.check_output([*compiler.command, f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    environment = {
        "CXX": shlex.join([*compiler.command, "-fsanitize=address"]),
        "LD_PRELOAD": ":".join(libraries),
        "ASAN_OPTIONS": "detect_leaks=0",
    }
    os.execve(sys.executable, sys.orig_argv, os.environ | environment)


def main() -> None:
    parser = harness.argument_parser(__doc__, models=False)
    parser.add_argument("--examples", type=harness.positive_int, default=500)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--dynamic", action="store_true", help="make every size symbolic")
    parser.add_argument("--sanitize", action="store_true", help="under AddressSanitizer (g++)")
    arguments = parser.parse_args()
    if arguments.sanitize and "libasan" not in os.environ.get("LD_PRELOAD", ""):
        restart_with_sanitizer()
    options = {"cache_dir": None} | harness.backend_options(arguments)
    GRAPH_CHECKS.add(verify)
    fuzz(arguments.examples, arguments.seed, arguments.dynamic, options)
    print(f"{arguments.examples} programs gave eager's results, with no op on the CPU.")


if __name__ == "__main__":
    harness.run_script(main)
