"""MiniLM as one program for all batches and lengths, timed beside a program for each shape."""

from functools import partial
from typing import Any

import torch

import harness
import torch_npu_backend as npu
import zoo

SHAPES = ((2, 16), (2, 32), (3, 50), (4, 128), (8, 24))
COLUMNS = {
    "model": ("batch x tokens", ""),
    "static_ms": ("static\nms", ".2f"),
    "dynamic_ms": ("dynamic\nms", ".2f"),
    "ratio": ("dynamic\n/ static", ".2f"),
}


def batch_of(rows: int, tokens: int) -> zoo.Inputs:
    return {name: ids.repeat(rows, 1) for name, ids in zoo.padded_text(zoo.MINILM, tokens).items()}


@torch.no_grad()
def main() -> None:
    arguments = harness.argument_parser(__doc__, models=False).parse_args()
    options = harness.backend_options(arguments)
    model = zoo.pretrained("AutoModel", zoo.MINILM)
    compile_: Any = partial(torch.compile, model, backend="npu", isolate_recompiles=True)
    dynamic = compile_(dynamic=True, options=options | {"shapes": "full"})
    batches = [batch_of(*shape) for shape in SHAPES]
    for batch in batches:
        harness.check("the dynamic program", dynamic(**batch), model(**batch), arguments.tolerance)
    report = npu.report()
    programs = report.builds + report.cache_hits

    static, rows = compile_(dynamic=False, options=options), []
    for shape, batch in zip(SHAPES, batches, strict=True):
        static(**batch)
        calls = {"static_ms": partial(static, **batch), "dynamic_ms": partial(dynamic, **batch)}
        times = harness.median_milliseconds(calls, rounds=12)
        ratio = times["dynamic_ms"] / times["static_ms"]
        rows.append({"model": "{} x {}".format(*shape), **times, "ratio": ratio})
    if arguments.json:
        harness.print_json(shapes=rows, dynamic_programs=programs, ops=report.ops)
    else:
        harness.print_table(rows, COLUMNS, harness.geometric_means(rows, ["ratio"]))
        print(f"\nDynamic: {report.graphs} graph(s), {programs} program(s), ops {report.ops}")


if __name__ == "__main__":
    harness.run_script(main)
