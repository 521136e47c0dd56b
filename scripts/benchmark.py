"""Time this backend beside eager, Inductor, ONNX Runtime and OpenVINO, in turns.

--precision bf16  The model and its inputs are converted. Eager counts as a peer, and ONNX Runtime,
                  which has no bfloat16 on a CPU, is left out.
--precision int8  We run npu.quantize's w8a8. ONNX Runtime and OpenVINO run what the former's
                  quantizer makes. Calibration is on the timed input, so the errors flatter.

Errors are against eager in float32, over its largest value. `types` is what OpenVINO says that it
multiplies in: on a CPU with no unit for bfloat16, that is float32.
"""

import copy
import inspect
import math
import re
import tempfile
from argparse import Namespace
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

import harness
import torch_npu_backend as npu
import zoo
from harness import peers
from torch_npu_backend._devices.host.limits import measure_limits

RIVALS = ("inductor", *peers.PEERS)
RUNNERS = ("eager", *RIVALS, "npu")
# The runners that each precision leaves out, since they have no kernels for it.
PRECISIONS = {"fp32": (), "bf16": ("onnxruntime",), "int8": ("eager", "inductor")}
# At a lower precision, a compiled model's error may be this many times that of the same in eager.
ERROR_MARGIN = 2
# Each speed-up is the time of the first runner over that of the second.
SPEEDUPS = {
    "npu_vs_eager": ("eager", "npu"),
    "npu_vs_inductor": ("inductor", "npu"),
    "npu_vs_best": ("best", "npu"),
}
COLUMNS = {
    "model": ("model", ""),
    "device": ("device", ""),
    "mode": ("mode", ""),
    **{f"{runner}_ms": (f"{runner}\nms", ".4g") for runner in RUNNERS},
    **{key: (f"{new}\nvs {old}", ".2f") for key, (old, new) in SPEEDUPS.items()},
    **{f"{runner}_error": (f"{runner}\nerror", ".0e") for runner in RUNNERS},
    "openvino_types": ("openvino\ntypes", ""),
    "peak_gflops": ("peak\nGFLOP/s", ".0f"),
    "peak_gbytes": ("memory\nGB/s", ".0f"),
    "limit": ("limit", ""),
    "share_of_limit": ("our share\nof limit", ".0%"),
}


def converted(values: Any, dtype: torch.dtype) -> Any:
    return tree_map_only(
        torch.Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, values
    )


def at_precision(model: zoo.Model, arguments: Namespace) -> zoo.Model:
    if arguments.precision == "fp32":
        return model
    if not isinstance(model.module, torch.nn.Module):
        raise harness.MeasurementError(f"--precision needs a module, and {model.name} is none")
    if arguments.precision == "bf16":
        args, kwargs = converted((model.args, model.kwargs), torch.bfloat16)
        module = copy.deepcopy(model.module).to(torch.bfloat16)
        return replace(model, module=module, args=args, kwargs=kwargs)
    bound = inspect.signature(model.module.forward).bind(*model.args).arguments
    example = {**bound, **model.kwargs} if model.kwargs else model.args
    module = npu.quantize(
        model.module, [example], scheme="w8a8", reduce_range=arguments.reduce_range
    )
    return replace(model, module=module)


def prepare(runner: str, model: zoo.Model, arguments: Namespace) -> tuple[Callable[[], Any], Any]:
    """A call of the model, and its first result."""
    own = replace(model, args=copy.deepcopy(model.args), kwargs=copy.deepcopy(model.kwargs))
    # Inductor's freezing marks the parameters that it sees. The ONNX export leaves NumPy views of
    # them behind, so that ours would read them in place.
    if runner in RIVALS:
        own = replace(own, module=copy.deepcopy(model.module))
    if runner in peers.PEERS:
        name = re.sub(r"\W", "_", f"{model.name}_{arguments.batch}")
        call = peers.prepare(runner, own, arguments.exports / f"{name}.onnx", arguments.precision)
        return call, call()
    function, result = harness.first_call(own, runner, harness.backend_options(arguments))
    return partial(own.run, function), result


def share_of_limit(
    call: Callable[[], Any], model: zoo.Model, milliseconds: float, before: dict[str, float] | None
) -> harness.Row:
    """The time that textbook arithmetic, or reading each weight once, must take, over ours."""
    with npu.profile() as profile:
        call()
    after = measure_limits(torch.get_num_threads())
    if before is None or after is None:
        return {}
    # The machine drifts, and now and then a whole reading has the rate of one core.
    limits = {name: max(rate, after[name]) for name, rate in before.items()}
    weights = model.module.modules() if isinstance(model.module, torch.nn.Module) else ()
    multiplied = [m for m in weights if not isinstance(m, torch.nn.Embedding)]
    seconds = {
        "FMA": sum(task["flops"] for task in profile.to_dict()["tasks"]) / limits["flops_per_s"],
        "memory": sum(p.nbytes for m in multiplied for p in m.parameters(recurse=False))
        / limits["bytes_per_s"],
    }
    limit = max(seconds, key=seconds.__getitem__)
    return {
        "peak_gflops": limits["flops_per_s"] / 1e9,
        "peak_gbytes": limits["bytes_per_s"] / 1e9,
        "limit": limit,
        "share_of_limit": 1e3 * seconds[limit] / milliseconds,
    }


