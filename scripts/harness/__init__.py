"""What the measuring scripts share: arguments, runners, comparison with eager, timing, output."""

import argparse
import ast
import contextlib
import copy
import json
import math
import multiprocessing
import os
import platform
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, TypeVar
from unittest import mock

import torch
from tabulate import tabulate
from torch._dynamo.exc import BackendCompilerFailed
from torch.utils._pytree import tree_leaves

import torch_npu_backend as npu
import zoo
from zoo import others

# The peers that we measure are imported later, here or in a child process.
os.environ.update(ORT_DISABLE_TELEMETRY="1", OPENVINO_TELEMETRY_OPTOUT="1")

MAX_ERROR = 1e-4
BURST = 3  # timed calls in each turn

Options = dict[str, Any]
Row = dict[str, Any]
T = TypeVar("T")


class MeasurementError(Exception):
    """A figure would not mean what its label says."""


MISTAKES = (
    zoo.ModelError,
    MeasurementError,
    npu.OptionError,
    npu.DeviceError,
    npu.PackageError,
    npu.UnsupportedError,
)


def argument_parser(description: str | None, *, models: bool = True) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    if models:
        parser.add_argument(
            "models",
            nargs="*",
            type=model_names,
            action=Joined,
            default=list(zoo.ZOO),
            metavar="MODEL",
            help=f"{', '.join(zoo.ZOO)} (default: all); others, for the architectures of "
            f"zoo/others.py; or your own as {zoo.SPEC_FORMS}, "
            "where the function returns (model, args) or (model, args, kwargs)",
        )
    parser.add_argument("--device", help="the backend's device option")
    parser.add_argument(
        "--option",
        action="append",
        type=option,
        default=[],
        metavar="NAME=VALUE",
        help="a backend option, such as freeze=True or 'cpu_ops=[\"aten.tanh\"]'; repeatable",
    )
    parser.add_argument(
        "--tolerance",
        type=float,
        default=MAX_ERROR,
        help=f"largest error allowed, over eager's largest value (default: {MAX_ERROR})",
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    return parser


def add_runners_argument(parser: argparse.ArgumentParser, known: Sequence[str]) -> None:
    choices = ",".join(known)

    def runners(text: str) -> list[str]:
        chosen = set(text.lower().replace(",", " ").split())
        if not chosen or not chosen <= set(known):
            raise argparse.ArgumentTypeError(f"expected some of {choices}, not {text!r}")
        return [runner for runner in known if runner in chosen]

    parser.add_argument(
        "--runners", type=runners, default=choices, help=f"some of {choices}, joined by commas"
    )


def add_names_argument(parser: argparse.ArgumentParser, what: str, known: Iterable[str]) -> None:
    """Any of a script's own cases, by position."""
    names = list(known)

    def name(text: str) -> str:
        if (plain := text.strip().lower().replace("-", "_")) not in names:
            raise argparse.ArgumentTypeError(f"expected one of {', '.join(names)}, not {text!r}")
        return plain

    parser.add_argument(
        what, nargs="*", type=name, default=names, help=f"{', '.join(names)} (default: all)"
    )


def model_name(text: str) -> str:
    try:
        return zoo.resolve(text)
    except zoo.ModelError as error:
        raise argparse.ArgumentTypeError(str(error)) from error


def model_names(text: str) -> list[str]:
    if text.strip().lower() == "others":
        return [f"others:{make.__name__}" for make in others.ARCHITECTURES]
    return [model_name(text)]


class Joined(argparse.Action):
    """Stores lists of names as one list."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option: Any = None) -> None:
        names = values if values is self.default else [name for some in values for name in some]
        setattr(namespace, self.dest, names)


def positive_int(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, not {text!r}")
    return int(text)


def option(text: str) -> tuple[str, Any]:
    """NAME=VALUE, where a value that is neither a JSON nor a Python literal is a string."""
    name, equals, value = (part.strip() for part in text.partition("="))
    if not name or not equals:
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, not {text!r}")
    for parse in (json.loads, ast.literal_eval):
        with contextlib.suppress(ValueError, SyntaxError):
            return name, parse(value)
    return name, value


def backend_options(arguments: argparse.Namespace, *, own_cache: bool = False) -> Options:
    options = dict(arguments.option) | ({"device": arguments.device} if arguments.device else {})
    if own_cache and "cache_dir" in options:
        raise MeasurementError("cache_dir cannot be set: this script makes its own empty caches")
    return options


def run_script(main: Callable[[], int | None]) -> None:
    """Exit with main's status. A mistake of the user's gets a message, a bug its traceback."""
    try:
        sys.exit(main())
    except MISTAKES as error:
        sys.exit(f"error: {error}")


def first_call(model: zoo.Model, runner: str, options: Options) -> tuple[Callable[..., Any], Any]:
    """Compile `model` for `runner` and call it once. Returns the callable and its result."""
    if runner == "eager":
        return model.module, model.run(model.module)
    # Isolated, each runner has its own Dynamo cache entries and its own recompile limit.
    function = torch.compile(  # type: ignore[call-overload]  # the overloads omit the last keyword
        model.module,
        backend=runner,
        options=options if runner == "npu" and options else None,
        isolate_recompiles=True,
    )
    try:
        with freezing() if runner == "inductor" else contextlib.nullcontext():
            return function, model.run(function)
    except BackendCompilerFailed as error:
        # Unwrapped here, because Dynamo's wrapper loses its cause on the way out of a child.
        if isinstance(error.inner_exception, npu.OptionError):
            raise error.inner_exception from None
        raise


@contextlib.contextmanager
def freezing() -> Iterator[None]:
    """Have Inductor freeze what it compiles in this block, and check that it did."""
    from torch._inductor import config
    from torch._inductor import freezing as passes

    # options={"freezing": True} is not enough: Dynamo reads the global setting while it traces,
    # and without it hands Inductor no weights to freeze.
    with (
        config.patch(freezing=True, freezing_discard_parameters=False),
        mock.patch.object(passes, "freeze", wraps=passes.freeze) as freeze,
    ):
        yield
    if not freeze.called:
        raise MeasurementError("Inductor did not freeze the model")


def eager_result(model: zoo.Model) -> Any:
    """Eager's result, on copies of the inputs in case the model writes to them."""
    return model.module(*copy.deepcopy(model.args), **copy.deepcopy(model.kwargs))


def compare(actual: Any, expected: Any) -> tuple[float, float]:
    """The largest error over eager's largest value, and the cosine, each of the worst output."""
    ours, eagers = tensors(actual), tensors(expected)
    if not eagers:
        raise MeasurementError("the model returns no tensor to compare")
    if [(t.shape, t.dtype) for t in ours] != [(t.shape, t.dtype) for t in eagers]:
        return math.inf, 0.0
    errors, cosines = zip(*map(compare_tensors, ours, eagers), strict=True)
    return max(errors), min(cosines)


def tensors(result: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]


def compare_tensors(actual: torch.Tensor, expected: torch.Tensor) -> tuple[float, float]:
    if actual.is_complex():
        actual, expected = (torch.stack([t.real, t.imag]) for t in (actual, expected))
    actual, expected = actual.double(), expected.double()
    # NaN and inf must match exactly, and are then left out: max() would let a NaN error pass.
    finite = actual.isfinite() & expected.isfinite()
    if not torch.allclose(actual[~finite], expected[~finite], equal_nan=True):
        return math.inf, 0.0
    actual, expected = actual[finite], expected[finite]
    if torch.equal(actual, expected):
        return 0.0, 1.0
    error = (actual - expected).abs().max() / expected.abs().max()
    return error.item(), torch.cosine_similarity(actual, expected, dim=0, eps=1e-300).item()


def check(label: str, actual: Any, expected: Any, tolerance: float) -> None:
    error, _ = compare(actual, expected)
    if error > tolerance:
        raise MeasurementError(f"{label} differs from eager by {error:.1e} (over {tolerance:g})")


def median_milliseconds(calls: Mapping[str, Callable[[], Any]], rounds: int) -> dict[str, float]:
    """Time the calls in turns, so that drift in the machine's speed falls on all alike."""
    names = list(calls)
    samples: dict[str, list[float]] = {name: [] for name in names}
    with torch.compiler.set_stance("fail_on_recompile"):
        for index in range(rounds):
            first = index % len(names)
            for name in names[first:] + names[:first]:
                wait_until_idle()
                warm_up(calls[name])
                for _ in range(BURST):
                    start = time.perf_counter()
                    calls[name]()
                    samples[name].append(time.perf_counter() - start)
    return {name: 1e3 * statistics.median(times) for name, times in samples.items()}


def wait_until_idle() -> None:
    """A runner's threads spin for a while after its call, and would take the next one's cores."""
    for _ in range(100):
        before = time.process_time()
        time.sleep(0.02)  # a running thread's time is counted only at the kernel's ticks
        if time.process_time() - before < 0.002:
            return


def warm_up(call: Callable[[], Any]) -> None:
    """The runner before left its own data in the CPU's caches, and the cores have slept since."""
    end = time.perf_counter() + 0.005
    call()
    while time.perf_counter() < end:
        call()


@contextlib.contextmanager
def empty_caches() -> Iterator[dict[str, str]]:
    """Environment variables that point every compiler's cache at a new, empty folder."""
    # Inductor keeps its precompiled headers under TMPDIR, wherever its cache is.
    variables = ("TORCH_NPU_BACKEND_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TMPDIR")
    with tempfile.TemporaryDirectory() as root:
        yield {variable: tempfile.mkdtemp(dir=root) for variable in variables}


def in_fresh_process(environment: Mapping[str, str], function: Callable[..., T], *args: Any) -> T:
    """Call `function` in a new interpreter, which has `environment` set before any import."""
    spawn = multiprocessing.get_context("spawn")
    with mock.patch.dict(os.environ, environment), ProcessPoolExecutor(1, spawn) as pool:
        return pool.submit(function, *args).result()


def cpu_name() -> str:
    with contextlib.suppress(OSError, subprocess.CalledProcessError):
        if sys.platform == "darwin":
            command = ["sysctl", "-n", "machdep.cpu.brand_string"]
            return subprocess.check_output(command, text=True).strip()
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def machine() -> Row:
    return {"cpu": cpu_name(), "threads": torch.get_num_threads(), "torch": torch.__version__}


def describe_machine() -> str:
    return "{cpu}, {threads} threads, torch {torch}".format(**machine())


def progress(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def geometric_means(rows: Sequence[Row], keys: Iterable[str]) -> Row:
    measured = [key for key in keys if key in rows[0]]
    return {key: statistics.geometric_mean(row[key] for row in rows) for key in measured}


def print_json(**results: Any) -> None:
    # JSON has no inf or NaN; they become null.
    plain = json.loads(json.dumps(machine() | results), parse_constant=lambda _: None)
    print(json.dumps(plain, indent=2))


def print_table(
    rows: Sequence[Row], columns: Mapping[str, tuple[str, str]], means: Row | None = None
) -> None:
    """`columns` maps a row's key to its heading and format. Columns no row has are left out."""
    if means and len(rows) > 1:
        rows = [*rows, {"model": "geometric mean"} | means]
    shown = {key: column for key, column in columns.items() if any(key in row for row in rows)}
    cells = [
        [format(row[key], spec) if key in row else "" for key, (_, spec) in shown.items()]
        for row in rows
    ]
    headings = [heading for heading, _ in shown.values()]
    alignment = ["right" if spec else "left" for _, spec in shown.values()]
    print(describe_machine(), end="\n\n")
    print(tabulate(cells, headings, disable_numparse=True, colalign=alignment))
