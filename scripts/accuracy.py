"""Compare compiled models with eager, and show where their ops ran.

Exits with status 1 if a model misses a target: one graph and one region, no cpu op, at least 90%
of ops aicore, an error within the tolerance, a workspace at most 1.15x the peak of live bytes.
"""

from dataclasses import asdict, dataclass

import torch

import harness
import torch_npu_backend as npu
import zoo

MIN_AICORE_SHARE = 0.9
MAX_WORKSPACE_RATIO = 1.15

COLUMNS = {
    "model": ("model", ""),
    "device": ("device", ""),
    "mode": ("mode", ""),
    "graphs": ("graphs", "d"),
    "regions": ("regions", "d"),
    **{kind: (kind, "d") for kind in ("aicore", "aicpu", "custom", "cpu")},
    "aicore_share": ("aicore\nshare", ".1%"),
    "error": ("error", ".1e"),
    "cosine": ("cosine", ".8f"),
    "workspace_ratio": ("workspace\n/ peak", ".3f"),
}


@dataclass(frozen=True)
class Accuracy:
    model: str
    device: str
    mode: str
    graphs: int
    regions: int
    ops: dict[str, int]
    fallbacks: list[dict[str, str]]
    aicore_share: float
    error: float
    cosine: float
    workspace_bytes: int
    peak_live_bytes: int
    workspace_ratio: float


@torch.no_grad()
def measure(model: zoo.Model, options: harness.Options | None = None) -> Accuracy:
    torch.compiler.reset()  # the report covers all that was compiled since the last reset
    expected = harness.eager_result(model)
    _, actual = harness.first_call(model, "npu", options or {})
    error, cosine = harness.compare(actual, expected)
    report = npu.report().to_dict()
    return Accuracy(
        model=model.name,
        device=report["device"],
        mode=report["mode"],
        graphs=report["graphs"],
        regions=report["regions"],
        ops=report["ops"],
        fallbacks=report["fallbacks"],
        aicore_share=report["ops"]["aicore"] / max(sum(report["ops"].values()), 1),
        error=error,
        cosine=cosine,
        workspace_bytes=report["workspace_bytes"],
        peak_live_bytes=report["peak_live_bytes"],
        workspace_ratio=report["workspace_bytes"] / max(report["peak_live_bytes"], 1),
    )


def missed_targets(result: Accuracy, tolerance: float = harness.MAX_ERROR) -> list[str]:
    fallen = ", ".join(sorted({fallback["op"] for fallback in result.fallbacks}))
    targets = [
        (result.graphs == 1, f"{result.graphs} graphs, not 1"),
        (result.regions == 1, f"{result.regions} regions, not 1"),
        (result.ops["cpu"] == 0, f"ops fell back to the CPU: {fallen}"),
        (
            result.aicore_share >= MIN_AICORE_SHARE,
            f"{result.aicore_share:.1%} of ops are aicore, under {MIN_AICORE_SHARE:.0%}",
        ),
        (result.error <= tolerance, f"the error is {result.error:.1e}, over {tolerance:g}"),
        (
            result.workspace_ratio <= MAX_WORKSPACE_RATIO,
            f"the workspace is {result.workspace_ratio:.3f}x the peak of live bytes, "
            f"over {MAX_WORKSPACE_RATIO}x",
        ),
    ]
    return [message for met, message in targets if not met]


def main() -> int:
    arguments = harness.argument_parser(__doc__).parse_args()
    options = harness.backend_options(arguments)
    rows: list[harness.Row] = []
    for name in arguments.models:
        harness.progress(f"{name}: compiling")
        result = measure(zoo.load(name), options)
        rows.append(asdict(result) | {"missed": missed_targets(result, arguments.tolerance)})
    missed = [f"{row['model']}: {message}" for row in rows for message in row["missed"]]
    if arguments.json:
        harness.print_json(options=options, models=rows)
    else:
        harness.print_table([row | row["ops"] for row in rows], COLUMNS)
        print("\nError: the largest over eager's largest value, in the worst output.")
        print("\n  ".join(["Targets missed:", *missed]) if missed else "All targets are met.")
    return 1 if missed else 0


if __name__ == "__main__":
    harness.run_script(main)