@torch.no_grad()
def measure(model: zoo.Model, arguments: Namespace) -> list[harness.Row]:
    """A row for each run."""
    torch.compiler.reset()  # frees the last model's programs and frozen weights
    expected = harness.eager_result(model)
    lowered, exact = at_precision(model, arguments), arguments.precision == "fp32"

    def error_of(result: Any) -> float:
        return harness.compare(
            result if exact else converted(harness.tensors(result), torch.float32), expected
        )[0]

    own_error = 0 if exact else error_of(harness.eager_result(lowered))
    calls: dict[str, Callable[[], Any]] = {}
    facts: harness.Row = {}
    for runner in arguments.runners:
        harness.progress(f"{model.name}: preparing {runner}")
        is_peer = runner in peers.PEERS
        calls[runner], actual = prepare(runner, model if is_peer else lowered, arguments)
        facts[f"{runner}_error"] = error = error_of(actual)
        # The peers round in ways of their own, so their errors are only shown.
        limit = max(arguments.tolerance, ERROR_MARGIN * own_error)
        if math.isinf(error) or (error > limit and (exact or runner not in RIVALS)):
            raise harness.MeasurementError(
                f"{model.name} under {runner} differs from eager by {error:.1e} (over {limit:g})"
            )
        if types := getattr(calls[runner], "types", ""):
            facts[f"{runner}_types"] = types
    harness.progress(f"{model.name}: timing")
    return [time_once(model, calls, arguments) | facts for _ in range(arguments.runs)]


def time_once(
    model: zoo.Model, calls: dict[str, Callable[[], Any]], arguments: Namespace
) -> harness.Row:
    exact = arguments.precision == "fp32"  # the limits are those of float32
    limits = measure_limits(torch.get_num_threads()) if exact else None
    times = harness.median_milliseconds(calls, arguments.rounds)
    harness.progress(", ".join(f"{name} {ms:.4g} ms" for name, ms in times.items()))
    row: harness.Row = {"model": model.name} | {f"{name}_ms": ms for name, ms in times.items()}
    if "npu" in times:
        report = npu.report().to_dict()
        row |= {key: report[key] for key in ("device", "mode", "ops", "in_place")}
        if report["mode"] == "cpu" and exact:
            row |= share_of_limit(calls["npu"], model, times["npu"], limits)
    counted = RIVALS if exact else ("eager", *RIVALS)
    if rivals := [times[runner] for runner in counted if runner in times]:
        times["best"] = min(rivals)
    pairs = {key: pair for key, pair in SPEEDUPS.items() if set(pair) <= times.keys()}
    return row | {key: times[old] / times[new] for key, (old, new) in pairs.items()}


def parse_arguments() -> Namespace:
    parser = harness.argument_parser(__doc__)
    harness.add_runners_argument(parser, RUNNERS)
    counts = {
        "rounds": (12, f"turns per runner, each of {harness.BURST} timed calls"),
        "runs": (1, "times to take all the turns, each with a table of its own"),
        "batch": (1, "copies of the inputs in a call"),
        "threads": (torch.get_num_threads(), "for every runner"),
    }
    for name, (default, text) in counts.items():
        parser.add_argument(
            f"--{name}", type=harness.positive_int, default=default, help=f"{text} ({default})"
        )
    parser.add_argument(
        "--exports", type=Path, metavar="FOLDER", help="keep the ONNX files here, and reuse them"
    )
    parser.add_argument(
        "--precision", type=lambda text: text.strip().lower(), choices=PRECISIONS, default="fp32"
    )
    parser.add_argument("--reduce-range", action="store_true", help="give our int8 7-bit weights")
    arguments = parser.parse_args()
    unsuited = PRECISIONS[arguments.precision]
    arguments.runners = [runner for runner in arguments.runners if runner not in unsuited]
    if not arguments.runners:
        parser.error(
            f"{arguments.precision} leaves out {' and '.join(unsuited)}: choose other runners"
        )
    return arguments


def main() -> None:
    arguments = parse_arguments()
    torch.set_num_threads(arguments.threads)
    with tempfile.TemporaryDirectory() as folder:
        arguments.exports = arguments.exports or Path(folder)
        arguments.exports.mkdir(parents=True, exist_ok=True)
        models = (zoo.batched(zoo.load(name), arguments.batch) for name in arguments.models)
        runs = list(zip(*(measure(model, arguments) for model in models), strict=True))
    results = [{"models": r, "geometric_mean": harness.geometric_means(r, SPEEDUPS)} for r in runs]
    if arguments.json:
        return harness.print_json(
            options=harness.backend_options(arguments), precision=arguments.precision, runs=results
        )
    for rows in runs:
        harness.print_table(rows, COLUMNS, harness.geometric_means(rows, SPEEDUPS))
        print()
    print("Median times. A ratio is a speed-up: above 1 is faster. `best` is the fastest peer.")


if __name__ == "__main__":
    harness.run_script(main)
