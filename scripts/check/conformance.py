"""Run PyTorch's OpInfo table against eager, over all samples, and count where the ops ran.

A sample is right if it has eager's dtypes and shapes, the same integers, and floats within
1e-4 of each value plus 1e-5 of the largest (16-bit floats: 2e-2 of both). Samples that `aot_eager`
also gets wrong are PyTorch's faults, and are listed apart.
"""

import argparse
import contextlib
import functools
import itertools
import json
import multiprocessing
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import wait
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

import harness
import torch_npu_backend as npu

# Samples compiled as one graph, which spares a C++ compiler's start for each.
BATCH = 48
# In place of a dtype: inputs that eager refuses, which must raise the same kind of error.
REFUSALS = "refusals"
# Their values are whatever the memory held.
UNINITIALISED = {"empty", "empty_like", "empty_strided", "empty_permuted"}
UNINITIALISED |= {"new_empty", "new_empty_strided", "resize_", "resize_as_"}


@dataclass
class Outcome:
    entry: str
    dtype: str
    samples: int = 0
    ops: Counter[str] = field(default_factory=Counter)
    off_device: set[str] = field(default_factory=set)  # reasons
    failures: list[str] = field(default_factory=list)
    inherited: list[str] = field(default_factory=list)


@functools.cache
def table() -> dict[str, Any]:
    from torch.testing._internal import common_methods_invocations as definitions
    from torch.testing._internal import common_utils

    # This wrapper reseeds around random ops, which breaks the graph. We seed from outside.
    vars(definitions)["wrapper_set_seed"] = lambda op, *args, **kwargs: op(*args, **kwargs)
    # This searches the stack, slowly, for a test of PyTorch's own.
    vars(common_utils)["extract_test_fn"] = lambda: None
    return {entry.full_name: entry for entry in definitions.op_db}


def as_function(
    op: Callable[..., Any], samples: Sequence[Any]
) -> tuple[Callable[..., Any], list[Any]]:
    """A function of the samples' tensors alone, so that their numbers are constants to Dynamo."""
    leaves, structure = tree_flatten([((s.input, *s.args), s.kwargs) for s in samples])
    places = [index for index, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
    names = {
        f"x{index}" if index in places else f"c{index}": leaf for index, leaf in enumerate(leaves)
    }

    class Name(str):
        __repr__ = str.__str__

    # Written out as source, since Dynamo is slow to trace through containers.
    calls = [
        f"op({', '.join([*map(repr, args), *(f'{k}={v!r}' for k, v in kwargs.items())])})"
        for args, kwargs in tree_unflatten(list(map(Name, names)), structure)
    ]
    scope: dict[str, Any] = {"op": op, "__name__": __name__} | {
        k: v for k, v in names.items() if k[0] == "c"
    }
    exec(f"def run({', '.join(f'x{i}' for i in places)}): return [{', '.join(calls)}]", scope)
    return scope["run"], [leaves[index] for index in places]


def fresh(tensor: torch.Tensor) -> torch.Tensor:
    """A copy with the same strides and offset, for ops that write to their arguments."""
    if tensor.layout != torch.strided or tensor.is_conj() or tensor.is_neg():
        return tensor.detach().clone()
    storage = tensor.untyped_storage().clone()
    return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def results(function: Callable[..., Any], tensors: list[Any]) -> list[Any]:
    torch.manual_seed(0)
    inputs = tree_map_only(torch.Tensor, fresh, tensors)
    return tree_leaves([function(*inputs), inputs])


def assert_same(got: list[Any], want: list[Any], values: bool) -> None:
    assert len(got) == len(want), "the number of results differs"
    for ours, theirs in zip(got, want, strict=True):
        if not isinstance(theirs, torch.Tensor):
            both_nan = ours != ours and theirs != theirs
            assert ours == theirs or both_nan, f"{ours} is not {theirs}"
        elif not values:
            assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), "the types differ"
        elif theirs.is_floating_point() or theirs.is_complex():
            sizes = theirs.to_dense().to(torch.complex128).abs().nan_to_num(0, 0, 0)
            largest = max(1.0, sizes.max().item()) if sizes.numel() else 1.0
            rtol, atol = (2e-2, 2e-2) if theirs.element_size() == 2 else (1e-4, 1e-5)
            torch.testing.assert_close(ours, theirs, rtol=rtol, atol=atol * largest, equal_nan=True)
        else:
            torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def problem(entry: Any, samples: Sequence[Any], backend: str, **settings: Any) -> str | None:
    """What is wrong with `backend` on these samples, if anything."""
    function, tensors = as_function(entry.op, samples)
    want = results(function, tensors)
    torch.compiler.reset()
    try:
        got = results(torch.compile(function, backend=backend, dynamic=False, **settings), tensors)
        assert_same(got, want, values=entry.name not in UNINITIALISED)
    except Exception as error:
        return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
    return None


