"""A model of parallel branches on one stream and on several, at several widths."""

from functools import partial
from typing import Any

import torch
from torch import nn

import harness

BRANCHES, DEPTH = 4, 6
SIZES = ((1, 64), (8, 64), (32, 128), (128, 512))  # rows and width
COLUMNS = {
    "model": ("rows x width", ""),
    "one": ("1 stream\nms", ".3f"),
    "several": ("several\nms", ".3f"),
    "speedup": ("speed-up", ".2f"),
}


class Branchy(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        layers = (partial(nn.Linear, width, width), partial(nn.LayerNorm, width), nn.GELU) * DEPTH
        self.branches = nn.ModuleList(
            nn.Sequential(*(make() for make in layers)) for _ in range(BRANCHES)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.cat([branch(x) for branch in self.branches], -1)


@torch.no_grad()
def main() -> None:
    parser = harness.argument_parser(__doc__, models=False)
    parser.add_argument("--streams", type=harness.positive_int, default=torch.get_num_threads())
    arguments = parser.parse_args()
    compile_: Any = partial(torch.compile, backend="npu", dynamic=False, isolate_recompiles=True)
    rows = []
    for count, width in SIZES:
        torch.compiler.reset()
        model, x, calls = Branchy(width), torch.randn(count, width), {}
        for name, streams in (("one", 1), ("several", arguments.streams)):
            options = harness.backend_options(arguments) | {"streams": streams}
            calls[name] = partial(compile_(model, options=options), x)
            harness.check(f"{streams} stream(s)", calls[name](), model(x), arguments.tolerance)
        times = harness.median_milliseconds(calls, rounds=40)
        rows.append(
            {"model": f"{count} x {width}", **times, "speedup": times["one"] / times["several"]}
        )
    if arguments.json:
        harness.print_json(streams=arguments.streams, sizes=rows)
    else:
        harness.print_table(rows, COLUMNS)


if __name__ == "__main__":
    harness.run_script(main)
