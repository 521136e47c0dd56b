"""Compare random programs on a device with eager, and count those that were wrong or left the NPU.

A seed always gives the same program: `--seed N --examples 1 --show` prints it.
"""

import gc
import multiprocessing
import re
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any
from unittest import mock

import torch
from torch.fx.experimental.proxy_tensor import make_fx

import harness
import torch_npu_backend as npu
from torch_npu_backend._base.options import read_options
from torch_npu_backend._compile.pipeline import compile_graph
from torch_npu_backend._devices.host.device import HostDevice
from torch_npu_backend._frontend.capture import AtenGraph, tracing_rules
from torch_npu_backend._frontend.nodes import mutates
from zoo.npu_programs import random_program

TOLERANCE = 0.02
HEAVY = re.compile(r"mm|mv|dot|convolution|attention")

VERDICTS = {
    "stayed": "right, with every matmul and convolution on the NPU",
    "guarded": "the same, but only in the guarded lowering",
    "left": "right, but the CPU took a matmul, a convolution or the call",
    "wrong": "wrong",
    "fatal": "raised an error or killed the process",
}


def without_dynamo(function: Callable[..., Any], options: harness.Options) -> Callable[..., Any]:
    """Gives the backend the ATen graph that one eager call runs, with the weights as constants."""

    def call(*inputs: torch.Tensor) -> Any:
        with tracing_rules() as decompositions:
            module = make_fx(torch.func.functionalize(function), decompositions)(*inputs)
        if any(map(mutates, module.graph.nodes)):  # inside an op, where only AOTAutograd sees it
            return torch.compile(function, backend="npu", fullgraph=True, options=options)(*inputs)
        module.graph.eliminate_dead_code()
        for name, weight in list(module.named_parameters()):
            delattr(module, name)
            setattr(module, name, weight.detach())
        graph = AtenGraph(module, "inference", frozenset())
        return compile_graph(graph, read_options(options))(list(inputs))

    return call


def judge(
    seed: int, options: harness.Options, tolerance: float = TOLERANCE, dynamo: bool = True
) -> tuple[str, str]:
    """A key of VERDICTS, and the details."""
    program = random_program(seed)
    function, inputs = program.function(), program.inputs.values()
    torch.compiler.reset()
    if dynamo:
        fast = torch.compile(function, backend="npu", fullgraph=True, options=options)
    else:
        fast = without_dynamo(function, options)
    try:
        with torch.no_grad(), warnings.catch_warnings(action="ignore"):
            error, _ = harness.compare(fast(*inputs), function(*inputs))
    except (npu.OptionError, npu.DeviceError):
        raise
    except Exception as failure:
        return "fatal", f"{type(failure).__name__}: {failure}"
    if error > tolerance:
        return "wrong", f"off by {error:.1%}"
    report = npu.report()
    heavy = [fallback for fallback in report.fallbacks if HEAVY.search(fallback.op)]
    if report.taken_over or heavy:
        return "left", "; ".join(dict.fromkeys(fallback.reason for fallback in report.fallbacks))
    if report.guarded:
        return "guarded", report.guarded[0]
    return "stayed", ""


def prepare_worker() -> None:
    # Without a C++ compiler, PyTorch runs what the NPU leaves, which spares seconds of building.
    mock.patch.object(HostDevice, "_compiler", None).start()
    torch.set_num_threads(1)
    # Tracing makes so many objects that the collector would search all of PyTorch's too often.
    torch.compiler.reset()  # which imports the compiler
    gc.freeze()
    gc.set_threshold(50_000)


def verdicts(
    seeds: range, options: harness.Options, tolerance: float, dynamo: bool
) -> Iterator[tuple[int, str, str]]:
    """One process judges the programs, and another takes over if it dies."""
    pending = list(reversed(seeds))
    while pending:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), prepare_worker) as worker:
            try:
                while pending:
                    seed = pending.pop()
                    yield seed, *worker.submit(judge, seed, options, tolerance, dynamo).result()
            except BrokenProcessPool:
                yield seed, "fatal", "the process died"


def main() -> int:
    parser = harness.argument_parser(__doc__, models=False)
    parser.add_argument("--examples", type=harness.positive_int, default=500)
    parser.add_argument("--seed", type=int, default=0, help="the first program's")
    parser.add_argument("--show", action="store_true", help="print each program")
    parser.add_argument(
        "--no-dynamo",
        dest="dynamo",
        action="store_false",
        help="trace with make_fx, since torch.compile's tracing takes most of a program's time",
    )
    parser.set_defaults(device="hexagon", tolerance=TOLERANCE)
    arguments = parser.parse_args()
    options = {"cache_dir": None} | harness.backend_options(arguments)
    seeds = range(arguments.seed, arguments.seed + arguments.examples)
    found: dict[str, list[int]] = {verdict: [] for verdict in VERDICTS}
    for seed, verdict, details in verdicts(seeds, options, arguments.tolerance, arguments.dynamo):
        found[verdict].append(seed)
        if arguments.show:
            harness.progress(repr(random_program(seed)))
        if details or (seed + 1 - seeds.start) % 100 == 0:
            harness.progress(f"seed {seed}: {verdict} {details}")
    if arguments.json:
        harness.print_json(seeds=found)
    else:
        print_summary(found, len(seeds))
    return 1 if found["wrong"] or found["fatal"] else 0


def print_summary(found: dict[str, list[int]], total: int) -> None:
    for verdict, seeds in found.items():
        listed = f": seeds {', '.join(map(str, seeds))}" if seeds and verdict != "stayed" else ""
        print(f"{len(seeds):6} {len(seeds) / total:7.2%}  {VERDICTS[verdict]}{listed}")


if __name__ == "__main__":
    harness.run_script(main)