def accepted_samples(entry: Any, dtype: torch.dtype) -> Iterator[Any]:
    torch.manual_seed(0)
    for sample in entry.sample_inputs("cpu", dtype):
        try:
            results(*as_function(entry.op, [sample]))
        except Exception:
            continue  # eager refuses it
        yield sample


@torch.no_grad()
def check(name: str, dtype: str, options: harness.Options, most: int | None = None) -> Outcome:
    """`most` takes that many samples, evenly spread, in place of all."""
    if dtype == REFUSALS:
        return check_refusals(name, options)
    entry, outcome = table()[name], Outcome(name, dtype)

    def count_placement() -> None:
        report = npu.report()
        outcome.ops.update(report.ops)
        outcome.off_device.update(f"{f.op}: {f.reason}" for f in report.fallbacks)

    def check_samples(samples: Sequence[Any]) -> None:
        found = problem(entry, samples, "npu", fullgraph=True, options=options)
        if found and len(samples) > 1:
            for sample in samples:
                check_samples([sample])
            return
        whole = not (found and found.startswith(("Unsupported:", "UserError:")))
        if not whole:
            outcome.off_device.add("Dynamo can't capture it as one graph")
            found = problem(entry, samples, "npu", options=options)
        count_placement()
        if found:
            theirs = problem(entry, samples, "aot_eager", fullgraph=whole)
            (outcome.inherited if theirs else outcome.failures).append(
                f"{found} <- {samples[0].summary()[:400]}"
            )

    with warnings.catch_warnings(action="ignore"):
        samples = list(accepted_samples(entry, getattr(torch, dtype)))
        samples = samples[:: -(-len(samples) // most)] if most and samples else samples
        outcome.samples = len(samples)
        for start in range(0, len(samples), BATCH):
            check_samples(samples[start : start + BATCH])
    return outcome


def refusal(function: Callable[..., Any], tensors: list[Any]) -> Exception | None:
    torch.compiler.reset()
    try:
        results(function, tensors)
    except Exception as error:
        return error
    return None


def refused_samples(entry: Any) -> Iterator[Any]:
    """OpInfo's own bad inputs, and a sample of each dtype that the op lacks."""
    if entry.error_inputs_func:
        yield from (error.sample_input for error in entry.error_inputs("cpu"))
    for dtype in (torch.int64, torch.bool, torch.float32):
        if dtype not in entry.supported_dtypes("cpu"):
            with contextlib.suppress(Exception):  # many can't even be made
                yield from itertools.islice(entry.sample_inputs("cpu", dtype), 1, 3)


@torch.no_grad()
def check_refusals(name: str, options: harness.Options) -> Outcome:
    entry, outcome = table()[name], Outcome(name, REFUSALS)
    with warnings.catch_warnings(action="ignore"):
        for sample in refused_samples(entry):
            function, tensors = as_function(entry.op, [sample])
            if not (wanted := refusal(function, tensors)):
                continue
            outcome.samples += 1
            ours = refusal(torch.compile(function, backend="npu", options=options), tensors)
            if not isinstance(ours, type(wanted)):
                theirs = refusal(torch.compile(function, backend="aot_eager"), tensors)
                (
                    outcome.failures if isinstance(theirs, type(wanted)) else outcome.inherited
                ).append(f"{str(ours)[:100]}, not {wanted!r:.150} <- {sample.summary()[:300]}")
    return outcome


def in_children(
    jobs: list[tuple[str, str]], work: Callable[..., Outcome], count: int
) -> Iterator[Outcome]:
    """Each job in a fork of its own, so that a crash is one entry's failure."""
    context = multiprocessing.get_context("fork")
    running: dict[Any, tuple[Any, tuple[str, str]]] = {}
    while jobs or running:
        while jobs and len(running) < count:
            job, (receiver, sender) = jobs.pop(0), context.Pipe(duplex=False)
            child = context.Process(target=lambda s=sender, j=job: s.send(work(*j)))
            child.start()
            sender.close()
            running[receiver] = child, job
        finished: list[Any] = wait(list(running))
        for ready in finished:
            child, job = running.pop(ready)
            try:
                yield ready.recv()
            except EOFError:
                child.join()
                yield Outcome(*job, failures=[f"the process ended with status {child.exitcode}"])
            child.join()


def summarise(outcomes: list[Outcome]) -> list[harness.Row]:
    rows = []
    for dtype in dict.fromkeys(outcome.dtype for outcome in outcomes):
        own = [outcome for outcome in outcomes if outcome.dtype == dtype]
        whole = [o for o in own if not (o.off_device or o.failures or o.inherited)]
        shares = {
            "on_device": len(whole) / len(own),
            "generated": sum(not outcome.ops["aicpu"] for outcome in whole) / len(own),
        }
        rows.append(
            {
                "dtype": dtype,
                "entries": len(own),
                "samples": sum(outcome.samples for outcome in own),
                "wrong": sum(len(outcome.failures) for outcome in own),
                "inherited": sum(len(outcome.inherited) for outcome in own),
                **({} if dtype == REFUSALS else shares),
            }
        )
    return rows


COLUMNS = {
    "dtype": ("dtype", ""),
    "entries": ("entries", "d"),
    "samples": ("samples", "d"),
    "wrong": ("wrong or\ncrashed", "d"),
    "inherited": ("wrong under\naot_eager too", "d"),
    "on_device": ("entries with\nno cpu op", ".1%"),
    "generated": ("and no\naicpu op", ".1%"),
}


def main() -> int:
    parser = harness.argument_parser(__doc__, models=False)
    parser.add_argument(
        "entries", nargs="*", metavar="ENTRY", help="such as add or div.floor_rounding"
    )
    parser.add_argument("--dtypes", default=f"float32,int64,bool,{REFUSALS}")
    parser.add_argument("--samples", type=harness.positive_int, help="per entry (default: all)")
    parser.add_argument("--jobs", type=harness.positive_int, default=multiprocessing.cpu_count())
    parser.add_argument("--log", type=argparse.FileType("a"), help="append a JSON line per entry")
    arguments = parser.parse_args()
    options, dtypes = harness.backend_options(arguments), arguments.dtypes.replace(",", " ").split()
    unknown = [name for name in arguments.entries if name not in table()]
    unknown += [
        name
        for name in dtypes
        if name != REFUSALS and not isinstance(getattr(torch, name, None), torch.dtype)
    ]
    if unknown:
        parser.error(f"unknown entries or dtypes: {', '.join(unknown)}")
    jobs = [
        (name, dtype)
        for dtype in dtypes
        for name in arguments.entries or table()
        if dtype == REFUSALS or getattr(torch, dtype) in table()[name].supported_dtypes("cpu")
    ]

    torch.set_num_threads(1)  # a thread pool doesn't survive a fork
    check("addmm", "float32", options, 1)  # each child inherits what a first compilation loads
    outcomes = []
    work = functools.partial(check, options=options, most=arguments.samples)
    for outcome in in_children(jobs, work, arguments.jobs):
        outcomes.append(outcome)
        harness.progress(f"{outcome.entry} {outcome.dtype}: {len(outcome.failures)} wrong")
        if arguments.log:
            record = vars(outcome) | {"off_device": sorted(outcome.off_device)}
            print(json.dumps(record), file=arguments.log, flush=True)

    if arguments.json:
        harness.print_json(summary=summarise(outcomes))
    else:
        harness.print_table(summarise(outcomes), COLUMNS)
        for title, kind in (("Wrong under aot_eager too", "inherited"), ("Wrong", "failures")):
            for outcome in outcomes:
                if found := getattr(outcome, kind):
                    print(f"\n{title}: {outcome.entry} {outcome.dtype}, {len(found)}: {found[0]}")
    return int(any(outcome.failures for outcome in outcomes))


if __name__ == "__main__":
    harness.run_script(main)
